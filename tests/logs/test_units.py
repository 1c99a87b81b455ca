import re
from dataclasses import replace

import numpy as np
import pytest

from sb3_sca import Parameter, register_plant
from sb3_sca.config.registry import get_plant, is_built_in, plant_names
from sb3_sca.config.tasks import load_task
from sb3_sca.logs.recordings import DraftModel, load_log

RPM = 2 * np.pi / 60


def load_row(tmp_path, header, row, plant="pmsm", **layout):
    (tmp_path / "log.csv").write_text(f"{header}\n" + f"{row}\n" * 3, encoding="utf-8")
    return load_log(DraftModel(load_task({"plant": plant, "log": layout})), tmp_path / "log.csv")


@pytest.fixture(scope="module")
def user_plant():
    """The PMSM under another name, with a declared unit for its first measurement only."""
    plant = get_plant("pmsm")
    parameters = {**plant.parameters, "ambient": Parameter(20.0, "°C"), "payload": Parameter(1.0, "kg")}
    names = ("angle [deg]", "second", "third")
    register_plant(replace(plant, name="unit-test-motor", parameters=parameters, measurement_names=names))
    return "unit-test-motor"


@pytest.mark.parametrize(
    ("unit", "expected"),
    [
        *((unit, RPM) for unit in ("rpm", "RPM", "rev/min", "r/min", "1/min", "min-1", "min^-1", "min⁻¹")),
        *((unit, 2 * np.pi) for unit in ("Hz", "rev/s", "rps")),
        *((unit, np.pi / 180) for unit in ("deg/s", "°/s", "dps", "DEG/SEC")),
        *((unit, 1) for unit in ("rad/s", "rad/sec", "rad s-1", "-")),
        ("krpm", 1000 * RPM),
    ],
)
def test_angular_speeds_are_converted(tmp_path, unit, expected):
    log = load_row(tmp_path, f"i_d [MA],i_q (amps),omega [{unit}],u_d,u_q", "1,1,1,0,0")
    np.testing.assert_allclose(log.measurements[0], [1e-3, 1, expected])


@pytest.mark.parametrize(
    "header", ["i_d,i_q,omega,u_d,u_q\nkA,µA,rev/min,pu,pu", "i_d [kA],i_q [µA],omega [rpm],u_d,u_q\n-,-,-,-,-"]
)
def test_row_of_units_is_converted(tmp_path, header):
    log = load_row(tmp_path, header, "1,1,1,0,0")
    np.testing.assert_allclose(log.measurements[0], [1e3, 1e-6, RPM])


@pytest.mark.parametrize(
    "column", [*(f"omega [{unit}]" for unit in ("ticks", "m/s", "deg", "1/s", "%", "pu", "9**9**9 s")), "omega_rpm"]
)
def test_unknown_or_incompatible_unit_is_rejected(tmp_path, column):
    with pytest.raises(ValueError, match=f"column '{re.escape(column)}'.*`unit`"):
        load_row(tmp_path, f"i_d,i_q,{column},u_d,u_q", "1,1,1,0,0")


@pytest.mark.parametrize("unit", ["V", "kV", "N·m", "counts"])
def test_actions_in_physical_units_need_a_range(tmp_path, unit):
    header = f"i_d,i_q,omega,u_d [{unit}],u_q [{unit}]"
    with pytest.raises(ValueError, match=r"u_d \["):
        load_row(tmp_path, header, "1,1,1,1,0")
    log = load_row(tmp_path, header, "1,1,1,1,0", actions={"columns": ["u_d", "u_q"], "range": [-4, 4]})
    np.testing.assert_allclose(log.actions[0], [0.25, 0])


def test_scale_and_header_unit_are_never_applied_twice_or_dropped(tmp_path):
    def load_speed(unit, scale):
        channel = {"columns": ["i_d", "i_q", "omega"], "scale": [1, 1, scale]}
        return load_row(tmp_path, f"i_d,i_q,omega [{unit}],u_d,u_q", "1,1,1,0,0", measurements=channel).measurements[0]

    assert load_speed("rpm", -1)[2] == pytest.approx(-RPM)
    assert load_speed("rpm", 0.1047)[2] == 0.1047
    assert load_speed("ticks", 3)[2] == 3
    with pytest.raises(ValueError, match="scale=3"):
        load_speed("rpm", 3)


@pytest.mark.parametrize(
    ("unit", "expected"),
    [("g", 2 * 9.80665), ("mg", 2 * 9.80665e-3), ("m/s2", 2), ("degC", 275.15), ("MM", 2e-3), (1, 2)],
)
def test_unit_in_the_task_file_converts_to_the_declared_unit_or_to_si(tmp_path, user_plant, unit, expected):
    channel = {"columns": ["a", "b", "c"], "unit": ["rad", unit, None]}
    log = load_row(tmp_path, "a,b [ticks],c [°C],u1,u2", "1,2,30,0,0", user_plant, measurements=channel)
    np.testing.assert_allclose(log.measurements[0], [180 / np.pi, expected, 30])


def test_logged_parameter_is_converted_to_its_declared_unit(tmp_path, user_plant):
    parameters = {"Ambient": "air", "payload": {"column": "load", "unit": "g"}}
    log = load_row(tmp_path, "a,b,c,u1,u2,air [degF],load", "0,0,0,0,0,212,500", user_plant, parameters=parameters)
    assert {name: values[0] for name, values in log.parameters.items()} == pytest.approx(
        {"ambient": 100, "payload": 0.5}
    )


def test_non_si_header_is_rejected_if_the_plant_declares_no_unit(tmp_path, user_plant):
    with pytest.raises(ValueError, match=r"column 'c \[rpm\]'.*doesn't declare"):
        load_row(tmp_path, "a,b,c [rpm],u1,u2", "1,1,1,0,0", user_plant)


@pytest.mark.parametrize("plant", list(filter(is_built_in, plant_names())))
def test_every_built_in_plant_checks_the_dimension(tmp_path, plant):
    model = DraftModel(load_task(plant))
    header = [f"x{index} [kg]" for index in range(model.n_observed - model.n_reference)]
    header += [f"u{index}" for index in range(model.n_action)]
    with pytest.raises(ValueError, match="'kg' can't be converted"):
        load_row(tmp_path, ",".join(header), ",".join("0" * len(header)), plant)
