"""Find, verify and open saved SB3 models. Only ``load_model`` unpickles, so its file must be trusted."""

import json
import zipfile
from importlib import import_module
from pathlib import Path
from typing import IO, Any

_ALGORITHM_PACKAGES = {"TD3": "stable_baselines3", "SAC": "stable_baselines3", "TQC": "sb3_contrib"}
# A saved attribute that identifies each algorithm. TQC comes first, since it also has SAC's.
_ALGORITHM_BY_ATTRIBUTE = {"top_quantiles_to_drop_per_net": "TQC", "target_entropy": "SAC", "policy_delay": "TD3"}


def find_model_path(name: str | Path) -> Path:
    for path in (Path(name), Path(f"{name}.zip")):
        if path.is_file():
            return path
    raise FileNotFoundError(f"There is no trained model {str(name)!r}.")


def verify_archive(source: str | Path | IO[bytes]) -> None:
    """Raise a ``ValueError`` unless ``source`` is a complete zip archive in which every member has the right CRC.

    SB3 omits this check: torch seeks within a member, which disables ``zipfile``'s own.
    """
    try:
        with zipfile.ZipFile(source) as archive:
            if all(member.header_offset for member in archive.infolist()):  # zipfile found a nested .pth archive
                raise zipfile.BadZipFile("its central directory is missing")
            corrupt_member = archive.testzip()
    except FileNotFoundError, PermissionError:
        raise
    except Exception as error:  # zipfile and each decompressor have their own exception types
        raise ValueError(f"{source} isn't a saved SB3 model, or it is truncated or corrupt: {error}.") from None
    if corrupt_member is not None:
        raise ValueError(f"{source} is corrupt: {corrupt_member} fails its CRC check. Restore it from a backup.")


def read_model_data(path: Path) -> dict[str, Any]:
    """Verify a saved model and return its attributes. Pickled attributes stay in SB3's serialized form."""
    if path.suffix.lower() == ".sca":  # callers go on to unpickle the file
        raise ValueError(f"{path} is named as a critic file, but a saved SB3 model (.zip) is expected here.")
    verify_archive(path)
    with zipfile.ZipFile(path) as archive:
        try:
            data = json.loads(archive.read("data"))
        except KeyError, ValueError, RecursionError:
            data = None
    if not isinstance(data, dict):
        raise ValueError(f"{path} isn't a saved SB3 model: it has no valid `data` member.")
    return data


def load_model(name: str | Path) -> Any:
    """Load a TD3, SAC or TQC model, detecting its algorithm from the saved attributes."""
    path = find_model_path(name)
    data = read_model_data(path)
    for attribute, algorithm in _ALGORITHM_BY_ATTRIBUTE.items():
        if attribute in data:
            load = getattr(import_module(_ALGORITHM_PACKAGES[algorithm]), algorithm).load
            return load(path, device="cpu", buffer_size=1, seed=None)  # a seed would reset the global generators
    raise ValueError(f"{path} isn't a TD3, SAC or TQC model.")
