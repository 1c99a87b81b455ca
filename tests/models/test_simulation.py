import numpy as np

from sb3_sca.config.schedules import Constant
from sb3_sca.models.simulation import BatchSimulator, Scenario, TimeStep, make_batch_simulator, rollout


class Integrators(BatchSimulator):
    """x' = x + u, at a cost of x'. A run ends at x ≥ 3."""

    def __init__(self, steps):
        self.scenario = Scenario(Constant(), steps)
        self.states = np.zeros(2)
        self.step(np.zeros(2))

    def step(self, actions, active_mask=None):
        self.states += actions  # in place, like the compiled simulator
        x = self.states.copy()
        no_flags = np.zeros(2, dtype=bool)
        self.time_step = TimeStep(x, -x, x, x, episode_start=no_flags, ended=x >= 3, violation=no_flags)


def hold_action(time_step, active_mask):
    return np.array([1.0, 2.0])


def test_rollout_records_before_each_step_and_reports_costs_after_it():
    simulator = Integrators(steps=4)
    result = rollout(simulator, hold_action, lambda: {"states": simulator.states})
    assert result.records["states"].T.tolist() == [[0, 1, 2, 3], [0, 2, 4, 6]]
    assert result.cost.T.tolist() == [[1, 2, 3, 4], [2, 4, 6, 8]]
    assert result.active_mask.all()


def test_single_episode_rollout_includes_the_final_transition_and_stops_early():
    result = rollout(Integrators(steps=10), hold_action, single_episode=True)
    assert result.active_mask.T.tolist() == [[True, True, True], [True, True, False]]


def test_crashed_plant_keeps_its_state_and_pays_the_cost_bound(quadrotor):
    simulator = make_batch_simulator(quadrotor, Scenario(Constant(), 300), n=2, seed=0)
    result = rollout(simulator, lambda *_: np.full((2, 4), -1.0), lambda: {"states": simulator.states})
    assert result.ended[-3].all()
    assert (result.cost[-2:] == quadrotor.cost_bound).all()
    np.testing.assert_array_equal(result.records["states"][-1], result.records["states"][-2])
