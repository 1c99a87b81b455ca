"""Default fits of noisy or partially observed envs, against PI control and the fully observed env.

python benchmarks/hidden_state.py [room] [tanks] [pendulum] [steadiness] [cart]
"""

import sys
from collections import deque
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.envs.classic_control import PendulumEnv

from sb3_sca.config.schedules import Constant
from sb3_sca.evaluation.arms import StructuredCriticController
from sb3_sca.evaluation.trial import run_trial
from sb3_sca.models.simulation import Scenario
from sb3_sca.offline.cache import cached_fit
from sb3_sca.offline.episodes import Evaluator
from sb3_sca.offline.validation import compute_paired_gain

ROOT = Path(__file__).parents[1]
EPISODES = 192
SEED = 777
sys.path.insert(0, str(ROOT))
import examples.room  # noqa: E402, F401


class NoisyPendulum(PendulumEnv):
    def __init__(self, noise=0.01, channels=2):
        super().__init__()
        self._noise = noise
        self._channels = channels
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (channels,))

    def _get_obs(self):
        return np.float32(super()._get_obs()[: self._channels] + self.np_random.normal(0, self._noise, self._channels))


class Tanks(gymnasium.Env):
    """A pump with a delay of three steps fills an unobserved tank, which drains into the tank that is controlled."""

    observation_space = gymnasium.spaces.Box(-1.0, 3.0, (2,))
    action_space = gymnasium.spaces.Box(0.0, 1.0, (1,))
    pump = 0.12
    outlet = 0.06

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._upper, self._lower, self._setpoint = self.np_random.uniform(0.2, 0.9, 3)
        self._pipe = deque([0.0] * 3)
        return self._get_observation(), {}

    def step(self, action):
        self._pipe.append(float(np.clip(action[0], 0, 1)))
        transfer_flow = 0.1 * np.sqrt(self._upper)
        outflow = self.outlet * np.sqrt(self._lower)
        self._upper = np.clip(self._upper + self.pump * self._pipe.popleft() - transfer_flow, 0, 2)
        self._lower = np.clip(self._lower + transfer_flow - outflow + self.np_random.normal(0, 0.002), 0, 2)
        cost = 10 * (self._lower - self._setpoint) ** 2 + 0.01 * self._pipe[-1] ** 2
        if self.np_random.random() < 0.02:
            self._setpoint = self.np_random.uniform(0.2, 0.9)
        return self._get_observation(), -cost, False, False, {}

    def _get_observation(self):
        return np.float32([self._lower + self.np_random.normal(0, 0.02), self._setpoint])


def make_cart_without_velocities():
    env = gymnasium.make("InvertedPendulum-v5").unwrapped
    rng = np.random.default_rng(0)
    space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    return gymnasium.wrappers.TransformObservation(env, lambda full: full[:2] + rng.normal(0, 0.002, 2), space)


gymnasium.register("SensedPendulum-v0", NoisyPendulum, max_episode_steps=200)
gymnasium.register("Tanks-v0", Tanks, max_episode_steps=200)
gymnasium.register("SensedCart-v0", make_cart_without_velocities, max_episode_steps=300)
PENDULUM_CONDITIONS = {"m": [0.4, 2.5], "g": [5.6, 18.0]}
TASKS = {
    "room": ROOT / "examples/room.yml",
    "tanks": {"env": "Tanks-v0", "conditions": {"pump": [0.09, 0.25], "outlet": [0.03, 0.09]}},
    "fully_observed": {"env": "Pendulum-v1", "conditions": PENDULUM_CONDITIONS},
    "no_velocity": {"env": "SensedPendulum-v0", "conditions": PENDULUM_CONDITIONS},
    "low_noise": {
        "env": "SensedPendulum-v0",
        "conditions": PENDULUM_CONDITIONS,
        "env_kwargs": {"noise": 0.001, "channels": 3},
    },
    "cart": {"env": "SensedCart-v0", "conditions": {"pole.mass_scale": [0.5, 2.0], "gear_scale": [0.3, 1.5]}},
}


def fit_task(name):
    return cached_fit(TASKS[name])


def make_evaluator(model, n=EPISODES, seed=SEED):
    return Evaluator.from_conditions(
        model, model.space.sample(np.random.default_rng(seed), n), model.episode_steps, seed
    )


