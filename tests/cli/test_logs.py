import re
import shlex
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import pytest
import yaml
from rotorpy.controllers.quadrotor_control import SE3Control
from rotorpy.vehicles.crazyflie_params import quad_params
from rotorpy.vehicles.multirotor import Multirotor
from typer.testing import CliRunner

from sb3_sca.cli.commands import app
from sb3_sca.config.tasks import load_task
from sb3_sca.models.compiled.checks import check_plant
from sb3_sca.offline.cache import build_model
from sb3_sca.offline.validation import sample_range_ends

GUIDE = (Path(__file__).parents[2] / "docs/logs.md").read_text(encoding="utf-8")


def run_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def record_steps(env, steps, sample_action):
    measurement, _ = env.reset(seed=0)
    rows = []
    for _ in range(steps):
        action = sample_action()
        rows.append([*measurement, *action])
        measurement = env.step(action)[0]
    return pd.DataFrame(rows)


def record_motor_log(rng):
    """Return 110 steps of the PMSM, without the reference's columns."""
    env = gymnasium.make("sca/PMSM-v0").unwrapped
    return record_steps(env, 110, lambda: rng.uniform(-0.1, 0.1, 2)).drop(columns=[3, 4])


@pytest.mark.slow
def test_identify_replays_a_log_without_a_layout(tmp_path, rng):
    schedule = {"kind": "abrupt", "at": 100, "before": {"mass": 1.3}, "after": {"mass": 2.4}}
    env = gymnasium.make("sca/Quadrotor-v0", schedule=schedule).unwrapped
    log = record_steps(env, 200, lambda: rng.normal(0, 0.05, 4))
    log = log.set_axis([*(f"x{i}" for i in range(18)), "a1", "a2", "a3", "a4"], axis=1).assign(time=log.index / 100)
    log.drop(index=[50, 51]).to_csv(tmp_path / "flight.csv", index=False, sep=";", decimal=",")
    output = run_command("identify", "quadrotor", tmp_path / "flight.csv", "--out", tmp_path)
    assert "0 of 200 steps flagged (0.0%). 2 had no measurement." in output
    assert "Changed: mass" in output
    np.testing.assert_allclose(pd.read_csv(tmp_path / "estimates.csv").mass[[99, 199]], [1.3, 2.4], rtol=0.01)


@pytest.mark.slow
def test_time_column_is_checked_against_the_envs_step(tmp_path, rng):
    env = gymnasium.make("Pendulum-v1")
    env.unwrapped.m = 1.6
    log = record_steps(env, 120, lambda: rng.uniform(-2, 2, 1)).set_axis(["cos", "sin", "rate", "torque"], axis=1)
    (tmp_path / "task.yml").write_text("env: Pendulum-v1\nconditions: {m: [0.5, 2]}")
    log.assign(time=0.05 * log.index).drop(index=[60, 61, 62]).to_csv(tmp_path / "log.csv", index=False)
    assert "3 had no measurement" in run_command(
        "identify", tmp_path / "task.yml", tmp_path / "log.csv", "--out", tmp_path
    )
    estimates = pd.read_csv(tmp_path / "estimates.csv")
    assert estimates.time.iloc[-1] == pytest.approx(5.95)
    assert estimates.m[59] == pytest.approx(1.6, rel=0.02)
    log.assign(time=0.1 * log.index).to_csv(tmp_path / "log.csv", index=False)
    with pytest.raises(ValueError, match=r"every 0\.1, but the model's step is 0\.05"):
        run_command("identify", tmp_path / "task.yml", tmp_path / "log.csv", "--out", tmp_path)


@pytest.mark.slow
def test_inputs_and_unrelated_files_are_not_overwritten(tmp_path, rng, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, row_count in (("a/log.csv", 110), ("b/log.csv", 5), ("c/estimates.csv", 5)):
        Path(name).parent.mkdir()
        record_motor_log(rng)[:row_count].to_csv(name, index=False, header=False)
    run_command("identify", "pmsm", "b/log.csv")
    run_command("identify", "pmsm", "b/log.csv")
    Path("task.yml").write_text("plant: pmsm")
    Path("existing.yml").write_text("plant: vehicle")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    for arguments, message in (
        ("identify pmsm a/log.csv", "--overwrite"),
        ("identify pmsm c/estimates.csv --out c --overwrite", "would replace the input"),
        ("calibrate task.yml a/log.csv --out ./task.yml --overwrite", "would replace the input"),
        ("calibrate task.yml a/log.csv --out existing.yml", "--overwrite"),
        ("calibrate task.yml a/log.csv --out a/log.csv", "must end in .yml"),
    ):
        with pytest.raises(ValueError, match=message):
            run_command(*arguments.split())
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    run_command("calibrate", "task.yml", "a/log.csv", "--out", "existing.yml", "--overwrite")
    assert load_task("existing.yml").plant == "pmsm"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "output_name"),
    [
        ("calibrate pmsm log.csv --out motor.yml", "motor.yml"),
        ("calibrate pmsm log.csv --out motor.yml", "motor.html"),
        ("identify pmsm log.csv --out .", "estimates.csv"),
    ],
)
def test_edited_output_is_only_replaced_with_overwrite(tmp_path, rng, monkeypatch, arguments, output_name):
    monkeypatch.chdir(tmp_path)
    record_motor_log(rng).to_csv("log.csv", index=False, header=False)
    run_command(*arguments.split())
    edited = Path(output_name).read_bytes() + b"# an edit\n"
    Path(output_name).write_bytes(edited)
    for _ in range(2):  # a refusal must not record the edit as the command's own
        with pytest.raises(ValueError, match=f"{output_name} was edited.*--overwrite"):
            run_command(*arguments.split())
    assert Path(output_name).read_bytes() == edited
    run_command(*arguments.split(), "--overwrite")
    assert Path(output_name).read_bytes() != edited


