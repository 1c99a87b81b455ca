import os
import subprocess
import sys
from enum import IntEnum
from functools import partial

import numpy as np
import pytest
import scipy.special
from scipy.interpolate import CubicSpline

from sb3_sca import Parameter, Plant, PlantVecEnv, register_plant
from sb3_sca.config.tasks import load_task
from sb3_sca.models.compiled.checks import check_plant
from sb3_sca.models.compiled.compiler import hash_plant
from sb3_sca.models.compiled.plant_model import PlantModel


def make_plant(derivative, **changes):
    fields = {
        "name": "cart",
        "dt": 1.0,
        "parameters": {"m": Parameter(1.0, range=(0.5, 1.5))},
        "derivative": derivative,
        "cost": lambda x, u, r, p: x[0] ** 2,
        "cost_bound": 500.0,
        "equilibrium": lambda x, r, p: ((0.0,), (0.0,)),
        "start": lambda rng, p: rng.uniform(-1, 1, 1),
    }
    return Plant(**fields | changes)


def make_model(plant):
    register_plant(plant)
    return PlantModel(load_task(plant.name))


def predict_step(model, x=0.0, u=1.0):
    return model.predict(np.array([[x]]), np.array([[u]]), model.space.nominal_theta[None])[0, 0]


NOTEBOOK = """
import numba, numpy as np
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace

CONSTANT, ARRAY, LIST, DICT = {0}, np.array([{1}]), [0, {2}], {{"gain": {3}}}
module, namespace = ModuleType("settings"), SimpleNamespace(inner=SimpleNamespace(gain={4}))
module.gain = {5}
class Constants:
    GAIN = {6}
@dataclass
class Gear:
    teeth: float
    @property
    def ratio(self): return self.teeth
    def turn(self, x): return self.ratio * x
gear = Gear({7})
@numba.vectorize
def vectorized(x): return {8} * x
@numba.njit
def jitted(x): return {9} * x
def make(gain): return lambda x: gain * x
closed = make({10})
def defaulted(x, gain={11}): return gain * x
library = np.{library}
"""
EQUATION = """
def derivative(x, u, p):
    constants = CONSTANT + ARRAY[0] + LIST[1] + DICT["gain"] + namespace.inner.gain + module.gain + Constants.GAIN
    helpers = gear.turn(u[0]) + vectorized(u[0]) + jitted(u[0]) + closed(u[0]) + defaulted(u[0])
    return (constants + helpers + library(0.0),)
"""


@pytest.mark.slow
def test_editing_any_dependency_of_an_equation_recompiles_it():
    scope = {}

    def run_cell(gains, library="sin"):
        exec(NOTEBOOK.format(*gains, library=library), scope)

    exec(EQUATION, scope)
    plant = make_plant(scope["derivative"])
    digests = []
    for gains in [np.ones(12), np.ones(12), *(1 + np.eye(12))]:
        run_cell(gains)
        digests.append(hash_plant(plant))
    assert digests[0] == digests[1]
    assert len(set(digests)) == 13

    run_cell(np.ones(12))
    before = make_model(plant)
    run_cell(2.0 ** np.arange(1, 13), "cos")
    assert predict_step(make_model(plant)) == pytest.approx(2**13 - 1)
    assert predict_step(before) == pytest.approx(12)


PLANT_SCRIPT = """
import numpy as np, os, sb3_sca
from sb3_sca.config.tasks import load_task
from sb3_sca.models.compiled.plant_model import PlantModel

def derivative(x, u, p):
    return np.full(1, GAIN * u[0])

for GAIN in eval(os.environ["GAINS"]):
    sb3_sca.register_plant(sb3_sca.Plant(
        name="cart", dt=1.0, parameters={"m": sb3_sca.Parameter(1.0)}, derivative=derivative, cost_bound=1.0,
        cost=lambda x, u, r, p: 0.0, equilibrium=lambda x, r, p: (x, 0.0), start=lambda rng, p: 0.0,
    ))
    model = PlantModel(load_task("cart"))
    print(round(model.predict(np.zeros((1, 1)), np.ones((1, 1)), np.zeros((1, 0)))[0, 0]))
print(model.compiled.entry.cache_hits)
"""


@pytest.mark.slow
def test_disk_cache_distinguishes_versions_of_a_script(tmp_path):
    (tmp_path / "plant.py").write_text(PLANT_SCRIPT)
    code = f"import runpy; runpy.run_path({str(tmp_path / 'plant.py')!r}, run_name='nameless')"

    def run_script(gains):
        return subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"GAINS": gains}).split()

    assert run_script("1.0, 5.0")[:2] == [b"1", b"5"]
    assert run_script("5.0,") == [b"5", b"1"]


