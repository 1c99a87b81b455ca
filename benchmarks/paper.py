"""The adaptive controller on Yu and Lee's task, scored by their reward, with η estimated.

python benchmarks/paper.py [CRITIC.sca]
"""

import sys

import numpy as np

from sb3_sca import load_critic
from sb3_sca.control.loop import AdaptiveLoop
from sb3_sca.offline.cache import cached_fit
from sb3_sca.plants.quadrotor.paper_v1 import EVALUATION_STEPS, PLANT
from sb3_sca.wrappers.batching import PaperVecEnv

EPISODES = 100
critic = load_critic(sys.argv[1]) if len(sys.argv) > 1 else cached_fit(PLANT.name)
print(f"Fitted in {critic.report['seconds']} s")

for label, schedule, use_evaluation_starts in (("evaluation", "constant", True), ("training", "per_episode", False)):
    env = PaperVecEnv(PLANT.name, EPISODES, schedule)
    loop = AdaptiveLoop.from_critic(critic, EPISODES)
    if use_evaluation_starts:
        env.use_evaluation_starts()
    env.seed(10_000)
    observations = env.reset()
    active_mask = np.ones(EPISODES, dtype=bool)
    returns = np.zeros(EPISODES)
    dones = ~active_mask
    for _ in range(EVALUATION_STEPS):
        actions = loop.act(critic.model.from_observations(observations), episode_start=dones)
        observations, rewards, dones, _ = env.step(actions)
        returns += active_mask * rewards
        active_mask &= ~dones
    print(
        f"{label} starts: {active_mask.sum()} of {EPISODES} survive, return {returns.mean():.1f} "
        f"± {1.96 * returns.std(ddof=1) / np.sqrt(EPISODES):.1f} of at most {0.2 * EVALUATION_STEPS:.0f}, "
        f"final distance at most {1e3 * np.linalg.norm(observations[active_mask, :3], axis=1).max():.2g} mm"
    )
