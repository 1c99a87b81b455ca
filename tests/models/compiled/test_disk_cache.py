import importlib
import sys

import numba
import pytest

CALLEE = """
from sb3_sca.utils.compiling import kernel
from constants_for_cache import OFFSET

@kernel
def inner(x):
    return {} * x + OFFSET
"""
CALLER = """
from sb3_sca.utils.compiling import kernel
from callee_for_cache import inner

@kernel
def outer(x):
    return inner(x)
"""


@pytest.fixture
def load_kernel(tmp_path, monkeypatch):
    """Return a function that writes three modules, reimports them, and returns the outermost kernel."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")

    def write_and_import(gain, offset):
        for name, source in {
            "constants": f"OFFSET = {offset}",
            "callee": CALLEE.format(gain),
            "caller": CALLER,
        }.items():
            (tmp_path / f"{name}_for_cache.py").write_text(source)
            sys.modules.pop(f"{name}_for_cache", None)
        importlib.invalidate_caches()
        return importlib.import_module("caller_for_cache").outer

    return write_and_import


def test_edits_to_other_files_invalidate_a_cached_kernel(load_kernel):
    assert load_kernel(2, 0)(1) == 2
    reloaded = load_kernel(2, 0)
    assert reloaded(1) == 2
    assert sum(reloaded.stats.cache_hits.values()) == 1
    assert load_kernel(3, 0)(1) == 3
    assert load_kernel(3, 10)(1) == 13


def test_kernels_run_without_a_writable_cache_directory(load_kernel, tmp_path, monkeypatch):
    (tmp_path / "__pycache__").touch()  # unlike permissions, a file of that name also blocks root
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "__pycache__"))
    assert load_kernel(2, 1)(1) == 3
