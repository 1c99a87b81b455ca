"""`sb3-sca fit` with the options of the trainer."""

from pathlib import Path

import pytest
import yaml
from stable_baselines3 import PPO
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from typer.testing import CliRunner

from sb3_sca import Controller, FitFailed, fit, load_critic
from sb3_sca.cli.commands import app
from sb3_sca.offline.actor_critic.trainer import ActorCriticTrainer

ROUND_STEPS = 2048
SETTINGS = {"practice": 4 * ROUND_STEPS, "transitions": 2000, "updates": 2, "validation_cases": 2, "plan": "actor"}
TASK = {"env": "Pendulum-v1", "agent": "agent.zip", "conditions": {"m": [0.5, 2]}, "fit": SETTINGS}


@pytest.mark.slow
def test_an_interrupted_fit_is_finished_and_its_curves_continue(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    PPO("MlpPolicy", "Pendulum-v1", policy_kwargs={"net_arch": [8]}, seed=0).save("agent.zip")
    Path("task.yml").write_text(yaml.safe_dump(TASK))
    arguments = ["fit", "task.yml", "--out", "critic.sca", "--workers", "2", "--tensorboard-log", "curves"]
    run_round = ActorCriticTrainer.run_round

    def interrupt_fourth_round(trainer, *args):
        if trainer.round_index == 3:
            raise KeyboardInterrupt
        return run_round(trainer, *args)

    with monkeypatch.context() as patch:
        patch.setattr("sb3_sca.offline.actor_critic.checkpoint._SAVE_INTERVAL", 0.0)
        patch.setattr(ActorCriticTrainer, "run_round", interrupt_fourth_round)
        assert CliRunner().invoke(app, arguments).exit_code == 130
    assert "another task" in str(
        CliRunner().invoke(app, [*arguments[:4], "--resume", "critic.sca", "--seed", "1"]).exception
    )

    result = CliRunner().invoke(app, [*arguments, "--resume", "critic.sca"])
    assert result.exception is None or isinstance(result.exception, FitFailed)  # the agent is untrained
    [path] = tmp_path.glob("critic*")  # no checkpoint remains
    assert load_critic(path).report["training"]["steps"] == {"adaptation": 4 * ROUND_STEPS}
    for run, expected_rounds in (("fit_1", [1, 2, 3]), ("fit_2", [4])):
        events = EventAccumulator(f"curves/{run}").Reload().Scalars("adaptation/mean_reward")
        assert [event.step / ROUND_STEPS for event in events] == expected_rounds


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": 0}, "workers must be a positive integer, not 0"),
        ({"device": "tpu"}, "device='tpu' isn't available"),
        ({"resume": "critic.sca"}, "resume is for envs"),
    ],
)
def test_invalid_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fit("dc-motor", **options)


def test_the_controller_acts_by_the_requested_operator(pendulum, critic):
    state = [0.6, 0.8, 0.0]
    actor_action = 2 * pendulum.actor(pendulum.model.features([state], [pendulum.model.space.nominal_theta])[:, 1:])
    assert Controller.load(pendulum, improve="actor").act(state) == pytest.approx(actor_action[0], abs=1e-5)
    assert Controller.load(pendulum, improve="lookahead").critic.improve == "lookahead"
    with pytest.raises(ValueError, match="needs an actor"):
        Controller.load(critic, improve="actor")
    with pytest.raises(ValueError, match="Improve operator 'actr'"):
        Controller.load(pendulum, improve="actr")
