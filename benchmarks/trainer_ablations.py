"""Train a walker's actor with β·J₀, with β = 1, or with a critic learned from nothing, on the same budget.

python benchmarks/trainer_ablations.py AGENTS TASK STEPS SEED [ARM...]

AGENTS and TASK are those of agents.py. Each actor runs the same whole episodes of the batched simulator, given η.
"""

import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from agents import SEED, TASKS, format_interval

from sb3_sca.config.tasks import load_task
from sb3_sca.models.adapters.factory import make_env
from sb3_sca.offline.actor_critic.checkpoint import Checkpoint
from sb3_sca.offline.actor_critic.config import TrainerConfig
from sb3_sca.offline.actor_critic.model_env import ModelVectorEnv
from sb3_sca.offline.actor_critic.networks import DeployedActor
from sb3_sca.offline.actor_critic.stages import TrainingRun
from sb3_sca.offline.agents.agent import Base
from sb3_sca.offline.agents.batched import make_batched_model
from sb3_sca.offline.agents.loading import build_agent, compute_agent_actions
from sb3_sca.offline.agents.zoo_run import find_run
from sb3_sca.offline.envs.exploration import collect_transitions
from sb3_sca.offline.envs.probe import probe_env
from sb3_sca.offline.options import FitOptions
from sb3_sca.offline.pipeline import resolve_task_with_agent
from sb3_sca.utils.determinism import run_deterministically
from sb3_sca.utils.networks import concatenate_inputs
from sb3_sca.utils.workers import limit_workers

EPISODES = 256
ARMS = ("structured", "no-beta", "no-base-critic")


class PolicyOnly(Base):
    """The agent's policy, with a constant in place of its critic."""

    def __init__(self, agent, states):
        super().__init__()
        self.agent = agent
        self.mean_value = float(agent.value(torch.tensor(states, dtype=torch.float32)).mean())

    def forward(self, states):
        return self.agent(states)

    def value(self, states):
        return states.new_full((len(states),), self.mean_value)


@torch.no_grad()
def evaluate_actor(model, pool, actor):
    theta = model.space.encode(model.space.sample(np.random.default_rng(SEED), EPISODES))
    nominal_eta = np.tile(model.space.nominal, (len(pool), 1))
    states = np.vstack([pool.reset(SEED + index, nominal_eta) for index in range(EPISODES // len(pool))])
    returns = np.zeros(EPISODES)
    for _ in range(model.episode_steps):
        actions = model.project_action(actor(concatenate_inputs(states, theta)).double().numpy())
        step = model.rollout_source(states, actions, theta)
        returns += np.where(np.isfinite(states[:, 0]), step.rewards, 0.0)
        states = np.where(step.termination_probability[:, None] < 0.5, step.next_states, np.nan)
    return returns


def run_ablations(agents_directory, name, step_count, seed, arms):
    env_id, agent_name, conditions = TASKS[name]
    settings = {"env": env_id, "agent": agents_directory / agent_name, "conditions": conditions}
    task = resolve_task_with_agent(load_task(settings))
    factory = partial(make_env, task)
    model = probe_env(task)
    agent = build_agent(find_run(task.agent), model, factory)
    pool = model.pool(factory, 64)
    rng = np.random.default_rng(seed)
    data = collect_transitions(pool, rng, 33_333, lambda states, _: compute_agent_actions(agent, states))
    model = make_batched_model(model, data)
    agent_returns = evaluate_actor(model, pool, lambda inputs: agent(inputs[:, : model.n_state]))
    print(f"{name} agent: {format_interval(agent_returns)}", flush=True)
    results = {}
    for arm in arms:
        base = PolicyOnly(agent, data.states[-4096:]) if arm == "no-base-critic" else agent
        config = TrainerConfig(critic_learning_rate=0.0, critic_updates=1) if arm == "no-beta" else TrainerConfig()
        run = TrainingRun(model, Checkpoint(""), FitOptions(seed), config)
        start_time = time.process_time()
        networks = run.adapt_base(base, ModelVectorEnv(model, pool, 128), data, len(pool), step_count)
        seconds = time.process_time() - start_time
        results[arm] = evaluate_actor(model, pool, DeployedActor(networks, base, None))
        line = f"{name} {arm}: {format_interval(results[arm])} in {seconds:.0f} CPU seconds"
        if arm != arms[0]:
            line += f"; minus {arms[0]} {format_interval(results[arm] - results[arms[0]])}"
        print(line, flush=True)


if __name__ == "__main__":
    directory, task_name, steps, seed_text, *arm_names = sys.argv[1:]
    with run_deterministically(int(seed_text)), limit_workers(1):
        run_ablations(Path(directory), task_name, int(float(steps)), int(seed_text), arm_names or ARMS)
