"""Check that each parameter changes an env's transitions, and whether it does so before the next reset."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import cache, partial
from itertools import islice, product
from typing import Any

import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from sb3_sca.config.conditions import ConditionSpace
from sb3_sca.models.adapters.attributes import Adapter

_TRIAL_STEP_COUNTS = (3, 60, 3000)  # most parameters act at once, but a limit may rarely be active
_DETERMINISM_STEP_COUNT = 20
_MAX_EPISODE_STEPS = 300
NamedEta = dict[str, float]
AdapterFactory = Callable[[], Adapter]


def _generate_transitions(adapter: Adapter, reset_eta: NamedEta, step_eta: NamedEta) -> Iterator[Any]:
    """Yield (observation, reward, terminated) for a fixed sequence of resets and actions."""
    env = adapter.env
    env.render_mode = None
    action_space = deepcopy(env.action_space)
    action_space.seed(0)
    rng = np.random.default_rng(0)
    np.random.seed(0)  # for envs that use the global RNGs
    random.seed(0)
    while True:
        adapter.apply_eta(reset_eta)
        adapter.reset(env, seed=int(rng.integers(2**31)))
        adapter.apply_eta(step_eta)
        for step_index in range(_MAX_EPISODE_STEPS):
            if step_index < 3 or rng.random() < 0.1:  # held actions drive the state to its limits
                action = action_space.sample()
            (observation, reward, terminated, truncated, _), _ = adapter.step(env, action)
            yield deepcopy(observation), float(reward), bool(terminated)
            if terminated or truncated:
                break


def _run_trial(adapter: Adapter, reset_eta: NamedEta, step_eta: NamedEta, step_count: int) -> list[Any]:
    return list(islice(_generate_transitions(adapter, reset_eta, step_eta), step_count))


@contextmanager
def _isolate_trials(adapter: Adapter, nominal: NamedEta) -> Iterator[AdapterFactory]:
    """Yield a function that restores the env and returns its adapter. Restore the env and the global RNGs on exit."""
    restore_env = adapter.save_state(adapter.env)
    numpy_state = np.random.get_state()
    python_state = random.getstate()

    def restore_adapter() -> Adapter:
        adapter.apply_eta(nominal)
        restore_env()
        return adapter

    try:
        yield restore_adapter
    finally:
        restore_adapter()
        np.random.set_state(numpy_state)
        random.setstate(python_state)


def _select_deterministic_factory(factories: list[AdapterFactory], nominal: NamedEta, env_name: str) -> AdapterFactory:
    """Return the first of ``factories`` whose envs give identical trials."""
    for factory in factories:
        try:
            adapter = factory()
        except TypeError:  # the env can't be copied
            continue
        expected = _run_trial(adapter, nominal, nominal, _DETERMINISM_STEP_COUNT)
        actual = _run_trial(factory(), nominal, nominal, _DETERMINISM_STEP_COUNT)
        if data_equivalence(expected, actual, exact=True):
            return factory
    raise ValueError(
        f"{env_name} gives different transitions from the same seed, so its parameters can't be checked. "
        "Draw its random numbers from self.np_random, or pass check=False."
    )


def check_parameter_effects(adapter: Adapter, space: ConditionSpace) -> list[str]:
    """Step the unwrapped env at both ends of each range, and raise a ``ValueError`` if a parameter has no effect.

    :return: The parameters that the env reads only in ``reset``.
    """
    nominal = space.named(space.nominal)
    reset_only_names = []
    with _isolate_trials(adapter, nominal) as restore_adapter:
        factories: list[AdapterFactory] = [restore_adapter, partial(deepcopy, adapter)]
        if not adapter.has_complete_reset:
            factories.reverse()
        make_adapter = _select_deterministic_factory(factories, nominal, space.owner)

        @cache
        def run_nominal_trial(step_count: int) -> list[Any]:
            return _run_trial(make_adapter(), nominal, nominal, step_count)

        def has_effect(reset_eta: NamedEta, step_eta: NamedEta, step_count: int) -> bool:
            expected = run_nominal_trial(step_count)
            actual = _run_trial(make_adapter(), reset_eta, step_eta, step_count)
            return not data_equivalence(expected, actual, exact=True)

        for condition in space.conditions:
            for step_count, value in product(_TRIAL_STEP_COUNTS, (condition.low, condition.high)):
                eta = nominal | {condition.name: value}
                if has_effect(eta, eta, step_count):
                    break
            else:
                raise ValueError(
                    f"Changing {condition.name!r} over [{condition.low:g}, {condition.high:g}] changes nothing in "
                    f"{space.owner}. The env may not use it, or may store a value derived from it: then pass a setter."
                )
            if not has_effect(nominal, eta, step_count):
                reset_only_names.append(condition.name)
    return reset_only_names
