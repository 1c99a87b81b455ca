import numpy as np
import pandas as pd
import pytest
from scipy.spatial.transform import Rotation

from sb3_sca.config.tasks import load_task
from sb3_sca.logs.recordings import DraftModel, load_log
from sb3_sca.logs.summary_text import describe_log

TIME = np.arange(600) / 100
LAYOUT = {
    "position": ["x", "y", "z"],
    "velocity": ["vx", "vy", "vz"],
    "attitude": {"columns": ["qx", "qy", "qz", "qw"], "format": "xyzw"},
    "actions": ["u"] * 4,
}


@pytest.fixture
def circle(rng):
    """A noisy flight on a circle at 8 m/s."""
    position = 4 * np.column_stack([np.cos(2 * TIME), np.sin(2 * TIME), np.full_like(TIME, -1)])
    velocity = np.gradient(position, TIME, axis=0)
    values = rng.normal(np.column_stack([position, velocity, 2 * TIME]), 0.003)
    return pd.DataFrame(values, columns=["x", "y", "z", "vx", "vy", "vz", "yaw"]).assign(u=0.0)


def load_flight(tmp_path, table):
    table[["qx", "qy", "qz", "qw"]] = Rotation.from_euler("z", table[["yaw"]].to_numpy(copy=True)).as_quat()
    table.to_csv(tmp_path / "flight.csv", index=False)
    return load_log(DraftModel(load_task({"plant": "quadrotor", "log": LAYOUT})), tmp_path / "flight.csv")


@pytest.mark.parametrize(("column", "jump"), [("x", 1.8), ("z", -0.15), ("vy", 0.5), ("yaw", 0.3)])
def test_reset_is_excluded_and_reported(tmp_path, circle, column, jump):
    circle.loc[300:, column] += jump
    log = load_flight(tmp_path, circle)
    assert np.flatnonzero(~log.usable).tolist() == [299, 300]
    assert "estimator resets, at 2.99 s" in describe_log(log)


def test_reset_between_slow_samples_is_excluded(tmp_path, circle):
    circle.loc[295:, "z"] += 0.5
    circle.loc[circle.index % 10 > 0, ["x", "y", "z"]] = np.nan
    assert np.flatnonzero(~load_flight(tmp_path, circle).usable).tolist() == list(range(290, 301))


def test_outliers_lost_samples_and_repeated_samples_are_not_resets(tmp_path, circle):
    circle.loc[[100, 200, 201], "z"] += 2
    circle.loc[400:440, "x"] = np.nan
    circle["y"] = circle.y.to_numpy()[::10].repeat(10)
    assert load_flight(tmp_path, circle).usable.all()
