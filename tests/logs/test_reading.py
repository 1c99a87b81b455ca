import io

import numpy as np
import pandas as pd
import pytest

from sb3_sca.config.log_layout import LogLayout
from sb3_sca.logs import formats
from sb3_sca.logs.reading import read_log

SAMPLE = "time,x,v,u\n0,1.5,0.001,0.25\n0.1,,2,-0.5\n0.3,3,4,1\n0.4,5,6,0\n"
EXPECTED_MEASUREMENTS = [[1.5, 0.001], [np.nan, 2], [np.nan, np.nan], [3, 4], [5, 6]]
MOTOR = {"sizes": (3, 2), "dt": 1e-4, "measurement_names": ("i_d", "i_q", "omega")}


def read_text(tmp_path, text, layout=None, name="log.csv", **settings):
    if text is not None:
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_log(
        tmp_path / name, layout=layout and LogLayout.parse(layout), **{"sizes": (2, 1), "dt": 0.1} | settings
    )


def get_first_row(log):
    return [*log.measurements[0], *log.actions[0]]


@pytest.mark.parametrize(
    "text",
    [
        SAMPLE,
        SAMPLE.replace(",", ";").replace(".", ","),
        SAMPLE.replace(",", "\t"),
        SAMPLE.replace(",", ", "),
        SAMPLE.replace(",", "|"),
        "\ufeff" + SAMPLE.replace("\n", "\r\n"),
        "Flight 7,,,\n\n" + SAMPLE + ",,,\n\n",
        "title\n" * 30 + SAMPLE,
        "Pilot,A. N. Other,Site,Hall 2\nRate,10,,\n" + SAMPLE,
        SAMPLE.replace("u\n", "u\ns,m,m/s,-\n"),
        SAMPLE.replace("0.3,", "\n,,,\n0.3,") + "0.5,7",
        SAMPLE.upper().replace("0.001", "1e-3").replace(",,", ",NaN,"),
        SAMPLE.replace("-", "−").replace(",3,", ",+3,"),
        SAMPLE.replace("\n", ",\n"),
        SAMPLE.replace("\n", ',"5"" prop, new"\n').replace('u,"5"" prop, new"', "u,remarks"),
        SAMPLE.replace("\n", ",\n").replace("u,", "u,remarks"),
        "# " + SAMPLE,
        "# " + SAMPLE.replace(",,", ",nan,").replace(",", " "),
        "u,t [ms],x,v\n0.25,0,1.5,0.001\n-0.5,100,,2\n1,300,3,4\n0,400,5,6\n",
        "time,x,v,u\n7000,1.5,0.001,0.25\n7104,,2,-0.5\n7290,3,4,1\n7393,5,6,0\n",
        "time,x [mm],v,u\n0,1500,0.001,0.25\n0.1,,2,-0.5\n0.3,3000,4,1\n0.4,5000,6,0\n",
    ],
)
def test_csv_dialects_give_the_same_log(tmp_path, text):
    log = read_text(tmp_path, text)
    np.testing.assert_array_equal(log.measurements, EXPECTED_MEASUREMENTS)
    np.testing.assert_array_equal(log.actions[:, 0], [0.25, -0.5, -0.5, 1, 0])
    assert log.action_logged.tolist() == [True, True, False, True, True]


def test_columns_by_name_and_without_a_header(tmp_path):
    text = "note,v,x,pwm\na,1,2,3\nb,4,5,6"
    assert get_first_row(read_text(tmp_path, text, LogLayout().with_columns(["X", "v"], ["pwm"]).model_dump())) == [
        2,
        1,
        3,
    ]
    assert get_first_row(read_text(tmp_path, "x2,u,Remarks,x1\n1,2,ok,3\n4,5,,6")) == [3, 1, 2]
    assert get_first_row(read_text(tmp_path, "1,2,3\n4,5,6")) == [1, 2, 3]
    assert get_first_row(read_text(tmp_path, "1,2,3\n4,5,6", {"measurements": [3, 1], "actions": 2})) == [3, 1, 2]


