"""A finished fit survives a failed write, and an unwritable destination is refused before the fit."""

import errno
import os
import resource
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

from sb3_sca import FitFailed, fit, load_critic
from sb3_sca.cli.commands import app
from sb3_sca.offline.cache import cached_fit


def invoke_command(*arguments):
    CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def fill_during_fit(critic, tmp_path, monkeypatch):
    """Return a function that replaces the fit with one during which some directories run out of space."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SB3_SCA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temp"))
    open_path = Path.open

    def patch_fit(*full_directories, failure=None):
        def open_unless_full(path, mode="r", *args, **kwargs):
            if mode == "xb" and path.parent.name in full_directories:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return open_path(path, mode, *args, **kwargs)

        def fit_plant(*args):
            monkeypatch.setattr(Path, "open", open_unless_full)
            return replace(critic, report=critic.report | {"failure": failure})

        monkeypatch.setattr("sb3_sca.offline.fit.fit_plant", fit_plant)

    return patch_fit


@pytest.mark.parametrize("arguments", [("fit", "--out", "output/critic.sca"), ("run", "--out", "output")])
@pytest.mark.parametrize("failure", [None, "It crashed."])
def test_a_command_saves_its_critic_to_a_fallback_directory(
    fill_during_fit, critic, tmp_path, arguments, failure, recwarn
):
    fill_during_fit("output", "cache", failure=failure)
    with pytest.raises(FitFailed if failure else OSError, match="No space left on device") as raised:
        invoke_command(*arguments, "quadrotor")
    path = Path(str(raised.value).partition("kept in ")[2].removesuffix("."))
    assert path.parent == tmp_path / "temp"
    assert load_critic(path).fingerprint == critic.fingerprint


def test_a_fit_is_returned_if_the_cache_is_unusable(fill_during_fit, critic, tmp_path):
    fill_during_fit()
    (tmp_path / "cache").write_text("not a directory")
    with pytest.warns(UserWarning, match="isn't cached.*kept in"):
        assert cached_fit("quadrotor").fingerprint == critic.fingerprint


@pytest.mark.parametrize("command", ["fit", "run", "compare"])
def test_a_full_destination_is_refused_before_the_fit(command, tmp_path, monkeypatch):
    monkeypatch.setattr("sb3_sca.offline.fit.fit_plant", None)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=r"test write.*File too large"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (16_384, limits[1]))
            invoke_command(command, "pmsm", "--out", tmp_path / "output")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_an_invalid_destination_is_refused_before_the_fit(tmp_path, monkeypatch):
    monkeypatch.setattr("sb3_sca.offline.fit.fit_plant", None)
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "file").touch()
    for name, message in [("pipe", "regular file"), ("file/a.sca", "Not a directory"), ("a" * 300, "too long")]:
        with pytest.raises(OSError, match=message):
            fit("pmsm", keep=tmp_path / name)
