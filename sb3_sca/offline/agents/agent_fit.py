"""Make an agent adaptive: its critic is J₀, and the actor-critic trainer learns β and a residual on its policy."""

from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from sb3_sca.critic.critic import Critic
from sb3_sca.models.adapters.factory import EnvFactory
from sb3_sca.models.adapters.pool import Transitions, concatenate_transitions
from sb3_sca.models.gym.env_model import EnvModel
from sb3_sca.offline.actor_critic.checkpoint import Checkpoint
from sb3_sca.offline.actor_critic.model_env import ModelVectorEnv
from sb3_sca.offline.actor_critic.networks import DeployedActor, DeployedCritic
from sb3_sca.offline.actor_critic.stages import TrainingRun
from sb3_sca.offline.agents.agent import Base
from sb3_sca.offline.agents.batched import make_batched_model
from sb3_sca.offline.agents.costs import estimate_control_cost, estimate_simulation_costs, get_default_steps
from sb3_sca.offline.agents.loading import compute_agent_actions
from sb3_sca.offline.agents.plans import select_plan
from sb3_sca.offline.envs.dynamics import make_dynamics, train_dynamics
from sb3_sca.offline.envs.exploration import collect_transitions
from sb3_sca.offline.envs.probe import find_confounded_conditions
from sb3_sca.offline.options import FitOptions
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.onnx_export import export_onnx_model, to_onnx
from sb3_sca.utils.onnx_model import OnnxModel
from sb3_sca.utils.progress import show_progress

_REAL_ENV_COUNT = 64
_MODEL_ENV_COUNT = 128


def _add_learned_dynamics(model: EnvModel, data: Transitions) -> EnvModel:
    dynamics = make_dynamics(data)
    train_dynamics(dynamics, data, model.task.fit.updates * (1 if model.is_simulator else 3))
    return model.with_dynamics(export_onnx_model(dynamics, dynamics.n_inputs))


def _export_value(module: DeployedCritic, states: Array) -> OnnxModel:
    """Export β·J₀ with its features' normalization, and with its mean at ``states`` and η₀ as the ``scale``."""
    networks = module.networks
    with torch.no_grad():
        base_values = networks.critic.compute_base_value(module.base.value(torch.tensor(states, dtype=torch.float32)))
    weights = {
        "offset": np.append(np.float32(0), networks.inputs.mean),
        "gain": np.append(np.float32(1), networks.inputs.gain),
        "scale": base_values.mean().numpy(),
    }
    return OnnxModel(to_onnx(module, {"input": len(weights["offset"])}, "output"), weights)


def fit_agent(
    model: EnvModel,
    agent: Base | None,
    factory: EnvFactory,
    rng: np.random.Generator,
    checkpoint: Checkpoint,
    options: FitOptions,
) -> Critic:
    """Train a residual actor and β around ``agent``, or around a base trained here, and select the Improve operator.

    :param model: The result of ``probe_env`` or of ``learn_state``.
    """
    settings = model.task.fit
    run = TrainingRun(model, checkpoint, options)
    with closing(model.pool(factory, _REAL_ENV_COUNT)) as pool:
        base = agent
        transition_count = 0
        if base is None:
            data = collect_transitions(pool, rng, settings.transitions // 10, fixed_eta=model.space.nominal)
            env_cost, _ = estimate_simulation_costs(model, pool.envs[0])
            base_steps = settings.base_steps or get_default_steps(model.episode_steps, env_cost, is_batched=False) // 2
            base = run.train_base(pool, data, base_steps)
            transition_count += len(data.states)

        with show_progress("Collecting the base's transitions", 1, show=options.progress):
            data = collect_transitions(
                pool, rng, settings.transitions // 3, lambda states, _: compute_agent_actions(base, states)
            )
            transition_count += len(data.states)
            batched_model = make_batched_model(model, data)
            if model.is_simulator:  # a learned model can be tested only after its training
                confounded = find_confounded_conditions(model, data, rng)
        envs = ModelVectorEnv(batched_model, pool, _MODEL_ENV_COUNT) if batched_model else pool
        env_cost, rollout_cost = estimate_simulation_costs(batched_model or model, pool.envs[0])
        default_steps = get_default_steps(model.episode_steps, rollout_cost, is_batched=batched_model is not None)
        networks = run.adapt_base(base, envs, data, len(pool), settings.practice or default_steps)

        nominal_theta = torch.tensor(model.space.nominal_theta, dtype=torch.float32) if agent else None
        with show_progress("Exporting the networks", 1, show=options.progress):
            actor_module = DeployedActor(networks, base, nominal_theta)
            actor_graph = to_onnx(actor_module, {"input": len(networks.inputs.mean)}, "output")
            actor = OnnxModel(actor_graph, checkpoint.export_weights())
            network = _export_value(DeployedCritic(networks, base, nominal_theta), data.states[-4096:])
        if batched_model is None and not model.state_is_learned:  # an observer's dynamics were trained with it
            with show_progress("Learning the dynamics", 1, show=options.progress):
                actor_data = collect_transitions(
                    pool, rng, settings.transitions, lambda *inputs: actor(np.hstack(inputs, dtype=np.float32))
                )
                transition_count += len(actor_data.states)
                model = _add_learned_dynamics(model, concatenate_transitions([data, actor_data]))

    model = (batched_model or model).replace(ceiling=float(networks.critic.ceiling))
    if not model.is_simulator:
        confounded = find_confounded_conditions(model, data, rng)
    stage_steps = {name: stage["steps"] for name, stage in checkpoint.stages.items()}
    simulated_count = stage_steps["adaptation"] if batched_model else 0
    report = {
        "value_error": run.value_error,
        "transitions": transition_count + sum(stage_steps.values()) - simulated_count,
        "simulated": simulated_count,
        "training": {"digest": checkpoint.digest, "steps": stage_steps},
        "confounded": confounded,
    }
    critic = Critic(model, network, report=report, actor=actor)
    estimate_cost = partial(estimate_control_cost, critic, env_cost, rollout_cost)
    search_std = networks.actor.action_std * (2 if model.actions.sizes else 1)
    critic = select_plan(critic, data, search_std, estimate_cost, factory, int(rng.integers(2**31)), options.progress)
    return replace(critic, model=model.replace())  # new simulators, whose solver state the selection hasn't changed
