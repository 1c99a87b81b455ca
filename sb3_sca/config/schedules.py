"""Schedules: how the condition η moves over time.

A schedule's clock counts steps. With ``survives_reset=False`` each episode restarts it with new draws. With ``True``
it runs on through episodes. A reset with a seed always restarts it, so that a seed fixes the whole run.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import numpy as np
from numpy.random import Generator
from pydantic import Field, PositiveFloat

from sb3_sca.config.conditions import ConditionSpace
from sb3_sca.utils.settings import Settings, match_name

NEVER = 2**62  # the duration of a segment that doesn't end
_BLOCK_SIZE = 256  # steps or samples that are generated at once, to amortize NumPy's overhead
StepCount = Annotated[int, Field(gt=0, le=NEVER)]
Values = dict[str, float]
Eta = list[float]
ScheduleSegments = list[tuple[Eta, int]]  # successive (η, duration in steps)


class Sampler:
    """A seeded source of conditions."""

    def __init__(self, space: ConditionSpace, rng: Generator) -> None:
        self.space = space
        self.rng = rng
        self._buffer: list[Eta] = []

    def draw(self, given: Values | None = None) -> Eta:
        """Return ``given``, or else a new sample."""
        if given is not None:
            return self.space.values(given)
        if not self._buffer:
            self._buffer = self.space.sample(self.rng, _BLOCK_SIZE).tolist()
        return self._buffer.pop()


class Schedule(Settings):
    """A rule for η. It holds no state, so envs can share one."""

    survives_reset: bool = False

    @abstractmethod
    def plan(self, step: int, last: ScheduleSegments, sampler: Sampler) -> ScheduleSegments:
        """Return the segments from ``step`` on. ``last`` is the previous result, which is empty at step 0."""


class Constant(Schedule):
    """Always ``eta``. Conditions omitted are nominal."""

    eta: Values = Field(default_factory=dict)

    def plan(self, step: int, last: ScheduleSegments, sampler: Sampler) -> ScheduleSegments:
        return [(sampler.draw(self.eta), NEVER)]


class PerEpisode(Schedule):
    """A new sample for each episode."""

    def plan(self, step: int, last: ScheduleSegments, sampler: Sampler) -> ScheduleSegments:
        return [(sampler.draw(), NEVER)]


class Abrupt(Schedule):
    """One jump, at step ``at``, from ``before`` to ``after``. Each is sampled unless given."""

    at: StepCount = 100
    before: Values | None = None
    after: Values | None = None

    def plan(self, step: int, last: ScheduleSegments, sampler: Sampler) -> ScheduleSegments:
        return [(sampler.draw(self.before), self.at), (sampler.draw(self.after), NEVER)]


class Jumps(Schedule):
    """Jumps to new samples, at intervals drawn between half and one and a half times ``every`` steps."""

    every: StepCount = 200

    def plan(self, step: int, last: ScheduleSegments, sampler: Sampler) -> ScheduleSegments:
        return [(sampler.draw(), max(round(self.every * (0.5 + sampler.rng.random())), 1))]


class Gradual(Schedule):
    """A ramp from ``before`` to ``after`` over ``duration`` steps, along each condition's scale."""

    duration: StepCount = 500
    before: Values | None = None
    after: Values | None = None

    def plan(self, step: int, last: ScheduleSegments, sampler: Sampler) -> ScheduleSegments:
        # Every block ends with the ramp's target. Its duration is 0 until the last block, so it only carries the value.
        if last:
            start = last[-2][0]
            target = last[-1][0]
        else:
            start = sampler.draw(self.before)
            target = sampler.draw(self.after)
        start_theta, target_theta = sampler.space.encode(np.array([start, target]))
        start_step = max(step - 1, 0)
        steps = np.arange(step, min(step + _BLOCK_SIZE, self.duration))
        fractions = (steps - start_step) / (self.duration - start_step)
        ramp = sampler.space.decode(start_theta + fractions[:, None] * (target_theta - start_theta))
        target_duration = NEVER if step + _BLOCK_SIZE >= self.duration else 0
        return [*((eta, 1) for eta in ramp.tolist()), (target, target_duration)]


class Recurring(Schedule):
    """A cycle through ``values``, ``dwell`` steps each. A ``None`` among them is sampled once per run."""

    survives_reset: bool = True
    dwell: StepCount = 200
    values: list[Values | None] = Field(default=[None, None], min_length=1)

    def plan(self, step: int, last: ScheduleSegments, sampler: Sampler) -> ScheduleSegments:
        return last or [(sampler.draw(eta), self.dwell) for eta in self.values]