@pytest.mark.parametrize(
    ("header", "row", "expected"),
    [
        ("i_q [A],i_d [A],omega [rad/s],u_d,u_q", "2,1,3,0,1", [1, 2, 3, 0, 1]),
        ("Iq (mA),Id (mA),omega (rpm),u_d,u_q", "2000,1000,60,0,1", [1, 2, 2 * np.pi, 0, 1]),
        ("i_d,i_q,omega,u_q [pu],u_d [pu]", "1,2,3,1,0", [1, 2, 3, 0, 1]),
        ("i_d,i_q,omega,u_d,u_q,temp", "1,2,,0,1,40", [1, 2, np.nan, 0, 1]),
        ("i_d,i_q,speed,u_d,u_q", "1,2,3,0,1", [1, 2, 3, 0, 1]),
        ("i_d,i_q,omega,u_d,u_q", "−1,2,3,0,1", [-1, 2, 3, 0, 1]),
        ("# i_q,i_d,omega,u_d,u_q", "2,1,3,0,1", [1, 2, 3, 0, 1]),
    ],
)
def test_columns_are_matched_to_the_plants_measurement_names(tmp_path, header, row, expected):
    np.testing.assert_allclose(get_first_row(read_text(tmp_path, f"{header}\n" + f"{row}\n" * 3, **MOTOR)), expected)


@pytest.mark.parametrize(
    "header", ["i_q,i_d,speed,u_d,u_q", "i_d,i_q,u_d,u_q,temp", "i_d,i_q,omega,v_q,v_d", "i_d,i_d,omega,u_d,u_q"]
)
def test_column_order_that_contradicts_the_names_is_rejected(tmp_path, header):
    with pytest.raises(ValueError, match="--measurements"):
        read_text(tmp_path, f"{header}\n" + "1,2,3,0,1\n" * 3, **MOTOR)


def test_ambiguous_comma_requires_the_decimal_option(tmp_path):
    text = "x,v,u\n" + '1,"1,200",0\n' * 3
    with pytest.raises(ValueError, match=r"line 2, column 'v': '1,200' could .* `log: \{decimal: point\}`"):
        read_text(tmp_path, text)
    assert get_first_row(read_text(tmp_path, text, {"decimal": "point"})) == [1, 1200, 0]
    assert get_first_row(read_text(tmp_path, text, {"decimal": "comma"})) == [1, 1.2, 0]
    assert get_first_row(read_text(tmp_path, "x;v;u\n" + "1.200;1.000,5;0\n" * 3, {"decimal": "comma"})) == [
        1200,
        1000.5,
        0,
    ]


def test_savetxt_keeps_its_time_column(tmp_path):
    stream = io.StringIO()
    np.savetxt(stream, [[0, 1, 2, 0], [0.1, 1, 2, 0], [0.2, 1, 2, 0], [0.4, 3, 4, 1]], header="time x v u")
    np.testing.assert_array_equal(read_text(tmp_path, stream.getvalue()).measurements[:, 0], [1, 1, 1, np.nan, 3])


def test_time_step_defaults_to_the_typical_interval(tmp_path):
    np.testing.assert_array_equal(read_text(tmp_path, SAMPLE, dt=None).measurements, EXPECTED_MEASUREMENTS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no line of numbers with at least 3 columns"),
        ("time,x,v,u\n0,1,2,3\n", "at least two rows"),
        (SAMPLE.encode("utf-16"), "UTF-8"),
        (SAMPLE.replace("1.5", "high"), "line 2, column 'x': 'high' isn't a number"),
        (SAMPLE.replace("0.3,3", "\n# note\n0.3,3 m"), "line 6, column 'x': '3 m' isn't a number"),
        (SAMPLE.replace("1.5", '"1,500"'), "thousands"),
        (SAMPLE.replace(".", ","), "more cells than its header"),
        (SAMPLE.replace(",,2", ",2"), "line 3 has 3 cells, not 4"),
        (SAMPLE.replace(",,2", ',,"2'), "line 3: a quote is opened"),
        (SAMPLE.replace("0.3,", "0.05,"), "line 4: time must advance"),
        (SAMPLE + "0.5,1,1,1\n1e8,1,1,1\n", "spans 1,000,000,001 steps"),
        ("t,x,v,u\n0,1,1,1\n0.5,1,1,1\n", "every 0.5.*step is 0.1"),
        ("x,v,w,u\n1,1,1,1\n1,1,1,1\n", "--measurements"),
        ("x,v,w,u\n1,,1,1\n1,,1,1\n", "--measurements"),
        ("x,v,w,u\n1,2 V,1,1\n1,2 V,1,1\n", "--measurements"),
        ("x,v,u\n1,2 V,1\n1,2 V,1\n", "line 2, column 'v': '2 V' isn't a number"),
        ("x,v,u\n1,1,\n1,1,\n", "'u'.* holds no number"),
    ],
)
def test_invalid_file_is_rejected_with_its_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read_text(tmp_path, text)


