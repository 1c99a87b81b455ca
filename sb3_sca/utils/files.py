"""Atomic file writes, and checks that keep a command from overwriting inputs or other results."""

import hashlib
import json
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from platformdirs import user_cache_path

FIT_BYTES = 2 * 2**20  # the free space that a fit needs: about the size of a large critic file
# Maps each result's file name to "owner:SHA-256", or to "owner" while a command is still writing it.
_MANIFEST_NAME = ".sb3-sca.json"


def get_cache_directory() -> Path:
    return Path(os.environ.get("SB3_SCA_CACHE") or user_cache_path("sb3-sca"))


def _resolve_output(path: str | Path) -> Path:
    """Return the file that a write to ``path`` replaces, and create its directory."""
    with suppress(FileNotFoundError):
        mode = Path(path).stat().st_mode
        if stat.S_ISDIR(mode):
            raise IsADirectoryError(f"{path} is a directory. Give the name of a file.")
        if not stat.S_ISREG(mode):
            raise OSError(f"{path} isn't a regular file. Give the name of a file.")
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    return target


def write_atomically(path: str | Path, content: bytes) -> None:
    """Replace ``path`` with ``content``, or leave it as it was if the write fails or is killed."""
    target = _resolve_output(path)
    temporary_path = target.with_name(f".{uuid4().hex}.part")
    try:
        with temporary_path.open("xb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        with suppress(OSError):  # there may be no target yet, or no modes on this file system
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def write_with_fallback(path: Path, content: bytes) -> None:
    """Write the result of long work. If that fails, write it elsewhere, and raise an ``OSError`` that says where."""
    try:
        write_atomically(path, content)
    except OSError as error:
        for get_directory in (get_cache_directory, tempfile.gettempdir, Path.cwd, Path.home):
            try:
                fallback_path = Path(get_directory(), f"recovered-{uuid4().hex[:8]}-{path.name[-64:]}")
                write_atomically(fallback_path, content)
            except OSError, RuntimeError:
                continue
            raise OSError(f"Writing {path} failed: {error}. Its content is kept in {fallback_path}.") from None
        raise OSError(f"Writing {path} failed: {error}. No fallback directory is writable either.") from None


def check_output_is_not_input(output: Path, *inputs: str | Path | None) -> None:
    """Refuse to write over a file that the command reads, under any spelling or link."""
    for source in filter(None, inputs):
        if output.exists() and Path(source).exists() and output.samefile(source):
            raise ValueError(f"The output would replace the input {source}. Choose another --out.")


def hash_file(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _read_manifest(output_directory: Path) -> dict[str, str]:
    with suppress(FileNotFoundError, ValueError, TypeError):  # without a valid manifest, results have no known owner
        return dict(json.loads((output_directory / _MANIFEST_NAME).read_bytes()))
    return {}


def _update_manifest(output_directory: Path, entries: dict[str, str]) -> None:
    manifest = _read_manifest(output_directory) | entries
    write_atomically(output_directory / _MANIFEST_NAME, json.dumps(manifest).encode())


def _hash_results(output_directory: Path, names: tuple[str, ...]) -> dict[str, str]:
    return {name: hash_file(output_directory / name) for name in names if (output_directory / name).is_file()}


def check_output_directory(output_directory: Path, owner: str, overwrite: bool, *names: str) -> None:
    """Raise an error unless the files ``names`` can be written, and replacing them loses nothing.

    :param owner: What the results depend on, such as a task's digest. Without ``overwrite``, only the same owner's
        results may be replaced, and only if they haven't been edited since they were written.
    """
    for name in (*names, _MANIFEST_NAME):
        require_writable(output_directory / name)
    if overwrite:
        return
    manifest = _read_manifest(output_directory)
    for name, digest in _hash_results(output_directory, names).items():
        entry = str(manifest.get(name))
        if entry not in (owner, f"{owner}:{digest}"):
            problem = "was edited after it was written"
            if not entry.startswith(f"{owner}:"):
                problem = "holds the results of another task"
            raise ValueError(f"{output_directory / name} {problem}. Choose another --out, or pass --overwrite.")


def reserve_output_directory(
    output_directory: Path, owner: str, overwrite: bool, *names: str
) -> AbstractContextManager[None]:
    """Run ``check_output_directory``, and record ``owner`` for the files ``names``.

    Write the files inside the returned context. It records their hashes on exit, so that later edits are detected.
    """
    check_output_directory(output_directory, owner, overwrite, *names)
    previous_manifest = _read_manifest(output_directory)
    previous_digests = _hash_results(output_directory, names)
    _update_manifest(output_directory, dict.fromkeys(names, owner))  # so that a killed command can be repeated

    @contextmanager
    def record_digests() -> Iterator[None]:
        has_completed = False
        try:
            yield
            has_completed = True
        finally:
            entries = {}
            for name, digest in _hash_results(output_directory, names).items():
                is_written = has_completed or digest != previous_digests.get(name)
                entries[name] = f"{owner}:{digest}" if is_written else previous_manifest.get(name, "")
            with suppress(OSError):  # a full disk must not mask the command's result or error
                _update_manifest(output_directory, entries)

    return record_digests()


def require_writable(path: Path, byte_count: int = 1) -> None:
    """Fail now, rather than after long work, if ``byte_count`` bytes can't be written to ``path``."""
    directory = _resolve_output(path).parent
    try:
        with tempfile.TemporaryFile(dir=directory) as stream:
            stream.write(os.urandom(byte_count))  # a file system may compress zeros
            stream.flush()
            os.fsync(stream.fileno())
    except OSError as error:
        raise OSError(error.errno, f"A test write of {byte_count:,} B failed: {error.strerror}", str(path)) from None
