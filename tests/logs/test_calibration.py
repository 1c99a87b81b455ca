"""The logs here come from an exact discretization of the PMSM's equations, which shares no code with the plant."""

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import expm

from sb3_sca import Parameter, Plant, register_plant
from sb3_sca.config.tasks import load_task
from sb3_sca.logs.calibrated_task import build_calibrated_task, to_yaml
from sb3_sca.logs.calibration import calibrate
from sb3_sca.logs.log_analysis import analyze_log
from sb3_sca.logs.recordings import DraftModel, load_log
from sb3_sca.logs.replay import replay_log

TRUTH = {"resistance": 0.025, "l_d": 0.3e-3, "l_q": 0.9e-3, "flux": 0.05}
NOISE = (0.4, 0.8)  # [A]


def simulate_motor(delay=0, seed=0, steps=1500, **changes):
    """Return a log of a proportional current loop with random references, at a slowly rising speed."""
    rng = np.random.default_rng(seed)
    resistance, l_d, l_q, flux = (TRUTH | changes).values()
    currents = np.zeros(2)
    pending_actions = [np.zeros(2)] * delay
    rows = []
    for k in range(steps):
        if k % 75 == 0:
            reference = rng.uniform((-120, -120), (0, 120))
            omega = 3 * (60 + k / 20)  # electrical, with 3 pole pairs
            rates = [  # of (i_d, i_q), from (i_d, i_q, u_d, u_q, 1)
                [-resistance / l_d, omega * l_q / l_d, 150 / l_d, 0, 0],
                [-omega * l_d / l_q, -resistance / l_q, 0, 150 / l_q, -omega * flux / l_q],
            ]
            transition = expm(1e-4 * np.vstack([rates, np.zeros((3, 5))]))[:2]
        measurement = currents + rng.normal(0, NOISE)
        pending_actions.append(np.clip((0.002, 0.006) * (reference - measurement), -0.7, 0.7))
        rows.append([k * 1e-4, *measurement, omega / 3, *pending_actions[-1]])
        currents = transition @ [*currents, *pending_actions.pop(0), 1]
    return pd.DataFrame(rows, columns=["time", "i_d", "i_q", "omega", "u_d", "u_q"])


def load_table(tmp_path, table, **task):
    table.to_csv(tmp_path / "log.csv", index=False)
    model = DraftModel(load_task({"plant": "pmsm"} | task))
    return model, load_log(model, tmp_path / "log.csv")


def calibrate_table(tmp_path, table, names=tuple(TRUTH), **task):
    model, log = load_table(tmp_path, table, **task)
    return calibrate(model, [log], names)


def get_fitted_values(result):
    return {name: interval.value for name, interval in result.parameters.items()}


@pytest.mark.parametrize("delay", [0, 3])
def test_parameters_noise_and_delay_are_recovered(tmp_path, delay):
    result = calibrate_table(tmp_path, simulate_motor(delay))
    assert get_fitted_values(result) == pytest.approx(TRUTH, rel=0.02)
    assert result.delay == (delay, delay, delay)
    np.testing.assert_allclose(result.noise.sensor_std[:2], NOISE, rtol=0.1)
    assert result.converged
    assert not result.confounded
    assert not result.held_out.poorly_predicted_channels


@pytest.mark.slow
def test_intervals_cover_the_true_values_and_are_tight(tmp_path):
    results = [calibrate_table(tmp_path, simulate_motor(1, seed, steps=900)) for seed in range(6)]
    value, low, high = np.array([list(result.parameters.values()) for result in results]).transpose(2, 0, 1)
    truth = np.array(list(TRUTH.values()))
    assert ((low < truth) & (truth < high)).mean() > 0.8
    assert np.median((high - low) / 2 / np.abs(value - truth)) < 10


