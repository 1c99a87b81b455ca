"""Select how a wrapped env is fitted: from the user's agent, by value iteration, or from a base trained here."""

from functools import partial
from typing import cast

import gymnasium
import numpy as np

from sb3_sca.config.tasks import Task
from sb3_sca.critic.critic import Critic
from sb3_sca.models.adapters.factory import EnvFactory, make_env
from sb3_sca.models.adapters.pool import EnvPool
from sb3_sca.models.gym.env_model import EnvModel
from sb3_sca.offline.actor_critic.checkpoint import compute_fit_digest, open_checkpoint
from sb3_sca.offline.agents.agent_fit import fit_agent
from sb3_sca.offline.agents.loading import apply_agent_settings, load_agent
from sb3_sca.offline.agents.zoo_run import find_run
from sb3_sca.offline.envs.env_fit import fit_env
from sb3_sca.offline.envs.learned_state import learn_state
from sb3_sca.offline.envs.observability import detect_partial_observability
from sb3_sca.offline.envs.probe import probe_env, resolve_env_task
from sb3_sca.offline.options import FitOptions
from sb3_sca.offline.validation import make_validation_evaluator, validate_critic
from sb3_sca.utils.determinism import run_deterministically
from sb3_sca.utils.progress import show_progress

_MIN_SOLVED_FRACTION = 0.5  # of the gap between a constant action's return and the env's reward_threshold


def resolve_task_with_agent(task: Task) -> Task:
    """Return an env's task with its agent's settings, its ranges and its nominal values filled in."""
    return resolve_env_task(apply_agent_settings(task))


def _validate_env_critic(critic: Critic, factory: EnvFactory, seed: int, progress: bool) -> Critic:
    """Add the model's description and the validation results to ``critic.report``, and return ``critic``."""
    model = cast(EnvModel, critic.model)
    critic.report |= {"model": model.metadata.source, "reason": model.metadata.reason}
    if config := model.metadata.sensing:
        critic.report["sensing"] = {"reason": config.reason, "noise": config.noise, "steps": config.lags[-1]}
    budget_settings = "fit.practice" if critic.is_from_agent else "fit.sweeps and fit.transitions"
    with show_progress("Validating on new conditions", 1, show=progress):
        evaluator = make_validation_evaluator(model, model.task.fit.validation_cases, seed, factory)
        validate_critic(critic, evaluator, model.actions.get_idle_actions(), budget_settings)
    return critic


def _is_below_threshold(critic: Critic) -> bool:
    """Return whether the controller's return is far below the env's ``reward_threshold``, if it has one."""
    spec = gymnasium.registry.get(critic.model.task.name)
    if spec is None or spec.reward_threshold is None:
        return False
    returns = critic.report["returns"]
    improvement = returns["estimated"] - returns["nothing"]
    return improvement < _MIN_SOLVED_FRACTION * (spec.reward_threshold - returns["nothing"])


def fit_wrapped_env(task: Task, custom_factory: EnvFactory | None, options: FitOptions) -> Critic:
    """Return a validated critic for the resolved ``task``.

    Without an agent, value iteration comes first. If it fails or doesn't apply, the actor-critic trainer
    learns a base at η₀ and adapts it, and the better of the two critics is returned.

    :param custom_factory: Makes the env, if ``task`` can't.
    """
    factory = custom_factory or partial(make_env, task, check=True)
    seed = options.seed
    progress = options.progress
    run = find_run(task.agent) if task.agent else None
    digest = compute_fit_digest(task, run.files if run else [], seed)
    checkpoint = open_checkpoint(digest, options.resume, options.checkpoint)
    model = probe_env(task, EnvPool(factory, 4) if custom_factory else None)
    # Both routes are validated on the same episodes, so that their returns can be compared.
    validation_seed, revalidation_seed = np.random.SeedSequence(seed).spawn(1)[0].generate_state(2).tolist()
    validate = partial(_validate_env_critic, factory=factory, seed=validation_seed, progress=progress)

    agent = load_agent(run, model, factory) if run else None
    can_train_base = task.fit.base_steps != 0 and not task.fit.teachers
    can_iterate_values = not model.actions.sizes and bool(task.fit.sweeps or task.fit.teachers)
    if not (agent or can_train_base or can_iterate_values):
        cause = "discrete actions" if model.actions.sizes else "fit.sweeps=0"
        raise ValueError(f"{task.name} has {cause}, so it needs an `agent`, or `fit.base_steps` above 0.")
    observer_config = detect_partial_observability(model, factory)
    checkpoint.save()  # so that a fit can be resumed whenever it is interrupted
    first_critic = None
    if can_iterate_values and not (agent or checkpoint.stages):
        first_critic = validate(fit_env(model, observer_config, factory, np.random.default_rng(seed), progress))
        if not can_train_base or not (first_critic.report["failure"] or _is_below_threshold(first_critic)):
            return first_critic

    with run_deterministically(seed):  # so that a resumed fit, which skips value iteration, learns the same model
        rng = np.random.default_rng(seed)
        if observer_config:
            model = learn_state(model, observer_config, agent, factory, rng, progress)
        critic = fit_agent(model, agent, factory, rng, checkpoint, options)
    base_steps = critic.report["training"]["steps"].get("base")
    critic.report["base"] = f"the critic of {run.model.name}" if run else f"trained at η₀ for {base_steps:,} steps"
    validate(critic)
    if first_critic is None:
        return critic

    first_report = first_critic.report
    critic.report["base"] += f", since value iteration scored {first_report['returns']['estimated']:.4g}"
    if not first_report["failure"] and first_report["costs"]["estimated"] < critic.report["costs"]["estimated"]:
        if "plan" in critic.report:  # the rejected critic's plan is needed to repeat this comparison
            first_report["plan"] = critic.report["plan"]
        return validate(first_critic, seed=revalidation_seed)  # the previous episodes selected this critic
    return critic
