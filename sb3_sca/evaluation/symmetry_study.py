"""Yu and Lee's experiment: do unmodified TD3 and SAC learn faster when the observation is invariant to yaw?"""

import json
import math
from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple, cast

import gymnasium
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv, VecMonitor

from sb3_sca.envs.paper_env import PaperReward
from sb3_sca.envs.plant_env import PlantEnv
from sb3_sca.envs.vec_env import PlantVecEnv
from sb3_sca.evaluation.baselines.peers import build_algorithm, train_algorithm
from sb3_sca.evaluation.baselines.vanilla_settings import N_ENVS, load_vanilla_settings
from sb3_sca.evaluation.jobs import Job, compute_digest, raise_failures, run_jobs
from sb3_sca.evaluation.plots import to_png
from sb3_sca.plants.quadrotor import paper_v1
from sb3_sca.utils.files import write_atomically
from sb3_sca.utils.sources import compute_package_digest
from sb3_sca.utils.tables import to_csv
from sb3_sca.wrappers import VecCanonicalObservation
from sb3_sca.wrappers.batching import PaperVecEnv
from sb3_sca.wrappers.shaping import ShapedReward

ALGORITHMS = ("TD3", "SAC")
FRAMES = ("raw", "canonical", "body")
_CHECKPOINT_COUNT = 20
_EVALUATION_EPISODES = 32  # with fewer, a single crash dominates a checkpoint's mean


class TrainingConfig(NamedTuple):
    steps: int
    width: int = 64  # of both hidden layers
    update_every: int | None = None  # env steps per gradient step; by default as in ``load_vanilla_settings``
    n_steps: int = 5  # of the TD target. At 200 Hz, an action's effect after one step is too small to learn from.


def _make_plant_env(env_id: str) -> PlantEnv:
    return cast(PlantEnv, gymnasium.make(env_id).unwrapped)


def _make_vec_env(plant_env: PlantEnv, frame: str, n_envs: int, *, training: bool) -> VecEnv:
    """The paper's envs keep their reward and schedule. Any other env is held at η₀, with a shaped training reward."""
    env: VecEnv
    model = plant_env.sca_model
    if not isinstance(plant_env, PaperReward):
        env = VecMonitor(PlantVecEnv(model.task, n_envs, "constant"))
        env = ShapedReward(env, model) if training else env
    elif training or model.plant.name != paper_v1.PLANT.name:
        env = VecMonitor(PaperVecEnv(model.task, n_envs))
    else:
        paper_env = PaperVecEnv(model.task, n_envs, "constant", max_episode_steps=paper_v1.EVALUATION_STEPS)
        paper_env.use_evaluation_starts()
        env = VecMonitor(paper_env)
    return env if frame == "raw" else VecCanonicalObservation(env, frame)


class _LearningCurveCallback(BaseCallback):
    """Evaluates the deterministic policy every ``interval`` steps, always from the same initial states."""

    def __init__(self, env: VecEnv, interval: int) -> None:
        super().__init__()
        self._env = env
        self._interval = interval
        self.curve: list[tuple[int, float, float]] = []  # steps, mean return, survival rate

    def _on_step(self) -> bool:
        if self.num_timesteps >= (len(self.curve) + 1) * self._interval:
            self._env.seed(10_000)
            returns, lengths = evaluate_policy(self.model, self._env, _EVALUATION_EPISODES, return_episode_rewards=True)
            mean_return = float(np.mean(returns))
            survival_rate = float(np.equal(lengths, self._env.get_attr("max_episode_steps")).mean())
            self.curve.append((self.num_timesteps, mean_return, survival_rate))
            self.logger.record("eval/mean_reward", mean_return)
            self.logger.record("eval/survived", survival_rate)
        return True


