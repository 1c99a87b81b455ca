from pathlib import Path

import numpy as np
import pytest

from sb3_sca.config.log_layout import LogLayout
from sb3_sca.config.tasks import load_task
from sb3_sca.logs.calibration import calibrate
from sb3_sca.logs.reading import read_log
from sb3_sca.logs.recordings import DraftModel, load_log
from sb3_sca.logs.summary_text import describe_log

EXAMPLE = Path(__file__).parents[2] / "examples/px4.yml"
LAYOUT = {"measurements": ["pose.z", None], "actions": {"columns": "actuator_motors.control[0]", "range": [0, 1]}}


def read_ulog(tmp_path, content, layout=LAYOUT, sizes=(2, 1), dt=0.01):
    (tmp_path / "flight.ulg").write_bytes(content)
    return read_log(tmp_path / "flight.ulg", sizes, dt, layout=LogLayout.parse(layout))


def sample_topic(interval_ms, get_values, offset_ms=0):
    """Return 3 s of rows. ``get_values`` takes the seconds since the start."""
    return [(1_000_000 + 1000 * ms, *get_values(ms / 1000)) for ms in range(offset_ms, 3000, interval_ms)]


POSE = {"pose": ("float z", "f", sample_topic(10, lambda t: [0.0]))}


def test_topics_are_aligned_by_their_timestamps(tmp_path, encode_ulog):
    content = encode_ulog(
        {
            "pose": ("float[2] q", "2f", [(t, t / 1e6, -t / 1e6) for t in range(1_000_000, 3_000_000, 30_000)]),
            "actuator_motors": ("float control", "f", [(t, t >= 2_050_000) for t in range(0, 3_000_000, 50_000)]),
        }
    )
    layout = {
        "measurements": ["pose.q[1]", "pose.q[0]"],
        "actions": {"columns": "actuator_motors.control", "range": [0, 1]},
    }
    log = read_ulog(tmp_path, content, layout, dt=0.1)
    np.testing.assert_allclose(log.measurements, np.outer(1 + log.time, [-1, 1]), atol=1e-6)
    np.testing.assert_allclose(log.actions[8:13, 0], [-1, -1, 0, 1, 1], atol=1e-6)
    for invalid_column, message in (("pose.p", "Did you mean 'pose.q"), ("gps.x", "no data in the topic 'gps'")):
        with pytest.raises(ValueError, match=message):
            read_ulog(tmp_path, content, layout | {"measurements": [invalid_column, None]})
    with pytest.raises(ValueError, match="isn't a readable ULog"):
        read_ulog(tmp_path, b"time,x,v,u\n" * 9, layout)


def test_example_layout_reads_px4_topics_and_rotor_order(tmp_path, encode_ulog):
    def sample_constant(interval_us, *values):
        return [(t, *values) for t in range(1_000_000, 3_000_000, interval_us)]

    content = encode_ulog(
        {
            "vehicle_local_position": (
                "float x;float y;float z;float vx;float vy;float vz",
                "6f",
                sample_constant(100_000, 1, 2, -3, 0, 0, 0),
            ),
            "vehicle_attitude": ("float[4] q", "4f", sample_constant(50_000, 0, 0, 0, 1)),  # facing south
            "vehicle_angular_velocity": ("float[3] xyz", "3f", sample_constant(20_000, 0, 0, 0.5)),
            "actuator_motors": ("float[4] control", "4f", sample_constant(10_000, 0.125, 0.25, 0.5, 0.75)),
            "vehicle_land_detected": ("bool landed", "?", [(500_000, True), (1_500_000, False)]),
        }
    )
    layout = load_task(EXAMPLE).log.model_dump()
    log = read_ulog(tmp_path, content, layout, sizes=(18, 4))
    position, velocity, rotation, angular_velocity = np.split(log.measurements[0], [3, 6, 15])
    assert position.tolist() == [1, 2, -3]
    assert velocity.tolist() == [0, 0, 0]
    assert rotation.reshape(3, 3).tolist() == np.diag([-1, -1, 1]).tolist()
    assert angular_velocity.tolist() == [0, 0, 0.5]
    assert log.actions[0].tolist() == [-0.75, 0.5, -0.5, 0]
    assert np.isfinite(log.measurements[:20, [0, 6, 17]]).sum(axis=0).tolist() == [2, 4, 10]
    assert log.usable.argmax() == 50
    assert len(log.usable) > 190


