import json
import math
from dataclasses import replace

import numpy as np
import pytest
import yaml

from sb3_sca import Parameter, register_plant
from sb3_sca.config.schedules import Constant
from sb3_sca.config.tasks import load_task
from sb3_sca.offline.cache import build_model

VALID_TASK = "plant: pmsm\nconditions:\n  l_d: {range: [0.0003, 0.001], scale: log}\ndiscount: 0.98\n"


def load_resolved_task(tmp_path, text):
    (tmp_path / "task.yml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return build_model(load_task(tmp_path / "task.yml")).get_resolved_task()


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + VALID_TASK.replace("\n", "\r\n"),
        VALID_TASK.replace("0.001", "1e-3"),
        VALID_TASK.upper(),
        f"# My motor\n---\n{VALID_TASK}\n\n",
        VALID_TASK.encode("utf-16"),
    ],
)
def test_encoding_case_and_comments_do_not_change_the_task(tmp_path, text):
    assert load_resolved_task(tmp_path, text) == load_resolved_task(tmp_path, VALID_TASK)


def test_a_count_may_have_an_exponent(tmp_path):
    assert (
        load_resolved_task(tmp_path, VALID_TASK + "fit: {updates: 3e3, width: 1.6E1}").fit
        == load_resolved_task(tmp_path, VALID_TASK + "fit: {updates: 3000, width: 16}").fit
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("024", 24),
        ("08", 8),
        ("1e-3", 1e-3),
        ("-2E5", -2e5),
        ("−.5", -0.5),
        ("1_000", 1000),
        ("1:30", "1:30"),
        (".inf", math.inf),
        ("-inf", -math.inf),
        ("Infinity", math.inf),
        ("yes", True),
        ("'1e-3'", "1e-3"),
    ],
)
def test_numbers_are_parsed_as_decimals(tmp_path, text, expected):
    (tmp_path / "task.yml").write_text(
        f"env: Hopper-v5\nenv_kwargs: {{a: [{text}]}}\nconditions: {{}}", encoding="utf-8"
    )
    assert load_task(tmp_path / "task.yml").env_kwargs == {"a": [expected]}


