import numpy as np

from sb3_sca.config.schedules import Constant
from sb3_sca.evaluation.metrics import compute_cost_after_change, count_recovery_steps, decompose_critic_error
from sb3_sca.models.simulation import Scenario


def test_critic_error_decomposition():
    errors = decompose_critic_error(
        estimated=np.array([[13.0], [7.0]]), oracle=np.array([[10.0], [10.0]]), optimal=np.array([[9.0], [11.0]])
    )
    np.testing.assert_allclose(np.ravel(errors), [0.4, 0.3, 0.1])


def test_recovery_metrics_cover_the_steps_from_the_jump_to_the_goal_move():
    scenario = Scenario(Constant(), 100, change_at=20, goal_moves=(80,))
    costs = np.ones((100, 3))
    costs[20:40, 0] = 9
    costs[20:, 1] = 9
    assert count_recovery_steps(costs, np.ones((100, 3)), scenario).tolist() == [22, 60, 1]
    assert compute_cost_after_change(costs, scenario).tolist() == [220, 540, 60]
    assert np.isnan(compute_cost_after_change(costs, Scenario(Constant(), 100))).all()
