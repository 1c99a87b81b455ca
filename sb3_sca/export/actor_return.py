"""Compare an exported actor's closed-loop return with that of the controller that it came from."""

from dataclasses import replace

from sb3_sca.critic.critic import Critic
from sb3_sca.offline.validation import make_validation_evaluator

_EPISODE_COUNT = 8


def describe_actor_return(critic: Critic) -> str:
    """Report both returns from the fit's validation episodes. A file without the actor's return is evaluated again."""
    report = critic.report
    if critic.improve == "actor" or "actor" in report.get("gains", {}):
        episode_count = report["cases"]
        actor_return = report["returns"]["actor"]
        controller_return = report["returns"][critic.improve]
    else:
        evaluator = make_validation_evaluator(critic.model, _EPISODE_COUNT, seed=0)
        episode_count = evaluator.n
        try:
            actor_return = evaluator.run_with_estimate(replace(critic, improve="actor")).returns.mean()
            controller_return = evaluator.run_with_estimate(critic).returns.mean()
        except ValueError as error:  # a critic with a learned model loads even if its env can't be created
            return f"actor.onnx omits the controller's lookahead, and the loss in return can't be measured. {error}"
    text = (
        f"Mean return on the same {episode_count} episodes, with η estimated: "
        f"actor.onnx {actor_return:.5g}, the controller {controller_return:.5g}."
    )
    if actor_return < controller_return:
        text += "\nThe controller does better because it uses lookahead, which actor.onnx omits. Controller runs both."
    return text
