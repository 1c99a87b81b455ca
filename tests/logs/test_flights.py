import numpy as np
import pandas as pd
import pytest

from sb3_sca.config.log_layout import LogLayout
from sb3_sca.logs.flights import detect_ground_contact
from sb3_sca.logs.reading import read_log

SQRT_HALF = np.sqrt(0.5)
# With z up and y left: the nose points along y, at a height of 2 m, flying forward and pitching up.
ROW = {"x": 1, "y": 3, "z": 2, "vx": 0, "vy": 1, "vz": 0}
ROW |= {"forward": 1, "zero": 0, "q": SQRT_HALF, "yaw": 90, "rate": -0.5}
EXPECTED = [1, -3, -2, 0, -1, 0, 0, 1, 0, -1, 0, 0, 0, 0, 1, 0, 0.5, 0]
LAYOUT = {
    "z_up": True,
    "position": ["x", "y", "z"],
    "velocity": ["vx", "vy", "vz"],
    "attitude": {"columns": ["zero", "zero", "q", "q"], "format": "xyzw"},
    "angular_velocity": ["zero", "rate", "zero"],
    "actions": ["zero"] * 4,
}


def read_flight(tmp_path, table, **changes):
    table.to_csv(tmp_path / "log.csv")
    return read_log(tmp_path / "log.csv", (18, 4), 0.01, layout=LogLayout.parse(LAYOUT | changes))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"attitude": {"columns": ["q", "zero", "zero", "q"], "format": "wxyz"}},
        {"attitude": {"columns": ["zero", "zero", "yaw"], "format": "euler", "unit": "deg"}},
        {"velocity": {"columns": ["forward", "zero", "zero"], "frame": "body"}},
        {"angular_velocity": {"columns": ["rate", "zero", "zero"], "frame": "world", "scale": [-1, 1, 1]}},
    ],
)
def test_equivalent_pose_formats_give_the_same_measurement(tmp_path, changes):
    table = pd.DataFrame([ROW | {f"unused{i}": 0 for i in range(9)}] * 2)
    np.testing.assert_allclose(read_flight(tmp_path, table, **changes).measurements[0], EXPECTED, atol=1e-12)


def test_unlogged_quantities_are_missing(tmp_path):
    attitude = {"columns": ["zero", None, "yaw"], "format": "euler", "unit": "deg"}
    log = read_flight(tmp_path, pd.DataFrame([ROW] * 2), attitude=attitude, angular_velocity=None)
    np.testing.assert_allclose(log.measurements[0], EXPECTED[:15] + [np.nan] * 3, atol=1e-12)
    assert log.unlogged_angles == [7]


def test_quaternion_sign_flips_do_not_affect_interpolation(tmp_path):
    table = pd.DataFrame([ROW] * 9).assign(t=0.007 * np.arange(9), q=SQRT_HALF * (-1) ** np.arange(9))
    log = read_flight(tmp_path, table, time={"column": "t", "unit": "s"})
    np.testing.assert_allclose(log.measurements, [EXPECTED] * 6, atol=1e-12)


def test_ground_contact_is_detected_at_any_height():
    time = np.arange(1000) / 100
    height = np.interp(time, [2, 3, 6, 7], [0, 1, 1, 0.5])  # it lands on a table
    actions = np.where((time > 1) & (time < 7.5), 0.2, -1.0)[:, None].repeat(4, axis=1)
    airborne_times = time[~detect_ground_contact(np.outer(-height, np.ones(18)), actions, 0.01, clearance=0.15)]
    np.testing.assert_allclose(
        [airborne_times[0], airborne_times[-1], len(airborne_times) / 100], [2.15, 6.7, 4.55], atol=0.021
    )
