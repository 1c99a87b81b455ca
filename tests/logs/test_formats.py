"""A damaged log gives a result or an error that names the file."""

import numpy as np
import pandas as pd
import pytest

from sb3_sca.config.log_layout import LogLayout
from sb3_sca.logs import formats
from sb3_sca.logs.reading import read_log

TABLE = pd.DataFrame({"x [mm]": np.linspace(0, 1, 12), "v": 0.5, "u": 0.1})
DATETIMES = pd.date_range("2026-01-01", periods=12, freq="10ms", tz="UTC")
TOKENS = [b"\0", b"\xff" * 8, b'"', b",", b"\n", b"\r", b" ", b"#", b"["]
TOKENS += [b"-1e308", b"1e999", b"nan", b"9" * 30, b"1:2:3"]
MUTATION_COUNT = 100


def mutate_bytes(content, rng):
    index = rng.integers(len(content))
    token = TOKENS[rng.integers(len(TOKENS))]
    mutations = [
        content[:index],
        content[:index] + rng.bytes(1) + content[index + 1 :],
        content[:index] + token + content[index:],
        content[:index] + token + content[index + len(token) :],
        content[:index] + content[index + rng.integers(1, 20) :],
    ]
    return mutations[rng.integers(len(mutations))] or token


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", ["seconds.csv", "iso.csv", "range.parquet", "iso.parquet", "flight.ulg"])
def test_mutated_logs_give_a_result_or_an_error_that_names_the_file(tmp_path, rng, monkeypatch, encode_ulog, name):
    monkeypatch.setattr(formats, "MAX_NUMBERS", 10_000)  # a damaged timestamp may span millions of steps
    rows = [(1_000_000 + 10_000 * step, step, 0.5) for step in range(12)]
    topics = {"pose": ("float x;uint8_t reset_counter", "fB", [(*row[:2], 0) for row in rows])}
    topics["actuator_outputs"] = ("float[2] output", "2f", rows)
    original = {
        "seconds.csv": TABLE.assign(time=TABLE.index / 100).to_csv(index=False).encode(),
        "iso.csv": TABLE.set_index(DATETIMES).to_csv().encode(),
        "range.parquet": TABLE.set_index(pd.RangeIndex(0, 120, 10, name="time_ms")).to_parquet(),
        "iso.parquet": TABLE.set_index(DATETIMES).to_parquet(),
        "flight.ulg": encode_ulog(topics, {"PWM_MAIN_MIN": 1000, "PWM_MAIN_MAX": 2000}),
    }[name]
    layout = {"measurements": ["pose.x", None], "actions": "actuator_motors.control[0]"} if "ulg" in name else {}
    path = tmp_path / name
    path.write_bytes(original)
    assert len(read_log(path, (2, 1), 0.01, layout=LogLayout.parse(layout)).actions) == 12
    for _ in range(MUTATION_COUNT):
        content = original
        for _ in range(rng.integers(1, 4)):
            content = mutate_bytes(content, rng)
        path.write_bytes(content)
        try:
            log = read_log(path, (2, 1), 0.01, layout=LogLayout.parse(layout))
        except (ValueError, OSError) as error:
            assert name in str(error), content
        else:
            assert log.measurements.shape == (len(log.actions), 2), content
            assert np.isfinite(log.actions).all(), content
