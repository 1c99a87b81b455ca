"""A hash of the package's source code, for the keys of cached results."""

import hashlib
from functools import cache
from pathlib import Path


@cache
def compute_package_digest() -> str:
    package = Path(__file__).parents[1]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(package.rglob("*.py")))).hexdigest()[:16]
