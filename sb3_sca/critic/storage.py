"""The critic file: safetensors, with JSON metadata and a checksum. Reading one unpickles nothing."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from sb3_sca.config.env_kwargs import hash_files, relocate_files, require_no_imports, resolve_paths
from sb3_sca.config.registry import add_plant
from sb3_sca.config.setters import require_imported_setter
from sb3_sca.config.tasks import Task
from sb3_sca.critic.critic import Critic
from sb3_sca.critic.shape import CriticArchitecture
from sb3_sca.models.compiled.plant_model import PlantModel
from sb3_sca.models.gym.env_model import EnvMetadata, EnvModel
from sb3_sca.models.matching import probe_model
from sb3_sca.models.model import Model
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.files import write_atomically
from sb3_sca.utils.onnx_model import OnnxModel

FORMAT_VERSION = 2
_GRAPH_TENSOR = "graph"  # the name of the tensor that holds a network's ONNX graph, as bytes
_METADATA_KEY = "sb3-sca"
_LEGACY_PAPER_PLANT = "quadrotor-paper-0.2"  # in format 1, that plant's actions start at zero thrust
_BLANK_CHECKSUM = b"0" * 64
_CHECKSUM_FIELD = b'\\"sha256\\": \\"'  # as it is escaped inside the header's JSON string


def _split_checksum(content: bytes) -> tuple[bytes, bytes]:
    """Return the bytes before and after the checksum."""
    start = content.index(_CHECKSUM_FIELD) + len(_CHECKSUM_FIELD)
    return content[:start], content[start + len(_BLANK_CHECKSUM) :]


def _add_checksum(content: bytes) -> bytes:
    """Fill in the SHA-256 of the whole file, taken with the checksum itself blank."""
    before, after = _split_checksum(content)
    return before + hashlib.sha256(before + _BLANK_CHECKSUM + after).hexdigest().encode() + after


def to_bytes(critic: Critic) -> bytes:
    """Return the content of a critic file. Its ``probe`` tensors let a reader detect changed model equations."""
    if critic.fitted:
        raise ValueError("A critic file can't hold what training added. Save the SB3 model, which Controller loads.")
    model = critic.model
    states = model.typical_states()[:8]
    env_metadata, networks = model.get_stored_data()
    tensors = {
        f"{part}.{name}": array
        for part, network in ({"critic": critic.network, "actor": critic.actor} | networks).items()
        if network is not None
        for name, array in (network.weights | {_GRAPH_TENSOR: np.frombuffer(network.graph, np.uint8)}).items()
    }
    tensors |= {"probe.states": states, "probe.results": np.ascontiguousarray(probe_model(model, states))}
    task = model.get_resolved_task().model_dump(mode="json")
    task["env_kwargs"] = resolve_paths(task["env_kwargs"])
    description = {
        "sha256": _BLANK_CHECKSUM.decode(),
        "version": FORMAT_VERSION,
        "task": task,
        "files": hash_files(task["env_kwargs"]),
        "env": env_metadata,
        "shape": critic.shape and critic.shape.model_dump(),
        "improve": critic.improve,
        "adapts": critic.adapts,
        "plan": critic.plan,
        "report": critic.report,
    }
    return _add_checksum(safetensors.numpy.save(tensors, {_METADATA_KEY: json.dumps(description)}))


def _read_description(content: bytes, name: str) -> dict[str, Any]:
    if not content:
        raise ValueError(f"{name} is empty, so it isn't a critic file.")
    if content.startswith(b"PK\3\4"):
        raise ValueError(
            f"{name} is a zip archive, not a critic file. If it is a saved SB3 model that you trust, give it the "
            "suffix .zip and open it with Controller.load, which unpickles it."
        )
    try:
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        description = json.loads(header["__metadata__"][_METADATA_KEY])
        is_newer = description["version"] > FORMAT_VERSION
        is_intact = _add_checksum(content) == content
    except ValueError, KeyError, TypeError, RecursionError:
        raise ValueError(f"{name} isn't an sb3-sca critic file, or its header is truncated or damaged.") from None
    if is_newer:
        raise ValueError(
            f"{name} has format version {description['version']}, newer than the {FORMAT_VERSION} that this "
            "sb3-sca reads. Upgrade sb3-sca."
        )
    if not is_intact:
        raise ValueError(f"{name} fails its checksum: it is truncated or has been altered. Restore it or fit again.")
    return description


def _has_external_data(message: Any) -> bool:
    """Return whether any tensor in an ONNX protobuf ``message`` is stored in another file."""
    for field, value in message.ListFields():
        if field.name == "external_data":
            return True
        if field.message_type and any(map(_has_external_data, value if isinstance(value, Sequence) else [value])):
            return True
    return False


def _read_graph(tensor: Array) -> bytes:
    graph = tensor.tobytes()
    if b"location" in graph:  # the key that external data needs; other graphs don't need the import of onnx
        import onnx

        if _has_external_data(onnx.load_model_from_string(graph)):
            raise ValueError("One of its ONNX graphs has external data, and a critic file must be self-contained.")
    return graph


def _read_networks(description: dict[str, Any], tensors: dict[str, Array]) -> dict[str, OnnxModel]:
    parts: dict[str, dict[str, Array]] = {}
    for key, array in tensors.items():
        part, _, name = key.partition(".")
        parts.setdefault(part, {})[name] = array
    if description["version"] == 1:
        from sb3_sca.critic.modules import export_format_1_graphs  # imports torch

        return export_format_1_graphs(description, parts)
    return {
        part: OnnxModel(_read_graph(weights.pop(_GRAPH_TENSOR)), weights)
        for part, weights in parts.items()
        if _GRAPH_TENSOR in weights
    }


def _build_critic(description: dict[str, Any], networks: dict[str, OnnxModel], directory: Path) -> Critic:
    task = Task.parse(description["task"])
    env_metadata = description["env"]
    if task.env_kwargs:
        task = task.replace(env_kwargs=relocate_files(task.env_kwargs, description.get("files", {}), directory))
        require_no_imports(task.env_kwargs)
    if task.setter:
        require_imported_setter(task.setter)
    if task.plant == _LEGACY_PAPER_PLANT or (task.plant == "quadrotor-paper" and description["version"] == 1):
        from sb3_sca.plants.quadrotor.paper import PLANT

        add_plant(replace(PLANT, name=_LEGACY_PAPER_PLANT))
        task = task.replace(plant=_LEGACY_PAPER_PLANT)
    if env_metadata:
        model: Model = EnvModel(
            task, EnvMetadata.parse(env_metadata), networks.get("dynamics"), networks.get("observer")
        )
    else:
        model = PlantModel(task)
    shape = description["shape"] and CriticArchitecture.parse(description["shape"])
    options = {name: description[name] for name in ("report", "improve", "adapts", "plan") if name in description}
    return Critic(model, networks["critic"], shape, actor=networks.get("actor"), **options)


def _matches_probe(model: Model, states: Array, expected: Array) -> bool:
    """Return whether ``model`` gives the results at ``states`` that were stored with the critic."""
    actual = probe_model(model, states.copy()) if states.shape[1] == model.n_state else np.empty(0)
    tolerance = 1e-6 * np.abs(expected).max()
    return actual.shape == expected.shape and np.allclose(actual, expected, rtol=1e-3, atol=tolerance)


def from_bytes(content: bytes, name: str = "The stored critic", directory: Path = Path()) -> Critic:
    """Return the critic in ``content``. Error messages call it ``name``.

    :param directory: The file's directory, which is searched for the files that its ``env_kwargs`` name.
    """
    description = _read_description(content, name)
    try:
        tensors = safetensors.numpy.load(content)
        probe_states = tensors.pop("probe.states")
        probe_results = tensors.pop("probe.results")
        critic = _build_critic(description, _read_networks(description, tensors), directory.resolve())
        is_same_model = _matches_probe(critic.model, probe_states, probe_results)
        if not is_same_model and not description["env"]:
            critic.model = PlantModel(critic.model.task, refine=False)  # 0.2.0 added no substeps for stiff plants
            is_same_model = _matches_probe(critic.model, probe_states, probe_results)
    except Exception as error:  # an env's constructor, safetensors and ONNX Runtime raise different types
        raise ValueError(f"{name} can't be loaded. {error}") from error
    if not is_same_model:
        raise ValueError(
            f"{name} was fitted for other equations than {critic.model.task.name!r} has now. Fit it again."
        )
    return critic


def save_critic(critic: Critic, path: str | Path) -> None:
    """Write ``critic`` to ``path`` atomically."""
    write_atomically(path, to_bytes(critic))


def load_critic(path: str | Path) -> Critic:
    """Read a critic file. Raise ValueError if it is damaged, or was fitted for different model equations."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no critic file {str(path)!r}. Make one with `sb3-sca fit TASK --out FILE`.")
    return from_bytes(Path(path).read_bytes(), str(path), Path(path).parent)
