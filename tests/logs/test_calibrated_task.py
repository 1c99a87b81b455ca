from sb3_sca.config.tasks import load_task
from sb3_sca.logs.calibrated_task import to_yaml


def test_column_names_survive_a_yaml_round_trip(tmp_path):
    names = ["08", "1e3", "1E-3", "−5", "1,5", "1:30", "0x1F", "1_000", ".5", "inf", "NaN"]  # like numbers
    names += ["yes", "null", "~", "<<", "="]  # YAML keywords
    names += ["2026-01-01", "q[0]", "a: b", " x ", "#", "é\x85\n", "inf\n", "x"]
    layout = {"measurements": names, "parameters": {name: name for name in names}, "only": {"column": "1,5"}}
    task = load_task({"plant": "pmsm", "log": layout, "parameters": {"flux": 1e-5, "l_d": 1e22}})
    (tmp_path / "task.yml").write_bytes(to_yaml(task, []))
    assert load_task(tmp_path / "task.yml") == task