def write_flight_log(path, rng, steps, rotor_gain=1.0):
    """Log rotorpy's Crazyflie under rotorpy's controller, with a latency of 20 ms, after a second on the ground."""
    vehicle = Multirotor(quad_params)
    controller = SE3Control(quad_params)
    controller.kp_att = 100
    controller.kd_att = 20
    state = dict.fromkeys(("x", "v", "w", "wind"), np.zeros(3))
    state |= {"q": np.eye(4)[3], "rotor_speeds": np.full(4, 1790.0)}
    sensor_std = {"x": 0.002, "v": 0.01, "q": 0.001, "w": 0.02}
    rows = [[10 * k, *np.zeros(6), *state["q"], *np.zeros(7)] for k in range(100)]
    pending_commands = [state["rotor_speeds"]] * 2
    for k in range(100, steps):
        measured = {key: state[key] + rng.normal(0, std, len(state[key])) for key, std in sensor_std.items()}
        if k % 100 == 0:
            goal = {"x": rng.uniform((-0.3, -0.3, 0.7), (0.3, 0.3, 1)), "yaw": rng.uniform(-0.3, 0.3)}
            goal |= {"x_dot": np.zeros(3), "x_ddot": np.zeros(3), "yaw_dot": 0}
        command = controller.update(0, measured, goal)["cmd_motor_speeds"].clip(0, 2500)
        pending_commands.append(command)
        angular_velocity = np.degrees(measured["w"])
        rows.append([10 * k, *measured["x"], *measured["v"], *measured["q"], *angular_velocity, *command[[1, 2, 3, 0]]])
        rotor_speeds = pending_commands.pop(0) * np.sqrt([1, 1, 1, rotor_gain])
        state = vehicle.step(state, {"cmd_motor_speeds": rotor_speeds}, 0.01)
    names = ["stamp", "x", "y", "z", "vx", "vy", "vz", "qx", "qy", "qz", "qw", "gx", "gy", "gz", "m1", "m2", "m3", "m4"]
    pd.DataFrame(rows, columns=names).to_csv(path, index=False)


@pytest.mark.slow
def test_documented_commands_calibrate_a_task_that_fit_accepts(tmp_path, rng, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sheet = re.search(r"```yaml\n(.*?)```", GUIDE, re.DOTALL)[1]
    Path("sheet.yml").write_text(sheet, encoding="utf-8")
    write_flight_log("flight1.csv", rng, 900)
    write_flight_log("flight2.csv", rng, 500, rotor_gain=0.8)
    commands = re.findall(r"(?m)^    sb3-sca (.*)", GUIDE)
    calibrate_arguments, identify_arguments, fit_arguments = map(shlex.split, commands[:3])

    run_command(*calibrate_arguments)
    task = load_task("vehicle.yml")
    initial_parameters = yaml.safe_load(sheet)["parameters"]
    for name, expected, tolerance in (
        ("max_thrust", 0.14375, 0.03),
        ("inertia_x", 1.43e-5, 0.1),
        ("inertia_y", 1.43e-5, 0.1),
    ):
        assert task.parameters[name] == pytest.approx(expected, rel=tolerance)
        assert initial_parameters[name] != pytest.approx(expected, rel=0.2)
    assert task.action_delay == 2
    np.testing.assert_allclose(task.sensor_noise, np.repeat([0.002, 0.01, 0.002, 0.02], 3), rtol=0.3)

    changes = re.findall(r"Changed: (\w+).*\((.*)%\)", run_command(*identify_arguments))
    assert {name: int(percentage) for name, percentage in changes} == {"rotor3_gain": pytest.approx(-20, abs=4)}
    errors = pd.read_csv("runs/flight2/prediction.csv").query("quantity == 'position [m]' and steps == 50").iloc[0]
    assert errors.model < 0.5 * errors.naive
    assert not pd.read_csv("runs/flight2/estimates.csv").used[:100].any()
    assert Path("runs/flight2/report.html").read_text(encoding="utf-8").count("<img") == 3

    assert fit_arguments[:2] == ["fit", "vehicle.yml"]
    model = build_model(fit_arguments[1])
    check_plant(model)  # the checks that `fit` makes before it trains
    assert len(sample_range_ends(model.space, rng)) == 8


@pytest.mark.slow
def test_mass_and_rotor_gains_are_reported_as_confounded_in_hover(tmp_path, rng):
    env = gymnasium.make("sca/QuadrotorAirframe-v0", schedule="constant").unwrapped
    env.reset(seed=0)
    model = env.sca_model
    state = model.equilibrium_state[None].copy()
    theta = model.space.nominal_theta[None]
    rows = []
    for _ in range(100):
        action = model.get_equilibrium_action(state, theta) + rng.normal(0, 0.01, 4)
        rows.append([*state[0, :18], *action[0]])
        state = model.predict(state, action, theta)
    np.savetxt(tmp_path / "hover.csv", rows)
    output = run_command("identify", "quadrotor-airframe", tmp_path / "hover.csv", "--out", tmp_path)
    assert "can't tell mass, rotor1_gain, rotor2_gain, rotor3_gain, rotor4_gain apart" in output
