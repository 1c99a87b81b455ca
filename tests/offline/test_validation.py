import numpy as np
import pytest
from scipy import stats

from sb3_sca import Parameter, Plant, fit, load_critic, register_plant
from sb3_sca.offline.episodes import Episodes
from sb3_sca.offline.summary import describe_fit
from sb3_sca.offline.validation import FitFailed, compute_paired_gain, sample_validation_parameters

SMALL = {"trajectories": 60, "updates": 300, "width": 8, "validation_cases": 16}
register_plant(
    Plant(
        name="unstable-scalar",
        dt=0.1,
        parameters={"rate": Parameter(0.5, range=(-1.0, 1.0)), "weak_rate": Parameter(0.0), "force": Parameter(4.0)},
        derivative=lambda x, u, p: (p.rate * x[0] + p.force * u[0] + 1e-3 * p.weak_rate * x[0],),
        cost=lambda x, u, r, p: x[0] ** 2 + 0.1 * u[0] ** 2,
        cost_bound=10.0,
        equilibrium=lambda x, r, p: ((0,), (0,)),
        start=lambda rng, p: rng.uniform(0.5, 1, 1),
        crashed=lambda x, r, p: abs(x[0]) > 3,
        sensor_noise=1e-3,
        horizon=40,
        episode_steps=40,
    )
)


def test_the_interval_matches_a_paired_t_test(rng):
    episodes, baseline = (Episodes(None, rng.normal(mean, 1, 20), None, None, None) for mean in (0, 1))
    assert compute_paired_gain(episodes, baseline)[1:] == pytest.approx(
        stats.ttest_rel(baseline.costs, episodes.costs).confidence_interval()
    )


def test_the_episodes_include_both_ends_of_every_range(quadrotor, rng):
    eta = sample_validation_parameters(quadrotor.space, rng, 10)
    np.testing.assert_allclose([eta.min(axis=0), eta.max(axis=0)], [[0.8675, 0.5, 0.5], [3.123, 6, 1]])
    assert quadrotor.space.is_feasible(eta).all()


def test_an_infeasible_range_is_refused_with_its_feasible_part():
    with pytest.raises(ValueError, match=r"infeasible at mass = 6.*within \[1, 3.24\]"):
        fit({"plant": "quadrotor", "conditions": {"mass": [1, 6]}}, progress=False)


@pytest.mark.slow
def test_the_report_compares_and_names_what_is_not_identified():
    critic = fit(
        {"plant": "unstable-scalar", "conditions": {"force": [1.5, 8], "weak_rate": [-9, 9]}, "fit": SMALL},
        progress=False,
    )
    report = critic.report
    assert report["failure"] is None and report["ended"] == {"estimated": 0, "oracle": 0, "fixed": 0, "nothing": 16}
    assert report["costs"]["oracle"] < report["costs"]["estimated"] < 0.1 * report["costs"]["nothing"]
    assert report["gains"]["nothing"][0] == pytest.approx(report["costs"]["nothing"] - report["costs"]["estimated"])
    assert "NOT identified (median error, as a fraction of the range): weak_rate" in describe_fit(critic)
    assert report["identification"]["force"] < 0.05


@pytest.mark.slow
def test_a_fit_that_crashes_fails_and_saves_its_critic(tmp_path):
    task = {"plant": "unstable-scalar", "conditions": {"rate": [-1, 1]}, "action_delay": 20, "fit": SMALL}
    with pytest.raises(FitFailed, match=r"It crashes in \d+ of 16 episodes, as at rate = ") as failure:
        fit(task, keep=tmp_path / "failed.sca", progress=False)
    assert load_critic(tmp_path / "failed.sca").report == failure.value.critic.report


@pytest.mark.slow
def test_a_fit_that_does_not_beat_doing_nothing_fails():
    task = {"plant": "unstable-scalar", "parameters": {"force": 1e-9}, "conditions": {"rate": [-2, -1]}, "fit": SMALL}
    with pytest.raises(FitFailed, match="doesn't clearly beat doing nothing"):
        fit(task, progress=False)
