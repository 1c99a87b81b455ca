"""The critic cache and the alternative critic families, on a scalar plant."""

from functools import cache

import numpy as np
import pytest
import torch

from sb3_sca import Controller, Parameter, Plant, fit, load_critic, register_plant, save_critic
from sb3_sca.config.tasks import load_task
from sb3_sca.critic.modules import build_value_module
from sb3_sca.offline.cache import cached_fit, compute_task_identity

TASK = {"plant": "leak", "fit": {"trajectories": 60, "updates": 800, "width": 8}}


def make_plant(input_gain):
    return Plant(
        name="leak",
        dt=0.1,
        parameters={"rate": Parameter(1.0, range=(-1.0, 2.0))},
        derivative=lambda x, u, p: (p.rate * x[0] + input_gain * u[0],),
        cost=lambda x, u, r, p: x[0] ** 2 + u[0] ** 2,
        cost_bound=2.0,
        equilibrium=lambda x, r, p: ((0,), (0,)),
        start=lambda rng, p: rng.uniform(-0.5, 0.5, 1),
        horizon=60,
    )


@cache
def fit_family(family):
    return fit(TASK, fit=TASK["fit"] | {"family": family}, progress=False)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["additive", "bank", "joint"])
def test_other_families_fit_and_reload(family, tmp_path):
    register_plant(make_plant(4.0))
    save_critic(fit_family(family), tmp_path / "family.sca")
    critic = load_critic(tmp_path / "family.sca")
    assert critic.report["lookahead"]["excess"] < 0.2 * critic.report["fixed"]["excess"]
    network = build_value_module(critic)
    features = torch.from_numpy(critic.model.features(np.array([[0.3]]), critic.model.space.nominal_theta[None]))
    assert network(features).item() == pytest.approx(network.compute_base_value(features).item(), rel=1e-3)


@pytest.mark.slow
def test_the_cache_key_covers_the_task_the_plant_code_and_the_package_code(monkeypatch, tmp_path, capsys):
    register_plant(make_plant(4.0))
    critic = fit_family("joint")
    fitted_tasks = []
    monkeypatch.setenv("SB3_SCA_CACHE", str(tmp_path))
    monkeypatch.setattr("sb3_sca.offline.cache.fit", lambda task, seed: fitted_tasks.append(task) or critic)
    cached_fit(TASK)
    save_critic(cached_fit(TASK), tmp_path / "old.critic")
    assert len(fitted_tasks) == 1
    assert capsys.readouterr().err.count("this controller's gain") == 1
    cached_fit(TASK | {"discount": 0.9})
    assert len(fitted_tasks) == 2
    monkeypatch.setattr("sb3_sca.offline.cache.compute_package_digest", lambda: "edited")
    cached_fit(TASK)
    assert len(fitted_tasks) == 3
    register_plant(make_plant(5.0))
    cached_fit(TASK)
    assert len(list(tmp_path.glob("*.sca"))) == len(fitted_tasks) == 4
    with pytest.raises(ValueError, match="other equations"):
        load_critic(tmp_path / "old.critic")
    assert Controller.load(tmp_path / "old.critic", plant=make_plant(4.0)).act([0.3])[0] < 0


def test_the_cache_key_ignores_which_other_envs_are_registered():
    task = load_task({"env": "Pendulum-v1", "conditions": {"m": [0.5, 2]}})
    expected = compute_task_identity(task)
    register_plant(make_plant(4.0), "Leak-v0")
    assert compute_task_identity(task) == expected
