import numpy as np
import pandas as pd
import pytest

from sb3_sca.logs.reading import read_log

MILLISECONDS = 20 * np.arange(6)
DURATIONS = pd.to_timedelta(MILLISECONDS, "ms")
DATETIMES = pd.Timestamp("2026-03-29 00:59:59.960") + DURATIONS  # in UTC, across the start of summer time in Berlin
BERLIN = DATETIMES.tz_localize("UTC").tz_convert("Europe/Berlin")
TABLE = pd.DataFrame({"x": np.arange(6.0), "v": 0.5, "u": 0.1})
TABLES = {
    "named range index": TABLE.set_index(pd.RangeIndex(0, 120, 20, name="time_ms")),
    "index in seconds with another name": TABLE.set_index(pd.Index(MILLISECONDS / 1e3, name="elapsed [s]")),
    "unnamed datetime index": TABLE.set_index(DATETIMES),
    "unnamed index with a time zone": TABLE.set_index(BERLIN),
    "unnamed timedelta index": TABLE.set_index(DURATIONS),
    "multi-index": TABLE.set_index([pd.Index(["run"] * 6), DATETIMES]),
    "reset index": TABLE.set_index(DATETIMES).reset_index(),
    "datetime column": TABLE.assign(timestamp=DATETIMES),
    "mixed offsets": TABLE.assign(timestamp=[time.isoformat() for time in BERLIN]),
    "Z": TABLE.assign(**{"Time (UTC)": DATETIMES.strftime("%Y-%m-%dT%H:%M:%S.%fZ")}),
    "basic format": TABLE.assign(time=DATETIMES.strftime("%Y%m%dT%H%M%S.%f")),
    "decimal comma": TABLE.assign(time=DATETIMES.strftime("%Y-%m-%d %H:%M:%S,%f")),
    "time of day": TABLE.assign(time=DATETIMES.time),
    "minutes": TABLE.assign(**{"time [min]": MILLISECONDS / 6e4}),
}


@pytest.fixture(params=["csv", "parquet"])
def read_table(request, tmp_path):
    def write_and_read(table):
        path = tmp_path / f"log.{request.param}"
        getattr(table, f"to_{request.param}")(path)
        return read_log(path, (2, 1), 0.01)

    return write_and_read


@pytest.mark.parametrize("form", TABLES)
def test_time_column_formats(read_table, form):
    log = read_table(TABLES[form])
    np.testing.assert_array_equal(log.measurements[::2, 0], TABLE.x)
    assert np.isnan(log.measurements[1::2]).all()


@pytest.mark.parametrize(
    "table",
    [TABLE, TABLE.set_axis([0, 1, 2, 0, 1, 2]), TABLE.assign(recorded=DATETIMES[0]), TABLE.set_axis(range(7, 13))],
)
def test_row_labels_that_are_not_times_give_one_step_per_row(read_table, table):
    np.testing.assert_array_equal(read_table(table).measurements[:, 0], TABLE.x)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.set_index(MILLISECONDS / 1e3), r"every 0\.02.*'Unnamed: 0'"),
        (TABLE.set_index(DATETIMES[::-1]), "time must advance"),
        (TABLE.assign(time=[*DATETIMES[:5].astype(str), "2026-13-01 00:00:00"]), "'time' it is missing, invalid"),
        (TABLE.assign(time=DATETIMES.strftime("%d/%m/%Y %H:%M:%S.%f")), "time"),
        (TABLE.assign(**{"time [ticks]": MILLISECONDS / 2}), "'ticks' is unknown"),
        (TABLE.assign(time=[-1e308, 0.01, 0.02, 0.03, 0.04, 0.05]), r"column 'time': the times span -1e\+308"),
    ],
)
def test_invalid_time_column_is_rejected(read_table, table, message):
    with pytest.raises(ValueError, match=message):
        read_table(table)