@pytest.mark.slow
def test_calibration_is_robust_to_lost_rows_outliers_and_a_missing_channel(tmp_path, rng):
    table = simulate_motor(2)
    table.loc[rng.choice(1500, 15), "i_q"] += 80
    table = table.drop(index=rng.choice(np.arange(1, 1500), 75))
    result = calibrate_table(tmp_path, table)
    assert get_fitted_values(result) == pytest.approx(TRUTH, rel=0.04)
    assert result.delay.value == 2
    result = calibrate_table(
        tmp_path,
        simulate_motor(2).assign(i_d=np.nan),
        ["l_q", "flux"],
        parameters=TRUTH | {"l_q": 1.3e-3, "flux": 0.07},
    )
    assert get_fitted_values(result) == pytest.approx({"l_q": TRUTH["l_q"], "flux": TRUTH["flux"]}, rel=0.02)


@pytest.mark.slow
def test_smoothed_logs_are_fitted_many_steps_ahead(tmp_path):
    table = simulate_motor(1)
    white_noise = pd.DataFrame(np.random.default_rng(1).normal(0, 6, (1500, 2)))
    table[["i_d", "i_q"]] += white_noise.rolling(9, 1).mean().rolling(9, 1).mean().to_numpy()
    table[["i_d", "i_q"]] = table[["i_d", "i_q"]].rolling(3, 1, center=True).mean()
    result = calibrate_table(tmp_path, table)
    assert result.horizon == 50
    assert get_fitted_values(result) == pytest.approx(TRUTH, rel=0.1)


def test_unidentifiable_parameters_are_reported(tmp_path):
    result = calibrate_table(tmp_path, simulate_motor(), [*TRUTH, "voltage", "max_speed"])
    assert sorted(map(sorted, result.confounded)) == [sorted([*TRUTH, "voltage"]), ["max_speed"]]
    assert result.parameters["max_speed"].value == 300
    assert result.parameters["flux"].value / result.parameters["voltage"].value == pytest.approx(0.05 / 150, rel=0.02)


def test_logged_parameter_is_used_at_each_step(tmp_path):
    table = simulate_motor().assign(bus=lambda rows: 150 - 400 * rows.time)
    table[["u_d", "u_q"]] = table[["u_d", "u_q"]].mul(150 / table.bus, axis=0)
    model, log = load_table(tmp_path, table, log={"parameters": {"voltage": "bus"}})
    result = calibrate(model, [log], list(TRUTH))
    assert get_fitted_values(result) == pytest.approx(TRUTH, rel=0.02)
    task = build_calibrated_task(model.task, model, [log], result)[0]
    assert task.parameters["voltage"] == pytest.approx(120, rel=1e-3)
    model = DraftModel(task)
    replay = replay_log(model, log)
    assert model.space.decode(replay.theta[-1]) == pytest.approx(list(TRUTH.values()), rel=0.1)
    assert model.kernel_handle["nominal"][0, list(model.nominal).index("voltage")] == task.parameters["voltage"]


def test_calibrated_task_keeps_the_other_settings(tmp_path):
    settings = {"conditions": {"flux": {"range": [0.06, 0.08], "scale": "log"}, "l_d": [2e-4, 4e-4]}, "discount": 0.98}
    model, log = load_table(tmp_path, simulate_motor(1), parameters=TRUTH | {"flux": 0.07}, **settings)
    task, notes = build_calibrated_task(model.task, model, [log], calibrate(model, [log], ["FLUX"]))
    (tmp_path / "new.yml").write_bytes(to_yaml(task, ["a log's name\nplant: quadrotor"]))
    task = load_task(tmp_path / "new.yml")
    assert task.parameters == TRUTH | {"flux": pytest.approx(0.05, rel=0.01)}
    assert task.plant == "pmsm"
    assert task.discount == 0.98
    assert task.action_delay == 1
    assert task.conditions["flux"].scale == "log"
    assert task.conditions["l_d"].range == (2e-4, 4e-4)
    assert task.conditions["flux"].range == (pytest.approx(0.048, rel=0.01), 0.08)
    assert "range of flux" in notes[0]


def test_range_is_shrunk_to_feasible_values(tmp_path):
    model, log = load_table(tmp_path, simulate_motor(steps=300), parameters=TRUTH, conditions={"flux": [0.03, 0.3]})
    task, notes = build_calibrated_task(model.task, model, [log], calibrate(model, [log], []))
    # At 900 rad/s, with 150 A of field weakening, the back-EMF reaches 0.9 of 150 V at this flux.
    assert task.conditions["flux"].range == (0.03, pytest.approx(135 / 900 + 150 * TRUTH["l_d"], rel=0.03))
    assert notes == [
        f"The range of flux is now [0.03, {task.conditions['flux'].range[1]}], since no controller could hold the rest."
    ]


