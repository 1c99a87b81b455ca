import itertools
import math

import numpy as np
import onnxruntime
import pytest
import scipy.special
from onnx import TensorProto, helper

from sb3_sca import Parameter, Plant, register_plant
from sb3_sca.config.tasks import load_task
from sb3_sca.export.columns import UFUNCS, NodeRecorder
from sb3_sca.export.graphs import GraphBuilder
from sb3_sca.export.tracing import trace_equilibrium_action, trace_features
from sb3_sca.models.compiled.plant_model import PlantModel

EDGE_VALUES = np.float32([0.0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 2.5, -3, 1e-5, -1e-5, 0.02, 30, -30])


def run_graph(recorder, output, **inputs):
    def make_value_info(name):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, None)

    graph = helper.make_graph(recorder.nodes, "traced", list(map(make_value_info, inputs)), [make_value_info(output)])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    rows = {name: np.float32(values) for name, values in inputs.items()}
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, rows)[0]


@pytest.mark.parametrize("name", UFUNCS)
@np.errstate(all="ignore")
def test_ufunc_matches_numpy_at_edge_values(name):
    function = getattr(np, name, None) or getattr(scipy.special, name)
    rows = np.stack(np.meshgrid(*[EDGE_VALUES] * function.nin), axis=-1).reshape(-1, function.nin)
    expected = function(*(rows.T != 0 if name in ("invert", "bitwise_and", "bitwise_or") else rows.T))
    recorder = NodeRecorder()
    columns = recorder.split_columns("rows", function.nin)
    cases = [(columns, slice(None))]
    if function.nin == 2:  # either argument may be a Python float
        for index, constant in itertools.product((0, 1), (0.0, -1.0)):
            arguments = [*columns[:index], constant, *columns[index + 1 :]]
            cases.append((arguments, rows[:, index].view(np.int32) == np.float32(constant).view(np.int32)))
    for arguments, selected in cases:
        traced = run_graph(recorder, recorder.concatenate([function(*arguments)], columns), rows=rows)[:, 0]
        np.testing.assert_allclose(traced[selected], np.float32(expected)[selected], rtol=2e-5, atol=1e-7)


def assert_trace_matches_compiled_code(model):
    states = model.typical_states()
    eta = model.space.sample(np.random.default_rng(1), len(states))
    theta = model.space.encode(eta)
    equilibrium_action = model.project_action(model.get_equilibrium_action(states, theta))
    for tracer, expected in (
        (trace_features, model.features(states, theta)),
        (trace_equilibrium_action, equilibrium_action),
    ):
        builder = GraphBuilder(model)
        traced = run_graph(builder, builder.add_trace(tracer), state=states, eta=eta)
        np.testing.assert_allclose(traced, expected, rtol=1e-4, atol=5e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["quadrotor", "quadrotor-airframe", "pmsm", "dc-motor", "vehicle"])
def test_built_in_plant_traces_match_the_compiled_code(name):
    assert_trace_matches_compiled_code(PlantModel(load_task(name)))


TABLE = [-0.5, 0.0, 0.7], [1, 3, 2]


def apply_dead_zone(x):
    if abs(x) < 0.3:
        return 0.0
    return x - 0.3 if x > 0 else x + 0.3


def compute_errors(x, r, p):
    scaled = np.zeros(2)
    scaled[:] = np.sin(x) * p.m
    scaled[1] += math.atan2(x[0], x[1])
    return scaled, apply_dead_zone(x[0]), np.interp(x[1], TABLE[0], TABLE[1]), np.clip(x[0], 0, 0.5), (x * x).sum()


def make_plant_model(errors):
    plant = Plant(
        name="traced",
        dt=0.1,
        parameters={"m": Parameter(1.0, range=(0.5, 2.0), scale="log")},
        derivative=lambda x, u, p: (x[1], u[0]),
        cost=lambda x, u, r, p: x[0] ** 2,
        cost_bound=1.0,
        equilibrium=lambda x, r, p: (np.zeros(2), max(x[0], 0) * 3 if x[1] > 0 and x[0] < 0.8 else -2.0),
        start=lambda rng, p: rng.uniform(-1, 1, 2),
        errors=errors,
    )
    register_plant(plant)
    return PlantModel(load_task("traced"))


@pytest.mark.slow
def test_branches_arrays_and_lookup_tables_are_traced():
    assert_trace_matches_compiled_code(make_plant_model(compute_errors))


@pytest.mark.slow
def test_tracing_error_names_the_source_line():
    with pytest.raises(ValueError, match=r"test_tracing.py, line \d+: it needs a value .* as a plain number"):
        GraphBuilder(make_plant_model(lambda x, r, p: (math.gamma(x[0] + 2),))).add_trace(trace_features)
