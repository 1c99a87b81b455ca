"""Format a fit's report as text."""

from typing import Any

import yaml

from sb3_sca.critic.critic import Critic
from sb3_sca.offline.validation import MAX_IDENTIFICATION_ERROR


def _describe_method(report: dict[str, Any]) -> list[str]:
    lines = []
    if "reason" in report:
        lines.append(
            f"Model: {report['model']}, since {report['reason']}. It took {report['transitions']:,} transitions."
        )
    if observer := report.get("sensing"):
        noise = f" (σ = {', '.join(f'{std:.2g}' for std in observer['noise'])})" if any(observer["noise"]) else ""
        lines.append(f"State: learned from the last {observer['steps']} steps, since {observer['reason']}{noise}.")
    if "base" in report:
        lines.append(f"J₀: {report['base']}.")
    if "tried" in report:
        candidates = ", ".join(f"{name} {value:.5g}" for name, value in report["tried"].items())
        lines.append(f"Chose {report['chosen']}, by mean return on other episodes than those below: {candidates}.")
    if "plan" in report:
        plan = yaml.safe_dump([report["plan"]], default_flow_style=True, sort_keys=False, width=1000).strip("[]\n")
        lines.append(f"To repeat this choice, put this under `fit` in the task file:\n  plan: {plan}")
    if "step_ms" in report:
        lines.append(f"Its slowest step takes about {report['step_ms']:.2g} ms, of {report['budget_ms']:.2g} allowed.")
    if "lookahead" in report:
        excess = report["lookahead"]["excess"]
        fixed_excess = report["fixed"]["excess"]
        lines.append(
            f"Given η and no noise, β·J₀ costs {excess:.2%} more than the optimum, and the fixed J₀ {fixed_excess:.2%}."
        )
        if any(crash_counts := [report[name]["crashes"] for name in ("lookahead", "fixed")]):
            lines.append(
                "Those figures leave out the runs that crashed: {} of β·J₀ and {} of J₀.".format(*crash_counts)
            )
    if report.get("unsolved"):
        lines.append(f"The optimizer failed on {report['unsolved']:.1%} of the trajectories, which were left out.")
    return lines


def _describe_validation(critic: Critic) -> list[str]:
    report = critic.report
    metric = "cost" if critic.model.tracked_coordinates else "return"
    means = report[f"{metric}s"]
    has_actor_row = "actor" in report["gains"]
    labels = {
        "estimated": "this controller",
        "oracle": "actor, true η" if has_actor_row and "training" in report else "given the true η",
        **({"actor": "its actor alone"} if has_actor_row else {}),
        "fixed": "the agent" if "base" in report and critic.model.task.agent else "fixed J₀",
        "nothing": "doing nothing",
    }
    lines = [
        f"{report['cases']} new episodes of up to {report['steps']} steps, over the whole range, η estimated:",
        f"  {'':<17}{'mean ' + metric:>12}{critic.model.termination_label:>12}   this controller's gain [95%]",
    ]
    for key, label in labels.items():
        gain = "{:+.4g} [{:+.4g}, {:+.4g}]".format(*report["gains"][key]) if key in report["gains"] else ""
        lines.append(f"  {label:<17}{means[key]:>12.5g}{report['ended'][key]:>12}   {gain}".rstrip())
    if report["violations"]:
        lines.append(f"It exceeded a limit on {report['violations']} steps.")
    if report["infeasible"]:
        lines.append(f"{report['infeasible']:.0%} of the combinations within the ranges are infeasible, and left out.")
    for title, is_identified in (("Identified", True), ("NOT identified", False)):
        errors = [
            f"{name} {error:.1%}"
            for name, error in report["identification"].items()
            if (error <= MAX_IDENTIFICATION_ERROR) == is_identified
        ]
        if errors:
            lines.append(f"{title} (median error, as a fraction of the range): {', '.join(errors)}.")
    return lines + [f"The data can't tell these apart: {', '.join(group)}." for group in report["confounded"]]


def describe_fit(critic: Critic) -> str:
    """Return how the critic was fitted, and the table of its validation results."""
    report = critic.report
    return "\n".join(
        [
            f"Fitted {critic.model.task.name} in {report['seconds']} s.",
            *_describe_method(report),
            *_describe_validation(critic),
        ]
    )
