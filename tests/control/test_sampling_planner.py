"""The planner on Pendulum's simulator, with a terminal cost whose optimal torque is known."""

import numpy as np
import pytest

from sb3_sca.control.sampling_planner import SamplingPlanner
from sb3_sca.critic.critic import Critic
from sb3_sca.offline.cache import build_model

OPTIMAL_TORQUES = np.linspace(-0.6, 0.6, 40)  # scaled torques


@pytest.fixture(scope="module")
def plan_torques():
    model = build_model({"env": "Pendulum-v1", "conditions": {"m": [0.5, 2.0]}})
    upright = np.column_stack(
        [np.ones(40), np.zeros(40), -0.3 * OPTIMAL_TORQUES]
    )  # a step adds 0.3 rad/s per scaled torque
    theta = np.tile(model.space.nominal_theta, (40, 1))

    def run_planner(**plan):
        critic = Critic(
            model,
            lambda features: 1e3 * features[:, 3] ** 2,
            actor=lambda inputs: np.zeros((len(inputs), 1)),
            plan={"horizon": 1, "spread": 0.5} | plan,
        )
        return SamplingPlanner(critic)(upright, theta)[:, 0]

    return run_planner


def test_later_passes_converge_to_the_optimal_action(plan_torques):
    one_pass_error = np.abs(plan_torques(candidates=8, passes=1) - OPTIMAL_TORQUES).mean()
    three_pass_error = np.abs(plan_torques(candidates=8, passes=3) - OPTIMAL_TORQUES).mean()
    assert three_pass_error < min(0.03, one_pass_error / 3)


def test_caution_is_a_quadratic_penalty_on_the_offset(plan_torques):
    curvature = 0.99 * 1e3 * 0.3**2
    torques = plan_torques(candidates=16, passes=4, caution=curvature * 0.5**2)
    np.testing.assert_allclose(torques, OPTIMAL_TORQUES / 2, atol=0.03)