@pytest.mark.parametrize(
    ("names", "steps", "message"),
    [(["fux"], 200, "Did you mean 'flux'"), (["action_weight"], 200, "can't calibrate"), (["flux"], 60, "only 60")],
)
def test_invalid_arguments_are_rejected(tmp_path, names, steps, message):
    with pytest.raises(ValueError, match=message):
        calibrate_table(tmp_path, simulate_motor(steps=steps), names)


def identify_table(tmp_path, table):
    model, log = load_table(tmp_path, table, parameters=TRUTH, sensor_noise=[*NOISE, 0])
    replay = replay_log(model, log)
    return replay, analyze_log(model, log, replay)


def test_analysis_reports_only_the_changed_condition(tmp_path):
    _, analysis = identify_table(tmp_path, simulate_motor(flux=0.04))
    assert analysis.conditions.changed.to_dict() == {"resistance": False, "l_d": False, "l_q": False, "flux": True}
    assert analysis.conditions["median"].flux == pytest.approx(0.04, rel=0.03)
    errors = analysis.metrics.prediction.query("quantity == 'i_q' and steps == 50").iloc[0]
    assert errors.model < 0.5 * errors.nominal < 0.5 * errors.naive
    assert not analysis.confounded


def test_rejection_names_the_worst_channel(tmp_path):
    table = simulate_motor()
    replay, analysis = identify_table(tmp_path, table.assign(i_d=table.i_d + 40 * np.sin(np.arange(1500) / 6)))
    assert replay.n_rejected > 500
    assert next(iter(replay.worst_channel_counts)) == "i_d"
    assert any("i_d fits worst" in (reason or "") for reason in replay.reasons)
    assert analysis.metrics.channels.over_naive.idxmax() == "i_d"


@pytest.mark.slow
def test_plant_with_a_measurement_map(tmp_path, rng):
    """A mass on a spring, with a position sensor of unknown gain."""
    parameters = {"stiffness": Parameter(4.0, times=(0.5, 2)), "damping": Parameter(1.0), "gain": Parameter(1.0)}
    register_plant(
        Plant(
            name="sensed-spring",
            dt=0.05,
            parameters=parameters,
            derivative=lambda x, u, p: (x[1], 5 * u[0] - p.stiffness * x[0] - p.damping * x[1]),
            measure=lambda x, p: (p.gain * x[0],),
            sensor_noise=0.003,
            cost=lambda x, u, r, p: x[0] ** 2 + u[0] ** 2,
            cost_bound=100.0,
            equilibrium=lambda x, r, p: ((0.0, 0.0), (0.0,)),
            start=lambda rng, p: rng.uniform(-1, 1, 2),
        )
    )
    transition = expm(0.05 * np.array([[0, 1, 0], [-6, -0.6, 5], [0, 0, 0]]))[:2]
    state = [0.3, 0.0]
    rows = []
    actions = rng.uniform(-1, 1, 200).repeat(4)
    for k, action in enumerate(actions):
        rows.append([1.4 * state[0] + rng.normal(0, 0.01), action])
        state = transition @ [*state, actions[k - 2]]
    model, log = load_table(tmp_path, pd.DataFrame(rows, columns=["sensor", "u"]), plant="sensed-spring")
    result = calibrate(model, [log], list(parameters))
    assert get_fitted_values(result) == pytest.approx({"stiffness": 6, "damping": 0.6, "gain": 1.4}, rel=0.02)
    assert result.delay.value == 2
    assert result.noise.sensor_std == pytest.approx([0.01], rel=0.1)
    model = DraftModel(build_calibrated_task(model.task, model, [log], result)[0])
    analysis = analyze_log(model, log, replay_log(model, log))
    assert not analysis.conditions.changed.any()
    assert analysis.metrics.channels.over_naive["sensor"] < 0.1