def test_nan_command_is_a_stopped_motor(tmp_path, encode_ulog):
    rows = sample_topic(100, lambda t: [0.5 if t < 1.5 else np.nan, np.nan])
    content = encode_ulog(POSE | {"actuator_motors": ("float[2] control", "2f", rows)})
    log = read_ulog(tmp_path, content)
    assert set(log.actions[:141, 0]) == {0}
    assert set(log.actions[150:, 0]) == {-1}
    with pytest.raises(ValueError, match=r"control\[1\].* holds no number"):
        read_ulog(tmp_path, content, LAYOUT | {"actions": "actuator_motors.control[1]"})


@pytest.mark.parametrize(("interval_ms", "offset_ms"), [(100, 0), (100, -3), (20, 0), (10, 0), (10, -7), (4, 0)])
def test_interpolated_commands_are_not_marked_as_logged(tmp_path, encode_ulog, interval_ms, offset_ms):
    rows = sample_topic(interval_ms, lambda t: [t / 3], offset_ms)
    log = read_ulog(tmp_path, encode_ulog(POSE | {"actuator_motors": ("float[1] control", "f", rows)}))
    assert log.action_logged[log.usable].mean() == pytest.approx(min(10 / interval_ms, 1), abs=0.01)
    assert log.is_undersampled == (interval_ms > 10)
    np.testing.assert_allclose(log.actions[:280, 0], 2 * log.time[:280] / 3 - 1, atol=0.004)


@pytest.mark.slow
def test_undersampled_hover_identifies_thrust_and_keeps_the_delay(tmp_path, encode_ulog, rng):
    def sample_noisy(interval_ms, mean, std):
        return sample_topic(interval_ms, lambda t: rng.normal(mean, std))

    position_fields = "float x;float y;float z;float vx;float vy;float vz"
    topics = {
        "vehicle_local_position": (position_fields, "6f", sample_noisy(100, [0, 0, -2, 0, 0, 0], 0.002)),
        "vehicle_attitude": ("float[4] q", "4f", sample_noisy(50, [1, 0, 0, 0], 0.001)),
        "vehicle_angular_velocity": ("float[3] xyz", "3f", sample_noisy(20, [0, 0, 0], 0.01)),
        "actuator_motors": ("float[4] control", "4f", sample_noisy(100, [0.5] * 4, 0.001)),
        "vehicle_land_detected": ("bool landed", "?", sample_topic(500, lambda t: [False])),
    }
    (tmp_path / "flight.ulg").write_bytes(encode_ulog(topics))
    task = load_task(EXAMPLE)
    model = DraftModel(task.replace(action_delay=3, parameters=task.parameters | {"thrust_curve": 0}))
    log = load_log(model, tmp_path / "flight.ulg")
    result = calibrate(model, [log], ["max_thrust"])
    assert result.parameters["max_thrust"].value == pytest.approx(1.5 * 9.81 / 4 / 0.5, rel=0.03)
    assert result.delay.value == 3
    assert "only 10% of these steps" in describe_log(log)


@pytest.mark.parametrize(
    ("parameters", "hardware", "expected_command"),
    [
        ({}, "PX4_FMU_V5", 0.25),
        ({"PWM_MAIN_MIN1": 1200, "PWM_MAIN_MAX1": -1}, "PX4_FMU_V5", 1 / 7),
        ({"THR_MDL_FAC": 0.5}, "PX4_FMU_V5", 0.5 * 0.25**2 + 0.5 * 0.25),
        ({}, "PX4_SITL", 0.3),
    ],
)
def test_version_1_13_is_read_from_its_pwm_outputs(tmp_path, encode_ulog, parameters, hardware, expected_command):
    topics = POSE | {"actuator_outputs": ("float[1] output", "f", sample_topic(10, lambda t: [1300 if t < 2 else 900]))}
    parameters = {"PWM_MAIN_MIN": 1100, "PWM_MAIN_MAX": 1900} | parameters
    log = read_ulog(tmp_path, encode_ulog(topics, parameters, hardware))
    np.testing.assert_allclose(log.actions[[100, 250], 0], [2 * expected_command - 1, -1])
    with pytest.raises(ValueError, match="actuator_outputs"):
        read_ulog(tmp_path, encode_ulog(topics, parameters | {"DSHOT_CONFIG": 600}, hardware))


def test_reset_counter_marks_the_steps_between_its_samples(tmp_path, encode_ulog):
    topics = {
        "pose": ("float z;uint8_t z_reset_counter", "fB", sample_topic(100, lambda t: [0, 255 if t < 1.45 else 0])),
        "actuator_motors": ("float[1] control", "f", sample_topic(10, lambda t: [0.5])),
    }
    assert np.flatnonzero(read_ulog(tmp_path, encode_ulog(topics)).resets).tolist() == list(range(140, 151))
