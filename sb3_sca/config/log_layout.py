"""The `log` section of a task: which columns of a log hold which signals."""

from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, NonNegativeFloat, field_validator, model_validator

from sb3_sca.config.conditions import require_ordered
from sb3_sca.utils.settings import Settings


class Channel(Settings):
    """Some columns of a log. A name or a list of names alone is short for ``{columns: ...}``."""

    model_config = ConfigDict(coerce_numbers_to_str=True)  # a log with no header numbers its columns from 1

    columns: list[str | None]
    """``null`` marks a component that wasn't logged."""
    unit: str | list[str | None] | None = None
    scale: float | list[float] = 1.0

    @model_validator(mode="before")
    @classmethod
    def _expand_names(cls, data: Any) -> Any:
        data = data if isinstance(data, dict) else {"columns": data}
        return {"columns" if str(key).casefold() == "column" else key: value for key, value in data.items()}

    @field_validator("columns", mode="before")
    @classmethod
    def _wrap_single_name(cls, names: Any) -> Any:
        return names if isinstance(names, list | tuple) else [names]

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        for name, values in (("unit", self.unit), ("scale", self.scale)):
            if isinstance(values, list) and len(values) != len(self.columns):
                raise ValueError(f"Give one {name}, or one for each of the {len(self.columns)} columns, not {values}.")
        return self

    def get_units(self) -> list[str | None]:
        return self.unit if isinstance(self.unit, list) else [self.unit] * len(self.columns)

    def require(self, name: str, size: int, allow_null: bool = True) -> None:
        """Raise a ``ValueError`` unless the channel has ``size`` columns."""
        if len(self.columns) != size or (not allow_null and None in self.columns):
            raise ValueError(f"`{name}` needs {size} column(s), not {self.columns}.")


class Actions(Channel):
    range: tuple[float, float] | None = None
    """The logged values that correspond to the lowest and the highest action."""

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.range:
            require_ordered("The range", *self.range)
        return self


class Vector(Channel):
    frame: Literal["world", "body"] | None = None


class Attitude(Channel):
    """The rotation from body to world. Euler angles are roll, pitch and yaw, in the aerospace (z-y-x) convention."""

    format: Literal["xyzw", "wxyz", "euler", "matrix"]


class Selection(Settings):
    """The rows in which a column lies between two values, as logged."""

    column: str
    above: float | None = None
    below: float | None = None


class LogLayout(Settings):
    """The ``log`` section of a task file."""

    time: Channel | None = None
    actions: Actions | None = None
    measurements: Channel | None = None
    parameters: dict[str, Channel] = Field(default_factory=dict)
    """Parameters of the plant that were logged, such as a battery's voltage."""
    only: Selection | None = None
    decimal: Literal["point", "comma"] | None = None

    # A flying vehicle's measurement, instead of `measurements`:
    position: Channel | None = None
    velocity: Vector | None = None
    attitude: Attitude | None = None
    angular_velocity: Vector | None = None
    z_up: bool = False
    clearance: NonNegativeFloat = 0.15
    """[m] Until it is this far from the height at which it rested, the vehicle counts as on the ground."""

    @property
    def flight(self) -> dict[str, Channel]:
        """The flying vehicle's channels that are given, by name."""
        channels = {name: getattr(self, name) for name in ("position", "velocity", "attitude", "angular_velocity")}
        return {name: channel for name, channel in channels.items() if channel}

    @property
    def channels(self) -> list[Channel]:
        channels = [self.actions, self.measurements, *self.flight.values(), *self.parameters.values()]
        return [channel for channel in channels if channel]

    def with_columns(self, measurements: list[str] | None, actions: list[str] | None) -> Self:
        """Return the layout with other column names, and the same units and range."""
        settings = self.model_dump(exclude_defaults=True)
        for name, columns in (("measurements", measurements), ("actions", actions)):
            if columns:
                settings[name] = settings.get(name, {}) | {"columns": columns}
        return self.parse(settings)

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.flight and (self.measurements or not self.actions):
            raise ValueError(f"Give `{next(iter(self.flight))}` with `actions`, and without `measurements`.")
        if self.z_up and not self.flight:
            raise ValueError("`z_up` needs the columns of `position`, `velocity`, `attitude` or `angular_velocity`.")
        for name in ("position", "velocity", "angular_velocity"):
            if name in self.flight:
                self.flight[name].require(name, 3)
        if self.attitude:
            size = {"euler": 3, "matrix": 9}.get(self.attitude.format, 4)
            self.attitude.require("attitude", size, allow_null=self.attitude.format == "euler")
        if self.time:
            self.time.require("time", 1, allow_null=False)
        if self.actions and None in self.actions.columns:
            raise ValueError("Every action must be logged, so `actions` can't hold null.")
        for name, channel in self.parameters.items():
            channel.require(name, 1, allow_null=False)
        return self
