import io
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from sb3_sca import save_critic
from sb3_sca.cli import main
from sb3_sca.cli.commands import app
from sb3_sca.evaluation import demonstration


def run_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def get_error_message(*arguments):
    with pytest.raises(ValueError) as error:
        run_command(*arguments)
    return str(error.value)


@pytest.fixture
def few_runs(monkeypatch):
    monkeypatch.setattr(demonstration, "SWITCH_RUN_COUNT", 3)
    monkeypatch.setattr(demonstration, "TRACKING_RUN_COUNT", 2)


@pytest.mark.slow
def test_run_writes_a_model_that_can_be_exported(critic, few_runs, tmp_path):
    output = run_command("run", "quadrotor", "--steps", 400, "--out", tmp_path)
    assert "lookahead, η̂" in output
    assert "horizon, η̂" in output
    for name in ("switch.png", "tracking.png"):
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")
    assert list(tmp_path.glob("tensorboard/*/events.*"))
    run_command("export", tmp_path / "td3.zip", "--out", tmp_path)
    assert {path.name for path in tmp_path.glob("*.onnx")} == {"actor.onnx", "critic.onnx"}


@pytest.mark.slow
def test_run_accepts_an_env_task(pendulum, few_runs, tmp_path):
    (tmp_path / "task.yml").write_text(pendulum.model.task.model_dump_json())
    assert "Model: simulator" in run_command("run", tmp_path / "task.yml", "--steps", 200, "--out", tmp_path)


def test_commands_do_not_overwrite_inputs_or_results_of_another_task(critic_file, tmp_path):
    task_path = tmp_path / "task.yml"
    task_path.write_text("plant: pmsm")
    (tmp_path / "link.sca").symlink_to(task_path)
    for output_path in (task_path, tmp_path / "link.sca"):
        assert "would replace the input" in get_error_message("fit", task_path, "--out", output_path, "--overwrite")
    assert "isn't a critic of this task" in get_error_message("fit", task_path, "--out", critic_file)
    for command, result_name in (("run", "td3.zip"), ("compare", "results.csv")):
        (tmp_path / result_name).write_text("existing")
        assert "another task" in get_error_message(command, task_path, "--out", tmp_path)
        assert (tmp_path / result_name).read_text() == "existing"
    assert task_path.read_text() == "plant: pmsm"


@pytest.mark.slow
def test_export_removes_the_stale_actor_of_another_task(critic_file, pendulum, tmp_path):
    output_directory = tmp_path / "onnx"
    save_critic(pendulum, tmp_path / "pendulum.sca")
    run_command("export", tmp_path / "pendulum.sca", "--out", output_directory)
    assert (output_directory / "actor.onnx").exists()
    assert "another task" in get_error_message("export", critic_file, "--out", output_directory)
    run_command("export", critic_file, "--out", output_directory, "--overwrite")
    assert [path.name for path in output_directory.glob("*.onnx")] == ["critic.onnx"]
    (output_directory / "critic.onnx").write_text("edited")
    assert "critic.onnx was edited" in get_error_message("export", critic_file, "--out", output_directory)


@pytest.mark.slow
def test_failed_fit_reports_its_cause_and_saves_the_critic(tmp_path):
    """The plant is imported by its file path, and the output encoding has no Greek letters."""
    (tmp_path / "my-plant.py").write_text((Path(__file__).parents[2] / "examples/crane.py").read_text())
    budget = "{trajectories: 16, updates: 2, width: 4, validation_cases: 4}"
    (tmp_path / "task.yml").write_text(f"plant: crane\nfit: {budget}")
    result = subprocess.run(
        [sys.executable, "-m", "sb3_sca", "fit", "task.yml", "--out", "crane.sca", "--import", "./my-plant.py"],
        cwd=tmp_path,
        capture_output=True,
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
    )
    assert result.returncode == 1
    assert b"The fit failed" in result.stderr
    assert b"likely cause" in result.stderr
    assert [path.name for path in tmp_path.glob("*.sca")] == ["crane.failed.sca"]


def test_zoo_configs_keeps_edited_files(tmp_path):
    (tmp_path / "td3.yml").write_text("edited")
    run_command("zoo-configs", "--out", tmp_path)
    assert (tmp_path / "td3.yml").read_text() == "edited"
    assert "StructuredSACPolicy" in (tmp_path / "sac.yml").read_text()


@pytest.fixture
def run_main(monkeypatch, tmp_path):
    """Call the entry point in-process with cp1252 streams. Return the argument of ``sys.exit``, and the output."""

    def run(*arguments):
        stream = io.TextIOWrapper(io.BytesIO(), encoding="cp1252", write_through=True)
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as exit_info:
            patch.chdir(tmp_path)
            patch.setattr(sys, "argv", ["sb3-sca", *arguments])
            patch.setattr(sys, "stdout", stream)
            patch.setattr(sys, "stderr", stream)
            patch.setattr(sys, "excepthook", sys.excepthook)  # typer replaces it
            patch.setattr("warnings.formatwarning", None)  # and main() replaces this
            main()
        return exit_info.value.code, stream.buffer.getvalue()

    return run


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["fit", "quadrotr", "--out", "a.sca"], "Did you mean 'quadrotor'"),
        (["fit", "pmsm", "--out", "."], "is a directory"),
    ],
)
def test_usage_error_exits_with_one_line(arguments, expected, run_main):
    message, output = run_main(*arguments)
    assert expected in message
    assert "\n" not in message
    assert not output


def test_help_is_printed_in_an_encoding_without_greek_letters(run_main):
    exit_code, output = run_main("--help")
    assert exit_code == 0
    assert b"Fit J? and ?" in output


@pytest.mark.slow
def test_importing_the_cli_does_not_import_slow_libraries():
    code = "import sys, sb3_sca.cli; sys.exit(bool({'torch', 'numba', 'pandas'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["fit", "vehicle"], ["run", "quadrotor"], ["symmetry"]])
def test_sigint_stops_a_command_and_its_workers_without_a_traceback(arguments, critic, tmp_path):
    process = subprocess.Popen(
        [sys.executable, "-m", "sb3_sca", *arguments, "--out", "out"],
        cwd=tmp_path,
        env=os.environ | {"FORCE_COLOR": "1", "TTY_INTERACTIVE": "1", "TERM": "xterm"},
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell job ignores SIGINT
    )
    output = b""
    while b"0:00:02" not in output and process.poll() is None:  # a progress bar's elapsed time
        output += process.stderr.read1()
    os.killpg(process.pid, signal.SIGINT)  # a terminal signals the whole process group
    assert b"Traceback" not in process.communicate(timeout=60)[1]  # returns once every worker has closed the pipe
    assert process.returncode == 130
    assert not list(tmp_path.rglob("*.part"))
