"""Keep MuJoCo's messages about this package's private env copies out of the console and ``MUJOCO_LOG.TXT``."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_LOCK = threading.RLock()  # MuJoCo's log configuration is global


@contextmanager
def suppress_mujoco_log() -> Iterator[None]:
    """Disable MuJoCo's default log handler, if MuJoCo has been imported. Errors are still raised."""
    if (mujoco := sys.modules.get("mujoco")) is None:
        yield
        return
    with _LOCK:
        previous = mujoco.MjLogConfig.get()
        silent = mujoco.MjLogConfig.get()
        silent.logto_console = False
        silent.logto_file = False
        silent.set()
        try:
            yield
        finally:
            previous.set()
