"""``sb3-sca run``: train an actor on a fitted critic, and compare controllers with and without adaptation."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from stable_baselines3 import TD3
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.vec_env import VecMonitor

from sb3_sca.callbacks import AdaptationMetricsCallback, IdentificationCallback
from sb3_sca.critic.critic import Critic
from sb3_sca.envs.batch import make_vec_env
from sb3_sca.evaluation.arms import ControllerFactory, NominalController, OracleController, StructuredCriticController
from sb3_sca.evaluation.peer_arms import ConditionedPolicyController
from sb3_sca.evaluation.plots import plot_switch, to_png
from sb3_sca.evaluation.scenarios import make_switch_scenario, make_tracking_scenario
from sb3_sca.evaluation.trial import run_trial
from sb3_sca.models.simulation import Scenario
from sb3_sca.policies import StructuredTD3Policy
from sb3_sca.utils.determinism import run_deterministically
from sb3_sca.utils.files import write_atomically
from sb3_sca.utils.progress import show_progress
from sb3_sca.wrappers import VecIdentifyCondition

SWITCH_RUN_COUNT = 24
TRACKING_RUN_COUNT = 8
_N_ENVS = 8


@run_deterministically(0)  # for the thread count; TD3 then applies `seed`
def train_actor(critic: Critic, steps: int, seed: int, log_directory: Path) -> TD3:
    env = VecIdentifyCondition(VecMonitor(make_vec_env(critic.model.task, _N_ENVS)), critic.model)
    initial_rate = 2e-3 if critic.actor is None else 1e-4  # a stored actor needs only fine-tuning
    algorithm = TD3(
        StructuredTD3Policy,
        env,
        learning_rate=lambda progress_remaining: initial_rate * progress_remaining,
        buffer_size=max(steps, 1000),
        gamma=critic.model.discount,
        policy_delay=1,
        policy_kwargs={"critic": critic},
        tensorboard_log=str(log_directory),
        seed=seed,
        device="cpu",
    )
    with show_progress("Training the TD3 actor", steps, show=True) as advance:
        progress_callback = ConvertCallback(lambda *_: advance(_N_ENVS) or True)
        algorithm.learn(steps, [IdentificationCallback(), AdaptationMetricsCallback(), progress_callback])
    return algorithm


def show_adaptation(critic: Critic, actor: TD3 | None, seed: int, plot_path: Path) -> pd.DataFrame:
    """Run the switch scenario with and without adaptation, write the plot, and return one row per controller."""
    return _compare_controllers(make_switch_scenario(critic.model), critic, actor, seed, plot_path)


def show_tracking(critic: Critic, actor: TD3 | None, seed: int, plot_path: Path) -> pd.DataFrame | None:
    """Like ``show_adaptation``, on the tracking scenario. Return None if the task has no goal or reference."""
    scenario = make_tracking_scenario(critic.model)
    return _compare_controllers(scenario, critic, actor, seed, plot_path) if scenario else None


def _compare_controllers(
    scenario: Scenario, critic: Critic, actor: TD3 | None, seed: int, plot_path: Path
) -> pd.DataFrame:
    model = critic.model
    title = "tracking" if scenario.follows_path else "switch"
    run_count = TRACKING_RUN_COUNT if scenario.follows_path else SWITCH_RUN_COUNT
    selector_name = "horizon" if scenario.follows_path else critic.improve
    estimated_label = f"{selector_name}, η̂"

    factories: dict[str, ControllerFactory] = {"fixed J₀" if actor else "the agent": partial(NominalController, critic)}
    if actor:
        factories["TD3 actor, η̂"] = partial(ConditionedPolicyController, actor, model, None)
    factories[estimated_label] = partial(StructuredCriticController, critic)
    factories[f"{selector_name}, true η"] = partial(OracleController, critic)

    trials = {}
    with show_progress(f"Running the {title} scenario", len(factories), show=True) as advance:
        for label, factory in factories.items():
            with run_deterministically(seed):
                trials[label] = run_trial(model, factory, scenario, run_count, seed + 1)
            advance()
    write_atomically(plot_path, to_png(plot_switch(model, scenario, trials, estimated_label)))
    rows = {
        label: {
            "cost": np.median(trial.cost.sum(axis=0)),
            "error after jump": np.median(trial.error[scenario.recovery].mean(axis=0)),
            "violations": trial.violation.sum(),
            model.termination_label: trial.ended.any(axis=0).sum(),
        }
        for label, trial in trials.items()
    }
    return pd.DataFrame.from_dict(rows, orient="index").dropna(axis=1)
