"""Replace single plant envs with a ``PlantVecEnv``, for rl-zoo, which can build only single envs."""

from functools import partial

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecMonitor

from sb3_sca.envs.paper_env import PaperReward
from sb3_sca.envs.vec_env import PlantVecEnv
from sb3_sca.models.adapters.spaces import cast_actions
from sb3_sca.wrappers.lookup import get_env_attr

_COMPARISON_STEPS = 12
_WRAPPER_HINT = "Only unwrapped envs of a plant can be batched. Use the Vec wrappers, after this one."


class PaperVecEnv(PaperReward, PlantVecEnv):
    """The vector env of ``sca/QuadrotorPaper-v0`` and ``-v1``."""


def _record_rollout(env: VecEnv, seed: int) -> dict[str, list[float]]:
    """Return the flattened results of the first env under a fixed action sequence."""
    env.seed(seed)
    env.reset()
    rollout: dict[str, list[float]] = {"observations": [], "rewards": [], "dones": []}
    actions = np.random.default_rng(0).uniform(-1, 1, (_COMPARISON_STEPS, 1, *(env.action_space.shape or ())))
    for action in cast_actions(env.action_space, actions):
        results = env.step(action.repeat(env.num_envs, axis=0))[:3]
        for values, result in zip(rollout.values(), results, strict=True):
            values.extend(np.ravel(np.asarray(result)[0]))
    return rollout


def batched(venv: VecEnv) -> VecEnv:
    """Replace single envs of a plant by one ``PlantVecEnv`` with the same task, schedule, path, time limit and seed.

    List it first under ``vec_env_wrapper``. The single envs' wrappers are dropped, and with them monitor files, so a
    wrapper that changes observations, rewards or dones raises a ``ValueError``.
    """
    simulator = get_env_attr(venv, "simulator")
    if simulator is None or venv.observation_space != simulator.observation_space:
        raise ValueError(_WRAPPER_HINT)
    spec = get_env_attr(venv, "spec")
    make_batch = partial(
        PaperVecEnv if isinstance(get_env_attr(venv, "unwrapped"), PaperReward) else PlantVecEnv,
        simulator.model.task,
        schedule=simulator.schedule,
        render_mode=venv.render_mode,
        max_episode_steps=spec and spec.max_episode_steps,
        **simulator.path_kwargs,
    )
    venv.reset()  # applies any pending seed
    seed = get_env_attr(venv, "np_random_seed") % 2**32
    expected = _record_rollout(venv, seed)
    actual = _record_rollout(make_batch(n_envs=1), seed)
    if changed := [name for name in expected if not np.allclose(expected[name], actual[name], atol=1e-6)]:
        raise ValueError(f"Batching would change this env's {' and '.join(changed)}. {_WRAPPER_HINT}")
    batch = make_batch(n_envs=venv.num_envs)
    batch.seed(seed)
    venv.close()
    return VecMonitor(batch)
