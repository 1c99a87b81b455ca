"""Find an agent's files: the saved model, its rl-zoo settings and any VecNormalize statistics."""

import base64
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from sb3_sca.offline.agents.unpickling import explain_errors, unpickle_data
from sb3_sca.utils.saved_models import read_model_data

BEST_MODEL_NAME = "best_model.zip"
_HUB_METRICS_NAME = "train_eval_metrics.zip"
_HEADER_SIZE = 2**18  # [bytes] of a pickle that are searched for VecNormalize's name or attributes


class _ZooLoader(yaml.SafeLoader):
    """rl-zoo writes its settings as a tagged OrderedDict. Other tagged objects are read as plain data, never built."""


def _construct_untagged(loader: yaml.SafeLoader, tag: str, node: Any) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return tag.removeprefix("name:")
    if isinstance(node, yaml.MappingNode):
        return loader.construct_mapping(node, deep=True)
    items = loader.construct_sequence(node, deep=True)
    return dict(*items) if tag.endswith("OrderedDict") else items


_ZooLoader.add_multi_constructor("tag:yaml.org,2002:python/", _construct_untagged)


class ZooRun(NamedTuple):
    model: Path
    data: dict[str, Any]  # the model's attributes, with pickled ones still encoded
    config: dict[str, Any]  # rl-zoo's hyperparameters
    arguments: dict[str, Any]  # rl-zoo's command line
    config_directory: Path | None

    @property
    def env_kwargs(self) -> dict[str, Any]:
        with explain_errors(f"env_kwargs in {self.config_directory} must be a mapping"):
            env_kwargs = (self.config.get("env_kwargs") or {}) | (self.arguments.get("env_kwargs") or {})
        return {name: value for name, value in env_kwargs.items() if name != "render_mode"}

    @property
    def files(self) -> list[Path]:
        """Every file that can affect how the agent runs."""
        settings = sorted(self.config_directory.glob("*.yml")) if self.config_directory else []
        return [self.model, *settings, *self.find_statistics_files()]

    def find_statistics_files(self) -> list[Path]:
        """Return the VecNormalize files beside the model under any name, and .pkl files one directory up or down."""
        directory = self.model.absolute().parent
        paths = {*directory.glob("*"), *directory.glob("*/*.pkl"), *directory.parent.glob("*.pkl")}
        return sorted(filter(_is_statistics_file, paths))

    def read_attribute(self, name: str, unpickle: Any = unpickle_data) -> Any:
        """Return the model's attribute `name`, or None if it wasn't saved."""
        value = self.data.get(name)
        if not isinstance(value, dict) or ":serialized:" not in value:
            return value
        with explain_errors(f"{name} in {self.model} can't be read"):
            return unpickle(base64.b64decode(value[":serialized:"]))


def _is_statistics_file(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with path.open("rb") as stream:
            header = stream.read(_HEADER_SIZE) if stream.read(1) == b"\x80" else b""  # pickle's PROTO opcode
    except OSError:
        return False
    return b"VecNormalize" in header or b"ret_rms" in header


def _find_model(path: Path) -> Path:
    if path.is_dir():
        archives = [archive for archive in path.glob("*.zip") if archive.name != _HUB_METRICS_NAME]
        final = [model for model in archives if model.name != BEST_MODEL_NAME and not model.stem.endswith("_steps")]
        models = final or list(path.glob(BEST_MODEL_NAME))
        if len(models) == 1:
            return models[0]
        if not Path(f"{path}.zip").is_file():
            names = ", ".join(sorted(child.name for child in path.iterdir())[:12]) or "nothing"
            raise ValueError(f"{path} must hold one saved model, but holds: {names}. Give the path of the .zip.")
    for candidate in (path, Path(f"{path}.zip")):
        if candidate.is_file():
            return candidate
    raise FileNotFoundError(f"There is no agent {str(path)!r}. Give an rl-zoo run's directory, or an SB3 .zip.")


def _find_config_directory(model: Path) -> Path | None:
    """rl-zoo saves its settings in a subdirectory that is named after the env, and beside the model on the hub."""
    if (model.with_suffix("") / "config.yml").is_file():
        return model.with_suffix("")
    for pattern in ("args.yml", "*/args.yml"):
        directories = [path.parent for path in model.parent.glob(pattern) if path.with_name("config.yml").is_file()]
        # A subdirectory that holds a model of its own is another run.
        directories = [path for path in directories if path == model.parent or not any(path.glob("*.zip"))]
        if len(directories) > 1:
            names = ", ".join(sorted(map(str, directories)))
            raise ValueError(f"The rl-zoo settings of {model} are ambiguous: {names}. Keep one run in each directory.")
        if directories:
            return directories[0]
    return None


def _read_settings(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    with explain_errors(f"{path} isn't rl-zoo's YAML"):
        return dict(yaml.load(path.read_bytes(), _ZooLoader) or {})


def read_model(model: Path) -> ZooRun:
    """Return the saved model, without any rl-zoo settings."""
    return ZooRun(model, read_model_data(model), {}, {}, None)


def find_run(agent: str | Path) -> ZooRun:
    """Accept a run's directory or the path of a saved model, with or without `.zip`."""
    run = read_model(_find_model(Path(agent)))
    directory = _find_config_directory(run.model)
    if directory is None:
        return run
    config = _read_settings(directory / "config.yml")
    return run._replace(config=config, arguments=_read_settings(directory / "args.yml"), config_directory=directory)
