"""Tasks: which plant, which conditions, and how to fit them."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, JsonValue, NonNegativeFloat, PositiveFloat, field_validator, model_validator

from sb3_sca.config.conditions import MAX_CONDITIONS, Scale, Source, require_ordered
from sb3_sca.config.env_kwargs import EnvKwargs, resolve_paths, to_json_value
from sb3_sca.config.fit_settings import FitSettings
from sb3_sca.config.log_layout import LogLayout
from sb3_sca.config.registry import plant_names
from sb3_sca.config.schedules import as_schedule
from sb3_sca.config.setters import SETTER_PATTERN
from sb3_sca.config.task_files import read_yaml
from sb3_sca.config.tracking import Tracking
from sb3_sca.utils.settings import Settings, match_name

MAX_DELAY = 32  # steps
Noise = NonNegativeFloat | list[NonNegativeFloat]


class Range(Settings):
    """A condition's range. ``[low, high]`` alone is short for ``{range: [low, high]}``."""

    range: tuple[float, float]
    scale: Scale | None = None
    source: Source | None = None
    unit: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_pair(cls, data: Any) -> Any:
        return {"range": data} if isinstance(data, list | tuple) else data

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        require_ordered("The range", *self.range)
        return self


class Task(Settings):
    """What a task file holds. A setting that is omitted takes the plant's or the env's default."""

    plant: str | None = None
    env: str | None = None
    agent: str | None = None
    env_kwargs: EnvKwargs = Field(default_factory=dict)
    setter: str | None = Field(default=None, pattern=SETTER_PATTERN)
    conditions: Annotated[dict[str, Range], Field(max_length=MAX_CONDITIONS)] | None = None
    parameters: dict[str, float] = Field(default_factory=dict)
    sensor_noise: Noise | None = None
    process_noise: Noise = 0.0
    dt: PositiveFloat | None = None
    action_delay: Annotated[int, Field(ge=0, le=MAX_DELAY)] = 0
    schedule: str | dict[str, JsonValue] | None = None
    discount: Annotated[float, Field(gt=0, lt=1)] = 0.99
    limits: dict[str, float] = Field(default_factory=dict)
    tracking: Tracking = Tracking()
    fit: FitSettings = FitSettings()
    log: LogLayout | None = None

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if (self.plant is None) == (self.env is None):
            raise ValueError("A task names either a `plant` or an `env`.")
        if self.env is None and (self.env_kwargs or self.setter or self.fit.teachers or self.agent):
            raise ValueError("`setter`, `env_kwargs`, `agent` and `teachers` are for envs. A plant takes `parameters`.")
        if self.agent and self.fit.teachers:
            raise ValueError("Give either an `agent` or `teachers`.")
        if self.env is not None:
            if self.limits or self.tracking != Tracking():
                raise ValueError("`limits` and `tracking` are for plants. An env keeps any goal in its observation.")
            if ":" in self.env:
                raise ValueError(
                    f"The env id {self.env!r} names a module. Import that yourself, and give the id alone."
                )
            if self.conditions is None:
                raise ValueError(f"Say what changes in {self.env}, as `conditions: {{name: [low, high]}}`.")
            if self.sensor_noise is not None or self.process_noise or self.action_delay or self.dt:
                raise ValueError(
                    "Noise, delay and `dt` are for plants. An env's noise is measured from its transitions."
                )
        return self

    @field_validator("agent", mode="before")
    @classmethod
    def _convert_path(cls, agent: Any) -> Any:
        return str(agent) if isinstance(agent, Path) else agent

    @field_validator("env_kwargs")
    @classmethod
    def _convert_env_kwargs(cls, env_kwargs: EnvKwargs) -> EnvKwargs:
        return to_json_value(env_kwargs)

    @field_validator("schedule")
    @classmethod
    def _check_schedule(cls, spec: Any) -> Any:
        if spec is not None:
            as_schedule(spec)
        return spec

    @property
    def name(self) -> str:
        return str(self.plant or self.env)

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with ``changes``."""
        return self.parse({**self.model_dump(exclude_unset=True), **changes})


TaskLike = Task | str | Path | Mapping[str, Any]


def _resolve_paths(task: Task, directory: Path) -> Task:
    """Resolve the paths in a task file against its ``directory``."""
    changes: dict[str, Any] = {}
    if task.agent:
        changes["agent"] = str(directory / os.path.expanduser(task.agent))
    if task.env_kwargs:
        changes["env_kwargs"] = resolve_paths(task.env_kwargs, directory)
    if task.fit.teachers:
        teachers = [
            teacher.model_copy(update={"model": str(directory / os.path.expanduser(teacher.model))})
            for teacher in task.fit.teachers
        ]
        changes["fit"] = task.fit.model_copy(update={"teachers": teachers})
    return task.model_copy(update=changes)


def load_task(source: TaskLike) -> Task:
    """Accept a task, a registered plant's name, the path of a YAML task file, or such a file's contents."""
    if isinstance(source, Task):
        return source
    if isinstance(source, Mapping):
        return Task.parse(dict(source))
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"A task must be a Task, a plant's name, a path or a mapping, not {source!r:.60}.")
    path = Path(source)
    if str(source) in plant_names() or not (path.suffix or path.is_file()):
        return Task(plant=match_name("sb3-sca", "task", str(source), plant_names()))
    data = read_yaml(path)
    try:
        return _resolve_paths(Task.parse(data), path.parent)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
