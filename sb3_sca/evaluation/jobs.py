"""Cached parallel jobs. A job returns its files as bytes and the caller writes them, so workers need no shared disk."""

import hashlib
import json
import tempfile
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
from gymnasium.envs.registration import EnvSpec
from joblib import Parallel, delayed

from sb3_sca.utils.determinism import run_deterministically
from sb3_sca.utils.files import write_atomically
from sb3_sca.utils.progress import show_progress

_GLOBAL_RNG_LOCK = threading.Lock()  # SB3 uses the global random generators, which a Dask worker's threads share


class Job(NamedTuple):
    name: str
    key: str  # a digest of everything that the result depends on
    suffix: str
    compute: Callable[[Path], bytes]  # takes a directory for TensorBoard logs, and returns the result file's content

    def get_result_path(self, output_directory: Path) -> Path:
        return output_directory / "cache" / f"{self.name}-{self.key}{self.suffix}"


def compute_digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, default=repr).encode()).hexdigest()[:12]


def _execute_job(index: int, job: Job, env_spec: EnvSpec | None) -> tuple[int, bytes | str, dict[str, bytes]]:
    """Return ``index``, the result or else a traceback, and the log files by relative path."""
    if env_spec is not None:
        gymnasium.registry.setdefault(env_spec.id, env_spec)
    try:
        with _GLOBAL_RNG_LOCK, run_deterministically(0), tempfile.TemporaryDirectory() as log_directory:
            result = job.compute(Path(log_directory))
            log_paths = filter(Path.is_file, Path(log_directory).rglob("*"))
            return index, result, {str(path.relative_to(log_directory)): path.read_bytes() for path in log_paths}
    except Exception:  # the other jobs must still finish
        return index, traceback.format_exc(), {}


def run_jobs(description: str, jobs: list[Job], output_directory: Path, env_id: str | None = None) -> dict[str, str]:
    """Run the jobs without a cached result on joblib's current backend. Return the tracebacks of failed jobs by name.

    :param env_id: An env to register in the workers.
    """
    pending = [job for job in jobs if not job.get_result_path(output_directory).exists()]
    failures: dict[str, str] = {}
    if not pending:
        return failures
    env_spec = gymnasium.registry.get(env_id or "")
    with show_progress(description, len(pending), show=True) as advance:
        calls = (delayed(_execute_job)(index, job, env_spec) for index, job in enumerate(pending))
        for index, result, log_files in Parallel(-1, return_as="generator_unordered", batch_size=1)(calls):
            for name, content in log_files.items():  # a fixed file name, so that a repeated job replaces its events
                write_atomically((output_directory / "tensorboard" / name).with_name("events.out.tfevents.0"), content)
            if isinstance(result, str):
                failures[pending[index].name] = result
            else:
                write_atomically(pending[index].get_result_path(output_directory), result)
            advance()
    return failures


def raise_failures(failures: dict[str, str]) -> None:
    if failures:
        name, trace = next(iter(failures.items()))
        raise ValueError(
            f"{len(failures)} run(s) failed: {', '.join(failures)}. The other results are cached, and running the "
            f"command again retries only the failed runs. {name} ended with:\n{trace}"
        )
