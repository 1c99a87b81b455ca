"""Run one controller through one scenario, and record what the metrics need."""

from typing import NamedTuple

import numpy as np

from sb3_sca.estimation.validity_monitor import REJECTED
from sb3_sca.evaluation.arms import ControllerFactory, PrivilegedController
from sb3_sca.models.model import Model
from sb3_sca.models.simulation import Scenario, TimeStep, make_batch_simulator, rollout
from sb3_sca.utils.arrays import Array


class Trial(NamedTuple):
    """Arrays of shape (steps, runs, ...). A quantity that the controller or the task doesn't have is NaN."""

    states: Array
    theta: Array
    theta_hat: Array
    theta_std: Array
    value: Array  # the controller's Ĵ at the true state
    fallback: Array  # the validity monitor rejects the model
    error: Array  # the norm of the tracking error
    reward: Array
    cost: Array
    violation: Array
    ended: Array
    seconds: Array  # (steps,): the controller's wall time for all runs


def run_trial(model: Model, make_controller: ControllerFactory, scenario: Scenario, n: int, seed: int) -> Trial:
    """Simulate ``n`` runs of ``scenario`` on ``model``, which may differ from the controller's model."""
    simulator = make_batch_simulator(model, scenario, n, seed)
    controller = make_controller(n)
    missing = np.full((n, len(model.space)), np.nan)

    def act(time_step: TimeStep, active_mask: Array) -> Array:
        if isinstance(controller, PrivilegedController):
            controller.set_ground_truth(simulator.states.copy(), simulator.theta)
        return controller.act(time_step)

    def record() -> dict[str, Array]:
        estimator = controller.loop.estimator if controller.loop else None
        return {
            "states": simulator.states,
            "theta": simulator.theta,
            "theta_hat": estimator.filter.theta if estimator else missing,
            "theta_std": estimator.filter.theta_std if estimator else missing,
            "value": controller.compute_value(simulator.states),
            "fallback": estimator.monitor.reasons & REJECTED > 0 if estimator else np.zeros(n, dtype=bool),
            "error": simulator.compute_tracking_error(),
        }

    result = rollout(simulator, act, record)
    return Trial(
        **result.records,
        reward=result.reward,
        cost=result.cost,
        violation=result.violation,
        ended=result.ended,
        seconds=result.seconds,
    )
