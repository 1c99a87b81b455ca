"""The ``export`` command."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument

from sb3_sca.cli.options import Modules, OutputDirectory, Overwrite, import_modules
from sb3_sca.cli.output_guard import compute_task_digest
from sb3_sca.utils.files import reserve_output_directory, write_atomically

app = typer.Typer()


@app.command()
def export(
    source: Annotated[Path, Argument(help="A critic file, or a saved model with a structured policy (.zip).")],
    out: OutputDirectory,
    overwrite: Overwrite = False,
    modules: Modules = None,
) -> None:
    """Write critic.onnx, and actor.onnx if there is an actor."""
    from sb3_sca.critic.storage import load_critic
    from sb3_sca.export.actor_return import describe_actor_return
    from sb3_sca.export.graphs import export_graphs
    from sb3_sca.policies.structured import StructuredPolicy
    from sb3_sca.utils.saved_models import load_model

    import_modules(modules)
    policy = load_model(source).policy if source.suffix.lower() == ".zip" else None
    if policy is not None and not isinstance(policy, StructuredPolicy):
        raise ValueError(f"{source} has no structured policy.")
    critic = policy.structured if policy else load_critic(source)
    graphs = export_graphs(policy or critic)
    task_digest = compute_task_digest(critic.model.get_resolved_task())
    with reserve_output_directory(out, task_digest, overwrite, "critic.onnx", "actor.onnx"):
        if "actor" not in graphs:  # remove a stale actor.onnx from an earlier export
            (out / "actor.onnx").unlink(missing_ok=True)
        for name, graph in graphs.items():
            write_atomically(out / f"{name}.onnx", graph)
            typer.echo(f"Wrote {out / name}.onnx")
        if "actor" in graphs and policy is None:  # a saved model is only exported if it acts by its actor
            typer.echo(describe_actor_return(critic))
