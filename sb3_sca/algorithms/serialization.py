"""What a saved structured model needs beyond SB3's own archive: an atomic write and an integrity check."""

import io
import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

from torch import Tensor

from sb3_sca.utils.files import write_atomically


class CorruptModelError(RuntimeError, ValueError):
    """SB3's ``load`` takes a plain ``ValueError`` for an old optimizer format, but lets a ``RuntimeError`` through."""


def compute_checksum(state: Any, checksum: int = 0) -> int:
    """Return the CRC-32 of all tensors in nested state dicts."""
    if isinstance(state, Tensor):
        return zlib.crc32(state.detach().cpu().numpy().tobytes(), checksum)
    for key in sorted(state, key=str) if isinstance(state, dict) else ():
        checksum = compute_checksum(state[key], checksum)
    return checksum


def write_archive(archive: io.BytesIO, extra_data: dict[str, Any], path: Any) -> None:
    """Write SB3's ``archive`` to a stream or a path, with ``extra_data`` added to the model's attributes."""
    output = io.BytesIO()
    with zipfile.ZipFile(archive) as source, zipfile.ZipFile(output, "w") as target:
        for name in source.namelist():
            content = source.read(name)
            if name == "data":
                content = json.dumps(json.loads(content) | extra_data, indent=4).encode()
            target.writestr(name, content)
    if isinstance(path, io.IOBase):
        path.write(output.getvalue())
    else:
        write_atomically(path if Path(path).suffix else f"{path}.zip", output.getvalue())
