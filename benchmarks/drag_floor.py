"""A lower bound on the cost under an undeclared drag and a shifted center of mass.

python benchmarks/drag_floor.py FOLDER  # after learning.py's td3:drag:0, on the same episodes
"""

import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
from learning import EPISODES, describe_result, run_episodes
from real_envs import DragAndOffset
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_sca import Controller, load_critic
from sb3_sca.control.action_selectors import make_lookahead
from sb3_sca.control.loop import AdaptiveLoop
from sb3_sca.critic.corrected import replace_policy
from sb3_sca.deploy.loading import resolve_critic

output_directory = Path(sys.argv[1])
critic = load_critic(output_directory / "sca-Quadrotor-v0.sca")
model = critic.model
lookahead = make_lookahead(critic)
envs = DummyVecEnv([lambda: DragAndOffset(gymnasium.make("sca/Quadrotor-v0"))] * EPISODES)
loop = AdaptiveLoop(model, lookahead, EPISODES, protect=False)


def act_uncorrected(observations):
    return loop.act(model.from_observations(observations))


def act_with_oracle(_):
    """Lookahead on the true state and η, plus the thrusts that cancel the true moment."""
    simulators = [env.unwrapped.simulator for env in envs.envs]
    x, y = envs.envs[0].offset
    states = np.vstack([simulator.states for simulator in simulators])
    eta = np.vstack([simulator.scheduler.eta for simulator in simulators])
    actions = lookahead(states, model.space.encode(eta))
    p = model.parameters(eta)
    thrust_ratio = ((actions[:, 0] + 1) * p.rotor1_gain + (actions[:, 1:] + 1).sum(axis=1)) / (2 * p.arm)
    return (
        actions
        + np.column_stack([thrust_ratio * x / p.rotor1_gain, thrust_ratio * y, -thrust_ratio * x, -thrust_ratio * y])
    ).clip(-1, 1)


def to_policy(act):
    return SimpleNamespace(predict=lambda observations, **_: (act(observations), None))


corrected_critic = replace_policy(resolve_critic(output_directory / "td3-drag-0.zip"), None)
policies = {
    "uncorrected": to_policy(act_uncorrected),
    "oracle": to_policy(act_with_oracle),
    "lookahead on the correction": Controller(corrected_critic),
}
for name, policy in policies.items():
    print(describe_result(f"{name}:drag", run_episodes(policy, envs, EPISODES)), flush=True)