def _record_learning_curve(
    env_id: str, config: TrainingConfig, algorithm_name: str, frame: str, seed: int, log_directory: Path
) -> bytes:
    plant_env = _make_plant_env(env_id)
    env = _make_vec_env(plant_env, frame, N_ENVS, training=True)
    evaluation_env = _make_vec_env(plant_env, frame, _EVALUATION_EPISODES, training=False)
    callback = _LearningCurveCallback(evaluation_env, config.steps // _CHECKPOINT_COUNT)
    overrides = {
        "policy_kwargs": {"net_arch": [config.width] * 2},
        "n_steps": config.n_steps,
        "learning_rate": LinearSchedule(1.5e-3, 0.0, 1.0),
    }
    if config.update_every:
        divisor = math.gcd(N_ENVS, config.update_every)
        overrides["train_freq"] = config.update_every // divisor
        overrides["gradient_steps"] = N_ENVS // divisor
    model = plant_env.sca_model
    settings = load_vanilla_settings(model.task, algorithm_name.lower(), config.steps).hyperparameters
    algorithm = build_algorithm(algorithm_name, model, env, settings, seed, overrides)
    train_algorithm(algorithm, config.steps, log_directory / f"{algorithm_name}_{frame}_{seed}", callback)
    return json.dumps(callback.curve).encode()


def _plot_curves(curves: pd.DataFrame) -> Figure:
    metric = "cost" if "cost" in curves else "return"
    algorithms = curves.algorithm.unique()
    figure = Figure(figsize=(5 * len(algorithms), 3.6), layout="constrained")
    panels = figure.subplots(1, len(algorithms), sharey=True, squeeze=False)[0]
    for axes, algorithm in zip(panels, algorithms, strict=True):
        for frame, rows in curves[curves.algorithm == algorithm].groupby("frame", sort=False):
            scores = rows.groupby("steps")[metric].agg(["mean", "min", "max"])
            axes.plot(scores.index, scores["mean"], marker=".", label=frame)
            axes.fill_between(scores.index, scores["min"], scores["max"], alpha=0.15)
        axes.set(title=algorithm, xlabel="env steps", yscale="symlog" if metric == "cost" else "linear")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.25)
    panels[0].set_ylabel(f"{metric}: mean and range of {curves.seed.nunique()} seed(s)")
    panels[0].legend()
    return figure


def summarize_curves(curves: pd.DataFrame) -> pd.DataFrame:
    """Return each mean curve's final values, and the fraction of training it needs to match the raw frame's return."""
    mean_curves = {
        key: rows.groupby("steps").mean(numeric_only=True)
        for key, rows in curves.groupby(["algorithm", "frame"], sort=False)
    }
    table = {}
    for (algorithm, frame), curve in mean_curves.items():
        final = curve.iloc[-1]
        raw_final_return = mean_curves[algorithm, "raw"]["return"].iloc[-1]
        row = {
            "final return": final["return"],
            "share of steps to raw's final": curve.index[curve["return"] >= raw_final_return].min() / curve.index[-1],
            "finally survived [%]": 100 * final["survived"],
        }
        if "cost" in curve:
            row["final cost"] = final["cost"]
        table[f"{algorithm} {frame}"] = row
    return pd.DataFrame.from_dict(table, orient="index")


def run_symmetry_study(
    env_id: str,
    config: TrainingConfig,
    seed_count: int,
    output_directory: Path,
    algorithms: Sequence[str] = ALGORITHMS,
    frames: Sequence[str] = FRAMES,
) -> pd.DataFrame:
    """Write curves.csv, curves.png and TensorBoard runs, and return the curves."""
    key = compute_digest(env_id, config, compute_package_digest())
    jobs = {
        run: Job("-".join(map(str, run)), key, ".json", partial(_record_learning_curve, env_id, config, *run))
        for run in product(algorithms, frames, range(seed_count))
    }
    raise_failures(run_jobs("Training", list(jobs.values()), output_directory, env_id))
    points = [
        (*run, *point)
        for run, job in jobs.items()
        for point in json.loads(job.get_result_path(output_directory).read_bytes())
    ]
    curves = pd.DataFrame(points, columns=["algorithm", "frame", "seed", "steps", "return", "survived"])
    plant_env = _make_plant_env(env_id)
    if not isinstance(plant_env, PaperReward):
        model = plant_env.sca_model  # the reward is 1 − g / cost_bound, and 0 for the steps after a crash
        curves["cost"] = (model.episode_steps - curves["return"]) * model.cost_bound
    write_atomically(output_directory / "curves.csv", to_csv(curves))
    write_atomically(output_directory / "curves.png", to_png(_plot_curves(curves)))
    return curves
