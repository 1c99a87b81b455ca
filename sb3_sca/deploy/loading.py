"""Turn a user's ``critic`` argument into a critic."""

from base64 import b64decode
from pathlib import Path
from typing import Any

from sb3_sca.config.registry import plant_names
from sb3_sca.config.tasks import TaskLike
from sb3_sca.critic.critic import Critic
from sb3_sca.critic.storage import from_bytes, load_critic
from sb3_sca.utils.saved_models import read_model_data

CriticLike = Critic | bytes | TaskLike
EMBEDDED_CRITIC_KEY = "sca_critic_file"  # the attribute in which a saved SB3 model holds its critic
_POLICY_ATTRIBUTES = {"policy_class", "policy_kwargs", "observation_space", "action_space", "use_sde", "sca_view"}


def is_critic_file(source: object) -> bool:
    """A path names a critic file or a saved model, unless it is a YAML file, or a bare word that no file has."""
    if not isinstance(source, str | Path):
        return False
    path = Path(source)
    if str(source) in plant_names():
        return path.is_file()
    return path.suffix.lower() not in (".yml", ".yaml") and bool(
        path.suffix or len(path.parts) > 1 or path.is_file() or Path(f"{path}.zip").is_file()
    )


def find_saved_model(source: object) -> Path | None:
    """Return the archive that ``source`` names as a saved model: ``NAME.zip``, or ``NAME`` as SB3 abbreviates that.

    Loading a model unpickles it, so a file's content never makes it one.
    """
    if not is_critic_file(source):
        return None
    path = Path(str(source))
    if not path.is_file() and path.suffix.lower() != ".sca":
        path = Path(f"{path}.zip")
    if path.suffix.lower() != ".zip" or not path.is_file():
        return None
    with path.open("rb") as stream:
        is_safetensors = stream.read(9).endswith(b"\0{")  # a critic file can have any suffix
    return None if is_safetensors else path


def _read_embedded_critic(path: Path, data: dict[str, Any]) -> Critic:
    if not isinstance(data.get(EMBEDDED_CRITIC_KEY), str):
        raise ValueError(f"{path} is neither a critic file nor a saved SB3 model with a structured policy.")
    return from_bytes(b64decode(data[EMBEDDED_CRITIC_KEY]), f"The critic in {path}", path.parent)


def _load_deployed_model(path: Path) -> Critic:
    """Return a saved model's critic with its correction and its actor. Only ``_POLICY_ATTRIBUTES`` are unpickled."""
    serialized = read_model_data(path)
    critic = _read_embedded_critic(path, serialized)
    from stable_baselines3.common.save_util import load_from_zip_file  # a critic file needs no torch

    skipped = dict.fromkeys(serialized.keys() - _POLICY_ATTRIBUTES)
    data, parameters, _ = load_from_zip_file(path, custom_objects=skipped, device="cpu")
    if data is None or "policy" not in parameters:
        raise ValueError(f"{path} is corrupt: it has no policy.pth.")
    settings = data["policy_kwargs"] | {"critic": critic, "view": data.get("sca_view")}
    if data["use_sde"]:
        settings["use_sde"] = True
    policy = data["policy_class"](data["observation_space"], data["action_space"], lambda _: 0.0, **settings)
    policy.load_state_dict(parameters["policy"])
    return policy.to_deployable_critic()


def load_fitted_critic(source: CriticLike) -> Critic:
    """Return the critic as it was fitted, without what any training added. This unpickles no saved model."""
    if path := find_saved_model(source):
        return _read_embedded_critic(path, read_model_data(path))
    critic = resolve_critic(source)
    return critic.fitted or critic


def resolve_critic(source: CriticLike) -> Critic:
    """Accept a critic, a critic file or its bytes, a saved SB3 model, or a task (a name, a file or its contents)."""
    if isinstance(source, Critic):
        return source
    if isinstance(source, bytes):
        return from_bytes(source)
    if path := find_saved_model(source):
        return _load_deployed_model(path)
    if is_critic_file(source):
        return load_critic(str(source))
    from sb3_sca.offline.cache import cached_fit  # a deployed controller never needs it

    return cached_fit(source)
