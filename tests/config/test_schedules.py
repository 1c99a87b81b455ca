import numpy as np
import pytest

from sb3_sca.config.conditions import Condition, ConditionSpace
from sb3_sca.config.schedules import KINDS, BatchScheduler, as_schedule

SPACE = ConditionSpace(
    "rig", [Condition("a", 1, 0, 4), Condition("b", 2, 1, 100, scale="log")], lambda eta: eta[:, 0] < 3.5
)


def run_schedule(schedule, steps, reset_at=None, seed=0, n=1):
    scheduler = BatchScheduler(as_schedule(schedule), SPACE, n, np.random.default_rng(seed))
    history = []
    for k in range(steps):
        if k == reset_at:
            scheduler.start_episode([0])
        history.append(scheduler.eta.copy())
        scheduler.tick()
    return np.array(history)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({"kind": "constant", "eta": {"a": 3}}, [3, 3, 3, 3, 3, 3]),
        ({"kind": "abrupt", "at": 2, "before": {}, "after": {"a": "2e0"}}, [1, 1, 2, 2, 1, 1]),
        ({"kind": "abrupt", "at": 2, "before": {}, "after": {"a": 2}, "survives_reset": True}, [1, 1, 2, 2, 2, 2]),
        ({"kind": "gradual", "duration": 2, "before": {"a": 0}, "after": {"a": 3}}, [0, 1.5, 3, 3, 0, 1.5]),
        ({"kind": "recurring", "dwell": 1, "values": [{"a": 0}, {}, {"a": 2}]}, [0, 1, 2, 0, 1, 2]),
        (lambda step, rng: {"a": step}, [0, 1, 2, 3, 0, 1]),
    ],
)
def test_literal_histories_with_a_reset_at_step_four(schedule, expected):
    np.testing.assert_allclose(run_schedule(schedule, 6, reset_at=4)[:, 0, 0], expected, atol=1e-12)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(3))
def test_every_kind_is_seeded_and_stays_in_the_family(kind, seed):
    history = run_schedule(kind, 600, reset_at=350, seed=seed, n=3)
    np.testing.assert_array_equal(history, run_schedule(kind, 600, reset_at=350, seed=seed, n=3))
    assert (np.abs(SPACE.encode(history)) <= 1 + 1e-12).all()
    assert (history[..., 0] < 3.5).all()


def test_a_long_ramp_is_linear_across_blocks():
    ramp = run_schedule({"kind": "gradual", "duration": 600, "before": {"a": 0}, "after": {"a": 3}}, 700)[:, 0, 0]
    np.testing.assert_allclose(ramp, np.minimum(np.arange(700) / 200, 3), atol=1e-12)


def test_a_reset_resamples_only_that_env():
    history = run_schedule("per_episode", 4, reset_at=2, n=2)
    assert (history[1, 0] != history[2, 0]).all()
    assert (history[0, 1] == history[3, 1]).all()


def test_random_walk_has_the_stated_step():
    steps = np.diff(run_schedule({"kind": "random_walk", "std": 0.001}, 2000)[:, 0, 0])
    assert steps.std() == pytest.approx(0.004, rel=0.1)


def test_misspelled_names_get_a_suggestion():
    with pytest.raises(ValueError, match="Did you mean 'gradual'"):
        as_schedule("gradul")
    with pytest.raises(ValueError, match="Did you mean 'dwell'"):
        as_schedule({"kind": "recurring", "dwel": 3})
