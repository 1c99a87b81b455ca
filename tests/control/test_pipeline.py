import numpy as np

from sb3_sca.control.pipeline import ControlPipeline
from sb3_sca.control.tracking.references import ReferenceManager


def make_pipeline(model, n_envs):
    pipeline = ControlPipeline(model, n_envs, ReferenceManager(model, n_envs))
    pipeline.start(np.tile(model.equilibrium_state, (n_envs, 1)))
    return pipeline


def test_a_non_finite_action_is_replaced_by_the_previous_command(quadrotor):
    pipeline = make_pipeline(quadrotor, 1)
    pipeline.compensate_action(np.array([[0.1, 0.2, 0.3, 0.4]]))
    commands = pipeline.compensate_action(np.array([[np.nan, 0.5, -np.inf, 0.6]]))
    np.testing.assert_array_equal(commands, [[0.1, 0.5, 0.3, 0.6]])


def test_a_goal_has_a_velocity_after_two_similar_shifts_but_not_after_a_jump(quadrotor):
    pipeline = make_pipeline(quadrotor, 2)
    measured = np.tile(quadrotor.equilibrium_state, (2, 1))
    pipeline.observe(measured, shift=np.array([[0.001, 0, 0], [0, 0, 0]]))
    assert pipeline.references.goal_velocity is None
    pipeline.observe(measured, shift=np.array([[0.001, 0, 0], [0.5, 0, 0]]))
    np.testing.assert_allclose(pipeline.references.goal_velocity, [[0.001 / quadrotor.dt, 0, 0], [0, 0, 0]])
    pipeline.start(measured[:1], np.array([0]))
    assert not pipeline.references.goal_velocity.any()
