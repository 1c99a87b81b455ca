"""The ``sb3-sca`` command."""

import os
import sys
import warnings

from sb3_sca.cli.commands import app


def main() -> None:
    for stream in (sys.stdout, sys.stderr):  # on Windows, redirected output can't encode Greek letters
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # fastest for small networks; parallel jobs use the other cores
    warnings.formatwarning = lambda message, *_: f"Warning: {message}\n"
    try:
        app()
    except (ValueError, OSError) as error:
        sys.exit(f"Error: {error}")