ALIAS_EXPANSION = "a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no settings"),
        ("My motor\n" + VALID_TASK, "line 2"),
        (VALID_TASK.replace("discount", "discont"), "Did you mean 'discount'"),
        (VALID_TASK.replace("l_d", "ld"), "Did you mean 'l_d'"),
        (VALID_TASK + "discount: 0.9\n", "line 5: 'discount' is given twice"),
        (VALID_TASK.replace("0.98", "0,98"), "line 4.*decimal point"),
        (VALID_TASK.replace("0.98", "1,200.5"), "line 4.*thousands"),
        (VALID_TASK.replace("0.0003, 0.001", "0,3, 1"), "line 3.*decimal points"),
        (VALID_TASK.replace("0.0003, 0.001", "2, 1"), "l_d.*reversed"),
        (VALID_TASK.replace("0.0003, 0.001", "1, 1"), "empty"),
        (VALID_TASK.replace("0.0003", ".nan"), "finite"),
        (VALID_TASK.replace("0.98", "1"), "discount.*less than 1"),
        ("plant: quadrotor\nconditions: {mass: [5, 9]}", "infeasible"),
        ("env: os:Env\nconditions: {}", "names a module"),
        ("env: Pendulum-v1", "Say what changes"),
        ("plant: " + "[" * 5000, "16 levels"),
        (ALIAS_EXPANSION, "20,000 values"),
        ("a: &a [*a]", "contains itself"),
        ("#" * 300_000, "256 KiB"),
        (VALID_TASK.replace("0.98", "!!float x"), "line 4: 'x' isn't a valid float"),
        (VALID_TASK.replace("0.98", "2027-13-01"), "line 4: '2027-13-01' isn't a valid timestamp"),
        (VALID_TASK + "parameters: {l_q: yes}", "parameters: Expected a number, not a boolean"),
        (VALID_TASK.replace("0.001", "on"), "l_d.range: Expected a number, not a boolean"),
        (VALID_TASK.replace("scale: log}", "scale: log}\n  L_D: [0.0003, 0.002]"), "a condition twice"),
        (VALID_TASK + "schedule: {kind: abrupt, at: 5, At: 6}", "given twice"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_task_files_are_rejected(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        load_resolved_task(tmp_path, text)


def test_quoted_text_stays_text(tmp_path):
    (tmp_path / "task.yml").write_text("plant: pmsm\nlog: {time: '1e3', measurements: ['08', '1e3', 'yes']}")
    layout = load_task(tmp_path / "task.yml").log
    assert layout.time.columns == ["1e3"]
    assert layout.measurements.columns == ["08", "1e3", "yes"]


def make_nested_task(level_count):
    list_count = level_count - 2
    return "env: X\nconditions: {}\nenv_kwargs: {a: " + "[" * list_count + "1" + "]" * list_count + "}"


def make_aliased_task(value_count):
    """The root, its three keys and their values, the keys a, b and c, and the lists b and c are 12 values."""
    alias_count, scalar_count = divmod(value_count - 12, 100)
    aliases = f"a: &a {[0] * 99}, b: [{'*a, ' * (alias_count - 1)}]"
    return f"env: X\nconditions: {{}}\nenv_kwargs: {{{aliases}, c: {[0] * scalar_count}}}"


@pytest.mark.parametrize(
    ("make_text", "limit", "message"),
    [
        (make_nested_task, 16, "16 levels"),
        (make_aliased_task, 20_000, "20,000 values"),
        (lambda size: "plant: pmsm\n".ljust(size, "#"), 256 * 1024, "256 KiB"),
        (lambda count: f"env: X\nconditions: { {f'p{i}': [1, 2] for i in range(count)} }", 16, "at most 16"),
        (lambda count: f"plant: pmsm\naction_delay: {count}", 32, "equal to 32"),
    ],
)
def test_limits_hold_at_their_boundaries(tmp_path, make_text, limit, message):
    path = tmp_path / "task.yml"
    path.write_text(make_text(limit))
    load_task(path)
    path.write_text(make_text(limit + 1))
    with pytest.raises(ValueError, match=message):
        load_task(path)


FULL_TASKS = [
    """plant: pmsm
conditions: {l_d: {range: [0.0003, 0.001], scale: log, source: cost, unit: H}}
parameters: {l_q: 0.001}
sensor_noise: [0.1, 0.2]
process_noise: 0.1
dt: 0.001
action_delay: 2
schedule: {kind: recurring, dwell: 5, values: [{l_d: 0.001}]}
limits: {current: 3}
tracking: {horizon: 5, stiffness: 2}
log: {time: {column: t, unit: ms}, actions: {columns: [u, v], range: [0, 5], scale: 2}, only: {column: a, above: 3}}
""",
    """env: Pendulum-v1
env_kwargs: {xml_file: ./robot.xml}
conditions: {m: [0.5, 2]}
discount: 0.9
fit: {updates: 5, width: 8, family: bank, teachers: [{model: td3, eta: {m: 2}}]}
""",
]
SAMPLE_COUNT = 8
TAGS = ["int", "float", "bool", "null", "seq", "map", "set", "omap", "pairs", "binary", "timestamp", "python/name:a"]
INVALID_VALUES = [
    *(f"!!{tag} {value}" for tag in TAGS for value in ("", "x", "[1]", "{a: 1}")),
    *("[]", "{}", "[[1]]", "[~]", "{1: 2}", "{[1]: 2}", "{<<: 1}", "~", "''", "x", "=", "*a", "-1", ".nan", "1e999"),
    *("9" * 400, "0x_", "2027-01-01", "~missing_user/a", '"\\0"', '"./\\0.x"', '"\\UFFFFFFFF"', "./" + "x" * 300),
]


def iter_value_spans(node):
    """Yield the start and end index of every value under a YAML node."""
    if isinstance(node, yaml.CollectionNode):
        for child in node.value if isinstance(node, yaml.SequenceNode) else (value for _, value in node.value):
            yield child.start_mark.index, child.end_mark.index
            yield from iter_value_spans(child)


def assert_loads_or_names_the_file(path, content):
    path.write_bytes(content)
    try:
        task = load_task(path)
    except ValueError as error:
        assert str(path) in str(error), content
    else:
        assert load_task(json.loads(task.model_dump_json())) == task, content


@pytest.mark.parametrize("text", FULL_TASKS, ids=["plant", "env"])
def test_a_mutated_file_loads_or_raises_a_value_error(tmp_path, text, rng):
    path = tmp_path / "task.yml"
    for start, end in iter_value_spans(yaml.compose(text)):
        for value in rng.choice(INVALID_VALUES, SAMPLE_COUNT, replace=False):
            assert_loads_or_names_the_file(path, f"{text[:start]}{value}{text[end:]}".encode())
    for _ in range(10 * SAMPLE_COUNT):
        content = np.frombuffer(text.encode(), np.uint8).copy()
        content[rng.integers(len(content), size=2)] = rng.choice(list(b" \n\t:,[]{}-&*!?#%|'1e\0\xff"), 2)
        assert_loads_or_names_the_file(path, content.tobytes())


@pytest.mark.parametrize("text", FULL_TASKS, ids=["plant", "env"])
def test_no_number_may_be_a_boolean(tmp_path, text):
    path = tmp_path / "task.yml"
    path.write_text(text)
    load_task(path)
    number_spans = [(start, end) for start, end in iter_value_spans(yaml.compose(text)) if text[start].isdigit()]
    assert len(number_spans) > 5
    for start, end in number_spans:
        path.write_text(f"{text[:start]}yes{text[end:]}")
        with pytest.raises(ValueError, match=r"True"):
            load_task(path)


@pytest.mark.parametrize("boolean", [True, np.True_])
def test_a_boolean_from_python_is_not_a_number(boolean):
    model = build_model("pmsm")
    for call in (
        lambda: load_task({"plant": "pmsm", "parameters": {"l_d": boolean}}),
        lambda: load_task({"plant": "pmsm", "sensor_noise": np.array([boolean])}),
        lambda: Constant(eta={"l_d": boolean}),
        lambda: model.space.values({"l_d": boolean}),
        lambda: model.space.normalize_conditions({"l_d": [0.001, boolean]}, 2),
        lambda: Parameter(1.0, range=(0, boolean)),
        lambda: replace(model.plant, substeps=boolean),
        lambda: replace(model.plant, dt=boolean),
    ):
        with pytest.raises(ValueError, match=r"number.*True"):
            call()


def test_substeps_are_limited_to_1024():
    plant = replace(build_model("pmsm").plant, name="pmsm-1024", substeps=1024)
    with pytest.raises(ValueError, match=r"1025 substeps.*limit is 1024"):
        replace(plant, substeps=1025)
    register_plant(plant)
    with pytest.raises(ValueError, match=r"2048 substeps.*limit is 1024"):
        build_model({"plant": plant.name, "dt": 2 * plant.dt})