def test_size_limit_is_enforced(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MAX_NUMBERS", 100)
    with pytest.raises(ValueError, match="limit of 100 numbers"):
        read_text(tmp_path, "1,2,3\n" * 34)


def test_log_of_several_blocks_is_read_like_a_short_one(tmp_path):
    """It spans several of pyarrow's 1 MiB blocks, and two of the resampler's chunks."""
    steps = np.arange(70_000)
    table = pd.DataFrame({"time": steps / 10, "x": steps + 0.5, "v": -steps, "u": steps % 7 / 8})
    text = table.drop(index=2**16).to_csv(index=False, sep=";", decimal=",")
    log = read_text(tmp_path, text)
    assert np.flatnonzero(~log.action_logged).tolist() == [2**16]
    np.testing.assert_array_equal(log.measurements[log.action_logged], table[["x", "v"]].drop(index=2**16))
    np.testing.assert_array_equal(log.actions[log.action_logged, 0], table.u.drop(index=2**16))
    with pytest.raises(ValueError, match="line 70001, column 'v': 'high' isn't a number"):
        read_text(tmp_path, text + "7000;1;high;0")


LAYOUT = {
    "time": {"column": "clock", "unit": "us"},
    "measurements": {"columns": ["angle", None], "unit": "deg"},
    "actions": {"columns": "pwm", "range": [1000, 2000]},
    "parameters": {"voltage": {"column": "battery", "unit": "mV"}},
    "only": {"column": "armed", "above": 0.5},
}


@pytest.mark.parametrize("name", ["log.csv", "log.parquet"])
def test_layout_resamples_irregular_rows(tmp_path, rng, name):
    seconds = np.append(0, np.cumsum(rng.uniform(0.02, 0.04, 300)))
    table = pd.DataFrame({"clock": 1.7e15 + 1e6 * seconds, "angle": 90 * seconds, "battery": 3700, "note": "fine"})
    table = table.assign(pwm=np.where(seconds < seconds[100], 1250, 2000), armed=(seconds > 0.95).astype(int))
    if name.endswith("csv"):
        table.to_csv(tmp_path / name)
    else:
        table.to_parquet(tmp_path / name)
    log = read_text(tmp_path, None, LAYOUT, name)
    np.testing.assert_allclose(log.measurements[:, 0], np.pi / 2 * log.time, atol=1e-5)
    assert np.isnan(log.measurements[:, 1]).all()
    fraction_after = np.clip((log.time + 0.1 - seconds[100]) / 0.1, 0, 1)
    np.testing.assert_allclose(log.actions[:, 0], -0.5 + 1.5 * fraction_after, atol=1e-4)
    np.testing.assert_allclose(log.parameters["voltage"], 3.7)
    assert not log.usable[:9].any()
    assert log.usable[10:].all()


def test_slow_log_has_missing_steps_and_interruptions_are_excluded(tmp_path):
    times = [*range(0, 1000, 200), *range(60_000, 61_000, 200)]
    log = read_text(tmp_path, "t [ms],x,v,u\n" + "".join(f"{time},1,2,0\n" for time in times))
    np.testing.assert_array_equal(log.measurements[:4, 0], [1, np.nan, 1, np.nan])
    assert np.flatnonzero(~log.usable).tolist() == list(range(11, 600))


def test_parquet_timestamps(tmp_path):
    table = pd.read_csv(io.StringIO(SAMPLE))
    table.assign(time=pd.Timestamp("2026-03-01") + pd.to_timedelta(table.time, "s")).to_parquet(tmp_path / "a.parquet")
    np.testing.assert_array_equal(read_text(tmp_path, None, name="a.parquet").measurements, EXPECTED_MEASUREMENTS)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"measurements": ["x"]}, "needs 2 column"),
        ({"measurements": ["x", "w"]}, "no column 'w'"),
        ({"measurements": {"columns": ["x", "v"], "unit": "ticks"}}, "column 'x': the unit 'ticks' is unknown"),
        ({"time": {"column": "time", "unit": "mm"}}, "column 'time': the unit 'mm' can't be converted to s"),
        ({"actions": {"columns": "u", "range": [1, 0]}}, "reversed"),
        ({"position": ["x", "x", "x"], "actions": "u"}, "for quadrotors"),
        ({"attitude": ["a", "b", "c", "d"], "actions": "u"}, "attitude.format"),
    ],
)
def test_invalid_layout_is_rejected_with_its_cause(tmp_path, layout, message):
    with pytest.raises(ValueError, match=message):
        read_text(tmp_path, SAMPLE, layout)