KNOTS = [-1, 0.5, 2]
VALUES = [0, 3, 4]
SETTINGS = {"name": "cart", "drive": {"bias": 0.25}}
Gear = IntEnum("Gear", "LOW HIGH")


def python_derivative(x, u, p, gain):
    total = np.clip(3 * u[0], -1, 0.5) + scipy.special.expit(u[0]) + np.interp(u[0], KNOTS, VALUES)
    for i in range(len(KNOTS)):
        total += gain * KNOTS[i]
    return (total + SETTINGS["drive"]["bias"] * Gear.HIGH.value,)


def test_lists_dicts_enums_and_scipy_functions_compile():
    derivative = partial(python_derivative, gain=2.0)
    model = make_model(make_plant(derivative))
    for u in (-1.0, 0.1, 1.0):
        assert predict_step(model, u=u) == pytest.approx(derivative(None, [u], None)[0])


SPLINE = CubicSpline(KNOTS, VALUES)


def call_spline(x):
    return SPLINE(x)


def call_bessel(x):
    return scipy.special.j0(x)


def call_unsupported(x):
    return np.polyfit(np.arange(3.0), x * np.ones(3), 1)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("helper", "name"), [(call_spline, "SPLINE"), (call_bessel, "j0"), (call_unsupported, "polyfit")]
)
def test_compilation_error_names_the_symbol_and_line(helper, name):
    with pytest.raises(ValueError) as caught:
        make_model(make_plant(lambda x, u, p: (helper(u[0]),)))
    message = str(caught.value)
    assert f"{__file__}, line {helper.__code__.co_firstlineno + 1}" in message
    assert name in message.partition("`).")[2]
    assert "\n" not in message


def test_too_many_conditions_or_states_are_rejected():
    with pytest.raises(ValueError, match="17 conditions, and the limit is 16"):
        make_model(make_plant(None, parameters={f"p{i}": Parameter(1.0, range=(0, 2)) for i in range(17)}))
    with pytest.raises(ValueError, match="180 states, and the limit is 100"):
        make_model(make_plant(None, start=lambda rng, p: np.zeros(180)))


def lag_derivative(x, u, p):
    return ((u[0] - x[0] + p.offset) / p.tau + 0 * np.sqrt(x[0] + p.floor),)


def make_lag_model(tau=1.0, offset=0.0, floor=99.0, **changes):
    parameters = {"tau": Parameter(tau, times=(0.5, 2)), "offset": Parameter(offset), "floor": Parameter(floor)}
    return make_model(make_plant(lag_derivative, parameters=parameters, dt=0.1, **changes))


@pytest.mark.parametrize("tau", [0.08, 0.001])
def test_a_stiff_plant_matches_its_exact_solution(tau):
    model = make_lag_model(tau)
    next_states = model.predict(
        np.zeros((3, 1)), np.ones((3, 1)), model.space.encode(tau * np.array([[0.5], [1], [2]]))
    )
    np.testing.assert_allclose(next_states[:, 0], 1 - np.exp(-0.1 / tau / np.array([0.5, 1, 2])), atol=2e-3)


def test_too_stiff_a_plant_is_rejected():
    with pytest.raises(ValueError, match=r"too stiff.*5e-08 s.*1024 substeps"):
        make_lag_model(1e-7)


@pytest.mark.parametrize(
    ("name", "substeps"),
    {"quadrotor": 1, "quadrotor-airframe": 2, "pmsm": 1, "dc-motor": 2, "vehicle": 1, "quadrotor-paper": 1}.items(),
)
def test_built_in_plants_pass_checks_with_their_declared_substeps(name, substeps):
    model = PlantModel(load_task(name))
    check_plant(model)
    assert model.plant.substeps == substeps


def test_a_false_equilibrium_is_rejected():
    check_plant(make_lag_model())
    with pytest.raises(ValueError, match=r"equilibrium of 'cart' isn't one.*x = \[0\], u = \[0\], tau"):
        check_plant(make_lag_model(offset=0.02))


def test_nan_error_names_the_equation():
    make_lag_model(floor=0.0)
    with pytest.raises(ValueError, match=r"derivative of 'cart' gives NaN.*x = \[-?0\.\d+\]"):
        PlantVecEnv("cart", 1)


def test_an_episode_terminates_before_nan():
    make_lag_model(floor=0.5, start=lambda rng, p: rng.uniform(0, 1, 1))
    env = PlantVecEnv("cart", 1)
    env.reset()
    for _ in range(100):
        observation, reward, done, (info,) = env.step(-np.ones((1, 1)))
        assert np.isfinite([observation[0, 0], reward[0]]).all()
        if done[0]:
            break
    assert info["violation"]
    assert -0.5 < info["terminal_observation"][0] < -0.35
