"""The commands. Slow imports are inside the functions, so that ``--help`` and usage errors return immediately."""

import io
import shlex
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from sb3_sca.cli import evaluate, export, logs, zoo
from sb3_sca.cli.options import (
    Cluster,
    Modules,
    OutputDirectory,
    Overwrite,
    Seed,
    TaskArgument,
    load_task_argument,
    split_names,
    use_cluster,
)
from sb3_sca.cli.output_guard import compute_task_digest, list_task_inputs, require_same_task
from sb3_sca.utils.files import (
    FIT_BYTES,
    check_output_is_not_input,
    require_writable,
    reserve_output_directory,
    write_with_fallback,
)

app = typer.Typer(
    help="Structured Critic Adaptation: control a plant whose condition changes, without relearning.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(logs.app)
app.add_typer(export.app)
app.add_typer(evaluate.app)
app.add_typer(zoo.app)


@app.command()
def run(
    task: TaskArgument,
    out: Annotated[Path | None, Option(help="The directory for the results.  [default: runs/TASK]")] = None,
    steps: Annotated[int, Option(min=1, help="Env steps for training the actor.")] = 50_000,
    seed: Seed = 0,
    overwrite: Overwrite = False,
    modules: Modules = None,
) -> None:
    """Fit, train a TD3 actor, and compare controllers while the condition jumps."""
    loaded_task = load_task_argument(task, modules)
    output_directory = out or Path("runs") / Path(task).stem
    output_names = "critic.sca", "td3.zip", "switch.png", "tracking.png"
    critic_path, actor_path, switch_path, tracking_path = (output_directory / name for name in output_names)
    for name in output_names:
        check_output_is_not_input(output_directory / name, *list_task_inputs(task, loaded_task))
    with reserve_output_directory(output_directory, compute_task_digest(loaded_task), overwrite, *output_names):
        require_writable(critic_path, FIT_BYTES)

        from sb3_sca.cli.output import print_table
        from sb3_sca.critic.storage import to_bytes
        from sb3_sca.evaluation import demonstration
        from sb3_sca.offline.cache import cached_fit
        from sb3_sca.offline.summary import describe_fit

        critic = cached_fit(loaded_task, seed=seed, verbose=False)
        write_with_fallback(critic_path, to_bytes(critic))
        typer.echo(describe_fit(critic))

        actor = None
        log_directory = output_directory / "tensorboard"
        if not critic.is_from_agent:  # a critic that was fitted from an agent already has that agent as its actor
            actor = demonstration.train_actor(critic, steps, seed, log_directory)
            stream = io.BytesIO()
            actor.save(stream)
            write_with_fallback(actor_path, stream.getvalue())

        switch_table = demonstration.show_adaptation(critic, actor, seed, switch_path)
        run_count = demonstration.SWITCH_RUN_COUNT
        typer.echo(f"Switch scenario, {run_count} runs. Cost and tracking error are medians; the rest are totals.")
        print_table(switch_table)
        tracking_table = demonstration.show_tracking(critic, actor, seed, tracking_path)
        if tracking_table is not None:
            typer.echo(f"Tracking scenario, {demonstration.TRACKING_RUN_COUNT} runs along previewed paths.")
            print_table(tracking_table)

        typer.echo(f"Critic: {critic_path}\nPlot: {switch_path}")
        if tracking_table is not None:
            typer.echo(f"Plot: {tracking_path}")
        if actor is not None:
            typer.echo(f"Curves: tensorboard --logdir {shlex.quote(str(log_directory))}")


@app.command()
def fit(
    task: TaskArgument,
    out: Annotated[Path, Option(help="The critic file to write.")],
    seed: Seed = 0,
    workers: Annotated[int | None, Option(min=1, help="The number of threads.  [default: one for each core]")] = None,
    device: Annotated[str, Option(help="Where an env's actor and β train: cpu, cuda, or auto.")] = "auto",
    resume: Annotated[Path | None, Option(help="The --out of a fit to finish, or to train further.")] = None,
    tensorboard_log: Annotated[Path | None, Option(help="A directory for the learning curves.")] = None,
    cluster: Cluster = None,
    overwrite: Overwrite = False,
    modules: Modules = None,
) -> None:
    """Fit J₀ and β, validate the controller in closed loop, and write a critic file."""
    loaded_task = load_task_argument(task, modules)
    require_writable(out, FIT_BYTES)
    check_output_is_not_input(out, *list_task_inputs(task, loaded_task))
    if out.exists() and not overwrite:
        require_same_task(out, loaded_task)

    from sb3_sca.critic.storage import to_bytes
    from sb3_sca.offline import fit as offline
    from sb3_sca.offline.actor_critic.checkpoint import get_checkpoint_path
    from sb3_sca.offline.summary import describe_fit
    from sb3_sca.offline.validation import FitFailed

    checkpoint = get_checkpoint_path(out)
    with use_cluster(cluster):
        try:
            critic = offline.fit(
                loaded_task,
                seed=seed,
                keep=out.with_name(f"{out.stem}.failed.sca"),
                workers=workers,
                device=device,
                resume=resume,
                checkpoint=checkpoint,
                tensorboard_log=tensorboard_log,
            )
        except FitFailed:  # the failed critic holds the trainer's state
            checkpoint.unlink(missing_ok=True)
            raise
        write_with_fallback(out, to_bytes(critic))
    checkpoint.unlink(missing_ok=True)
    typer.echo(f"{describe_fit(critic)}\nWrote {out}")


@app.command()
def compare(
    task: TaskArgument,
    out: OutputDirectory,
    critic: Annotated[Path | None, Option(help="A critic file to use, instead of one fit per seed.")] = None,
    quick: Annotated[bool, Option("--quick", help="Only fixed, direct, oracle and estimated, with one seed.")] = False,
    arms: Annotated[str | None, Option(help="Comma-separated arms.  [default: all]")] = None,
    scenarios: Annotated[str | None, Option(help="Comma-separated scenarios.  [default: all]")] = None,
    seeds: Annotated[int, Option(min=1, max=100, help="Training seeds.")] = 3,
    runs: Annotated[int, Option(min=2, max=4096, help="Runs per scenario.")] = 24,
    peer_steps: Annotated[
        int | None, Option(min=64, help="Training steps.  [default: 200000; for an env, as many as the fit takes]")
    ] = None,
    seed: Seed = 0,
    cluster: Cluster = None,
    overwrite: Overwrite = False,
    modules: Modules = None,
) -> None:
    """Run arms and peers through the scenarios. Write results.csv, report.html and TensorBoard runs."""
    loaded_task = load_task_argument(task, modules)
    with reserve_output_directory(out, compute_task_digest(loaded_task), overwrite, "results.csv", "report.html"):
        require_writable(out / "results.csv", FIT_BYTES)

        from sb3_sca.cli.output import print_table
        from sb3_sca.evaluation import comparison, summary
        from sb3_sca.evaluation.scenarios import SCENARIO_NAMES
        from sb3_sca.utils.settings import match_name

        # Validate the names before the fits, which take minutes.
        comparison.choose_arms(loaded_task, split_names(arms), quick, from_agent=loaded_task.agent is not None)
        for name in split_names(scenarios) or ():
            match_name("A comparison", "scenario", name, SCENARIO_NAMES)

        peer_steps = peer_steps or (200_000 if loaded_task.plant else loaded_task.fit.transitions)
        seed_count = 1 if quick else seeds
        with use_cluster(cluster):
            critics = comparison.load_or_fit_critics(loaded_task, critic, seed_count)
            arm_names = comparison.choose_arms(
                loaded_task, split_names(arms), quick, from_agent=critics[0].is_from_agent
            )
            config = comparison.ComparisonConfig(arm_names, seed_count, runs, peer_steps, seed, split_names(scenarios))
            results = comparison.compare(critics, config, out)

        if headline := summary.format_headline(results):
            typer.echo(f"{headline}\n")
        for name, table in summary.format_change_tables(results).items():
            typer.echo(f"After the jump of the condition in the {name} scenario:")
            print_table(table)
        typer.echo(f"Cost of whole runs above the {comparison.get_reference_arm(loaded_task)} arm's, in percent:")
        print_table(summary.build_excess_table(results).map(lambda interval: 100 * interval.value, na_action="ignore"))
        typer.echo(f"Report: {out / 'report.html'}")


@app.command()
def symmetry(
    out: OutputDirectory,
    env: Annotated[str, Option(help="A built-in quadrotor env.")] = "sca/QuadrotorPaper-v1",
    steps: Annotated[int, Option(min=80, help="Training steps.")] = 700_000,
    seeds: Annotated[int, Option(min=1, max=100, help="Training seeds.")] = 3,
    width: Annotated[int, Option(min=4, max=2048, help="Units in each of the two hidden layers.")] = 64,
    update_every: Annotated[
        int | None, Option(min=1, help="Env steps for each update.  [default: 8, or fewer to make 20,000 updates]")
    ] = None,
    n_steps: Annotated[int, Option(min=1, max=100, help="Steps in each TD target.")] = 5,
    algorithms: Annotated[str, Option(help="Comma-separated.")] = "TD3,SAC",
    frames: Annotated[str, Option(help="Comma-separated: those to compare with the raw frame.")] = "canonical,body",
    cluster: Cluster = None,
    overwrite: Overwrite = False,
) -> None:
    """Train unmodified TD3 and SAC on raw, canonical and body-frame observations."""
    with reserve_output_directory(out, env, overwrite, "curves.csv", "curves.png"):
        from sb3_sca.cli.output import print_table
        from sb3_sca.envs.registration import BUILT_IN
        from sb3_sca.evaluation import symmetry_study as study
        from sb3_sca.utils.settings import match_name

        quadrotor_ids = [built_in.env_id for name, built_in in BUILT_IN.items() if "quadrotor" in name]
        env_id = match_name("The study", "env", env, quadrotor_ids)
        selected = {"raw"}
        selected |= {
            match_name("The study", "algorithm", name, study.ALGORITHMS) for name in split_names(algorithms) or ()
        }
        selected |= {match_name("The study", "frame", name, study.FRAMES) for name in split_names(frames) or ()}
        algorithm_names = [name for name in study.ALGORITHMS if name in selected] or study.ALGORITHMS
        frame_names = [name for name in study.FRAMES if name in selected]
        config = study.TrainingConfig(steps, width, update_every, n_steps)
        with use_cluster(cluster):
            curves = study.run_symmetry_study(env_id, config, seeds, out, algorithm_names, frame_names)
        print_table(study.summarize_curves(curves))
        typer.echo(f"Plot: {out / 'curves.png'}")