class RandomWalk(Schedule):
    """Gaussian steps of ``std`` times each range's width, reflected at its ends. Infeasible steps are rejected."""

    survives_reset: bool = True
    std: PositiveFloat = 0.002

    def plan(self, step: int, last: ScheduleSegments, sampler: Sampler) -> ScheduleSegments:
        space = sampler.space
        start = last[-1][0] if last else sampler.draw()
        increments = sampler.rng.normal(0.0, 2 * self.std, (_BLOCK_SIZE, len(space)))
        unbounded_theta = space.encode(np.array(start)) + increments.cumsum(axis=0)
        walk = space.decode(np.abs((unbounded_theta - 1) % 4 - 2) - 1)  # a triangle wave reflects θ at ±1
        feasible_prefix = walk[np.logical_and.accumulate(space.is_feasible(walk))]
        return [(eta, 1) for eta in feasible_prefix.tolist() or [start]]


class FromFunction(Schedule):
    """A custom ``function(step, rng) -> {name: value}``, called at every step."""

    function: Callable[[int, Generator], Mapping[str, float]]

    def plan(self, step: int, last: ScheduleSegments, sampler: Sampler) -> ScheduleSegments:
        return [(sampler.space.values(self.function(step, sampler.rng)), 1)]


KINDS: dict[str, type[Schedule]] = {
    "constant": Constant,
    "per_episode": PerEpisode,
    "abrupt": Abrupt,
    "jumps": Jumps,
    "gradual": Gradual,
    "recurring": Recurring,
    "random_walk": RandomWalk,
}
ScheduleLike = Schedule | str | Mapping[str, Any] | Callable[[int, Generator], Mapping[str, float]]


def as_schedule(spec: ScheduleLike) -> Schedule:
    """Accept a schedule, a function, the name of a kind, or ``{"kind": name, **settings}`` as YAML gives it."""
    if isinstance(spec, Schedule):
        return spec
    if callable(spec):
        return FromFunction(function=spec)
    given = spec if isinstance(spec, Mapping) else {"kind": spec}
    settings = {str(key).casefold(): value for key, value in given.items()}
    if len(settings) < len(given):
        raise ValueError(f"A schedule setting is given twice, in different letter case, among: {list(given)}.")
    kind = settings.pop("kind", None)
    return KINDS[match_name("sb3-sca", "schedule kind", kind, KINDS)].parse(settings)


class ScheduleIterator:
    """One env's position in a schedule."""

    def __init__(self, schedule: Schedule, sampler: Sampler) -> None:
        self._schedule = schedule
        self._sampler = sampler
        self._segments: ScheduleSegments = []
        self._index = 0
        self._step = 0

    def next(self) -> tuple[Eta, int]:
        """Return the next condition, and its duration in steps."""
        while True:
            if self._index == len(self._segments):
                self._segments = self._schedule.plan(self._step, self._segments, self._sampler)
                self._index = 0
            eta, duration = self._segments[self._index]
            self._index += 1
            if duration:
                self._step += duration
                return eta, duration


class BatchScheduler:
    """Runs one schedule independently for ``n`` envs.

    Each env's condition for its next step is in ``eta``, (n, n_conditions), and in ``named`` as a dict.
    """

    def __init__(self, schedule: Schedule, space: ConditionSpace, n: int, rng: Generator) -> None:
        self.schedule = schedule
        self.eta = np.empty((n, len(space)))
        self.named: list[Values] = [{}] * n
        self._sampler = Sampler(space, rng)
        self._iterators = [ScheduleIterator(schedule, self._sampler) for _ in range(n)]
        self._step = 0
        self._change_steps = np.zeros(n, dtype=np.int64)  # when each env's segment ends
        self._next_change_step = 0
        self._advance_segments(list(range(n)))

    def _set_segments(self, env_indices: list[int], segments: ScheduleSegments) -> None:
        self.named = self.named.copy()  # callers may still hold the previous step's list
        names = self._sampler.space.names
        for env_index, (eta, duration) in zip(env_indices, segments, strict=True):
            self.eta[env_index] = eta
            self._change_steps[env_index] = self._step + duration
            self.named[env_index] = dict(zip(names, eta, strict=True))
        self._next_change_step = int(self._change_steps.min())

    def _advance_segments(self, env_indices: list[int]) -> None:
        self._set_segments(env_indices, [self._iterators[env_index].next() for env_index in env_indices])

    def tick(self) -> None:
        """Advance every env by one step."""
        self._step += 1
        if self._step >= self._next_change_step:
            self._advance_segments(np.flatnonzero(self._change_steps <= self._step).tolist())

    def start_episode(self, env_indices: list[int]) -> None:
        if not self.schedule.survives_reset:
            for env_index in env_indices:
                self._iterators[env_index] = ScheduleIterator(self.schedule, self._sampler)
            self._advance_segments(env_indices)

    def hold(self, env_indices: list[int], eta: Eta) -> None:
        """Keep η at ``eta`` in these envs until their schedule restarts."""
        self._set_segments(env_indices, [(eta, NEVER)] * len(env_indices))
