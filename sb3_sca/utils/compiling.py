"""Numba decorators for the package's kernels, which are cached on disk and release the GIL."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, wraps
from typing import Any

from numba import njit
from numba.core import caching, sigutils
from numba.core.ccallback import CFunc
from numba.core.runtime import rtsys
from numba.cpython import hashing  # noqa: F401  (it defines symbols that cached code may link to)

from sb3_sca.utils.closure_capture import hash_code


class _ReadOnlyLocator(caching.InTreeCacheLocator):
    """Used when no cache directory is writable: read what was cached at installation, and compile the rest."""

    def ensure_cache_path(self) -> None:
        pass


class _CacheImplementation(caching.CompileResultCacheImpl):
    _locator_classes = (*caching.CacheImpl._locator_classes, _ReadOnlyLocator)


class _DiskCache(caching.FunctionCache):
    """A cache that is also invalidated by edits to callees and constants in other files, unlike Numba's."""

    _impl_class = _CacheImplementation

    @cached_property
    def _digest(self) -> str:
        return hash_code(self._py_func)

    def _index_key(self, signature: Any, codegen: Any) -> tuple[Any, ...]:
        return signature, codegen.magic_tuple(), self._digest

    def load_overload(self, signature: Any, context: Any) -> Any:
        # The base method first imports its whole compiler, and SciPy: a third of the time to load a controller.
        rtsys.initialize(context)
        with suppress(OSError):
            return self._load_overload(signature, context)

    def save_overload(self, signature: Any, result: Any) -> None:
        if not result.library.has_dynamic_globals:  # such as the address of a large table
            with suppress(OSError):
                super().save_overload(signature, result)


def kernel(function: Callable[..., Any]) -> Any:
    """``numba.njit`` with the disk cache above. Division by zero gives infinity or NaN, as in NumPy."""
    compiled = njit(nogil=True, error_model="numpy")(function)
    compiled._cache = _DiskCache(function)
    return compiled


def compile_c_function(function: Callable[..., Any], signature: Any, digest: str) -> Any:
    """Compile ``function`` to a C callback with an ``address``. ``digest`` must hash everything that it reads."""
    compiled = CFunc(function, sigutils.normalize_signature(signature), {}, {"error_model": "numpy"})
    compiled._cache = _DiskCache(function)
    compiled._cache._digest = digest
    compiled.compile()
    return compiled


def interruptible(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a kernel that returns arrays to Python.

    Numba turns a Ctrl-C that arrives during such a kernel into a SystemError, on which rl-zoo wouldn't save its model.
    """

    @wraps(compiled, updated=())
    def run_kernel(*args: Any, **kwargs: Any) -> Any:
        try:
            return compiled(*args, **kwargs)
        except SystemError as error:
            cause: BaseException = error
            while cause.__cause__ is not None:
                cause = cause.__cause__
            raise cause from None

    return run_kernel
