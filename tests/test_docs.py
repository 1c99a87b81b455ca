"""Run the manual's code, on a small budget."""

import re
import runpy
from pathlib import Path

import gymnasium
import pytest
import yaml
from stable_baselines3 import PPO
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

import sb3_sca
from sb3_sca import FitFailed, fit
from sb3_sca.offline.cache import build_model

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PLANT_BUDGET = {"trajectories": 200, "updates": 400, "validation_cases": 8}
ENV_BUDGET = {"updates": 400, "sweeps": 12, "transitions": 3000, "practice": 3000, "validation_cases": 8}
ENV_BUDGET |= {"base_steps": 0, "plan": "actor"}
STORED_PENDULUM_TASK = {"env": "Pendulum-v1", "conditions": {"m": [0.4, 2.5], "g": [5.6, 18.0]}}


def fit_on_small_budget(task):
    """A plant's fit must pass. An env's is too short to learn a swing-up, but it must identify every condition."""
    if isinstance(task, str):
        return fit(task, fit=PLANT_BUDGET, progress=False)
    try:
        critic = fit(task, fit=ENV_BUDGET, progress=False)
    except FitFailed as failure:
        critic = failure.critic
        assert critic.report["failure"].startswith("It doesn't clearly beat doing nothing")
    assert max(critic.report["identification"].values()) < 0.1
    return critic


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_runs(page, critic, pendulum, tmp_path, monkeypatch):
    def fit_or_load(task):
        return pendulum if task == STORED_PENDULUM_TASK else fit_on_small_budget(task)

    learn = OffPolicyAlgorithm.learn
    namespace = {}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sb3_sca, "fit", fit_or_load, raising=False)
    monkeypatch.setattr(OffPolicyAlgorithm, "learn", lambda self, total_timesteps, **kwargs: learn(self, 120, **kwargs))
    for language, code in re.findall(r"```(python|yaml)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "python":
            exec(code, namespace)
        else:
            task = yaml.safe_load(code)
            if "agent" in task:
                PPO("MlpPolicy", task["env"]).save(Path(task["agent"], "model.zip"))
            assert len(build_model(task).space) > 0


@pytest.mark.slow
def test_the_example_plant_is_short_and_is_controlled_and_identified():
    assert len((ROOT / "examples/crane.py").read_text().splitlines()) < 60
    runpy.run_path(str(ROOT / "examples/crane.py"))
    controller = sb3_sca.Controller(fit("crane", fit=PLANT_BUDGET | {"updates": 800}, progress=False))
    env = gymnasium.make("Crane-v0")
    observation, _ = env.reset(seed=0, options={"eta": {"load": 50, "rope": 3}})
    for _ in range(190):
        observation, *_ = env.step(controller.act(observation[:4], observation[4:]))
    assert abs(observation[0] - observation[4]) < 0.05
    assert controller.estimate.eta == pytest.approx({"load": 50, "rope": 3}, rel=0.05)