def make_pid_policy(gains):
    """PID control of observation 0 to the setpoint in observation 1, with conditional integration against windup."""
    integral = 0.0
    previous_level = None

    def act(time_step, active_mask):
        nonlocal integral, previous_level
        level = time_step.measured[:, :1]
        error = time_step.measured[:, 1:2] - time_step.measured[:, :1]
        action = gains[0] * error + integral - gains[2] * (0.0 if previous_level is None else level - previous_level)
        integral = np.clip(integral + gains[1] * error * ((np.abs(action) < 1) | (action * error < 0)), -1, 1)
        previous_level = level
        return action.clip(-1, 1)

    return act


def tune_pid(model, derivatives):
    """Search a grid on 16 separate tuning episodes, and then a finer grid around its best point."""
    evaluator = make_evaluator(model, 16, SEED + 1)

    def search_grid(proportional, integral, derivative):
        grid = np.stack(np.meshgrid(proportional, integral, derivative), axis=-1).reshape(-1, 3)
        return min(grid, key=lambda gains: evaluator.run(make_pid_policy(gains)).costs.mean())

    p, i, d = search_grid(np.geomspace(1, 16, 5), np.geomspace(0.02, 0.5, 3), derivatives)
    return search_grid(p * np.array([0.75, 1, 1.33]), i * np.array([0.45, 0.67, 1, 1.5, 2.2]), [d])


def compare_with_pid(name):
    critic = fit_task(name)
    evaluator = make_evaluator(critic.model)
    estimated = evaluator.run_with_estimate(critic)
    baselines = {
        "given η": evaluator.run_with_parameters(critic, truth=True),
        "fixed base": evaluator.run_with_parameters(critic, truth=False),
    }
    for label, derivatives in (("PI", [0.0]), ("PID", [10.0, 25.0])):
        gains = tune_pid(critic.model, derivatives)
        baselines[f"{label} {gains.round(2)}"] = evaluator.run(make_pid_policy(gains))
    print(
        f"{name}: cost {estimated.costs.mean():.2f}, median error of η̂ {np.median(estimated.errors, axis=0).round(3)}"
    )
    for label, episodes in baselines.items():
        gain = np.round(compute_paired_gain(estimated, episodes), 2)
        print(f"  {label}: {episodes.costs.mean():.2f}; our gain {gain}", flush=True)


def compare_pendulum_sensors():
    fully_observed, partially_observed = (
        make_evaluator(critic.model).run_with_estimate(critic)
        for critic in map(fit_task, ("fully_observed", "no_velocity"))
    )
    gain = np.array(compute_paired_gain(fully_observed, partially_observed)) / fully_observed.costs.mean()
    print(
        f"pendulum: cost {partially_observed.costs.mean():.1f} against {fully_observed.costs.mean():.1f}, "
        f"a ratio of {(1 + gain).round(3)}"
    )


def measure_estimate_drift():
    """ĝ from step 50 on, when the pendulum is mostly upright and g is unobservable."""
    critic = fit_task("low_noise")
    model = critic.model
    space = critic.model.space
    scenario = Scenario(Constant(), 199, eta=space.sample(np.random.default_rng(SEED), EPISODES))
    trial = run_trial(model, lambda n: StructuredCriticController(critic, n), scenario, EPISODES, SEED)
    estimate, truth = (space.decode(theta[50:])[..., 1] for theta in (trial.theta_hat, trial.theta))
    drift = np.ptp(estimate, axis=0) / truth[0]
    error = np.abs(estimate / truth - 1).mean(axis=0)
    coverage = (np.abs(trial.theta_hat - trial.theta) <= 2 * trial.theta_std)[50:].mean(axis=(0, 1))
    print(
        f"noise 0.001: cost {trial.cost.sum(axis=0).mean():.1f}; "
        f"ĝ moves by {np.quantile(drift, [0.5, 0.95, 1]).round(3)}"
        f" of g and errs by {np.quantile(error, [0.5, 0.95, 1]).round(3)} (median, 95%, worst); ±2σ covers "
        f"{coverage.round(3)}; flagged {trial.fallback.mean():.1%}"
    )


def evaluate_cart():
    critic = fit_task("cart")
    evaluator = make_evaluator(critic.model, 48)
    for label, episodes in (
        ("ours", evaluator.run_with_estimate(critic)),
        ("fixed base", evaluator.run_with_parameters(critic, truth=False)),
    ):
        print(f"cart, {label}: return {episodes.returns.mean():.1f} of 300, {episodes.ended.sum()} of 48 fall")


PARTS = {
    "room": partial(compare_with_pid, "room"),
    "tanks": partial(compare_with_pid, "tanks"),
    "pendulum": compare_pendulum_sensors,
    "steadiness": measure_estimate_drift,
    "cart": evaluate_cart,
}
if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
