"""The `fit` section of a task."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from sb3_sca.utils.settings import Settings, match_name


class Teacher(Settings):
    """A TD3, SAC or TQC model that was trained at one condition."""

    model: str
    eta: dict[str, float] = Field(default_factory=dict)


class PlanSettings(Settings):
    """The sampling planner's settings in ``fit.plan``. The fit derives ``spread`` and ``caution`` by default."""

    horizon: Annotated[int, Field(ge=1, le=256)]
    candidates: Annotated[int, Field(ge=2, le=1024)]
    every: Annotated[int, Field(ge=1, le=256)] = 1
    passes: Annotated[int, Field(ge=1, le=16)] = 1
    reconfigure: bool = True
    spread: PositiveFloat | None = None
    caution: NonNegativeFloat | None = None


class FitSettings(Settings):
    """The offline budget and loss. ``trajectories`` and ``near_share`` are for plants; from ``model`` on, for envs."""

    updates: PositiveInt = 3000
    width: Annotated[int, Field(ge=4, le=1024)] | None = None
    family: Literal["multiplicative", "additive", "bank", "joint"] = "multiplicative"
    loss: Literal["gradients", "values"] = "gradients"
    validation_cases: Annotated[int, Field(ge=2, le=10_000)] = 48
    trajectories: Annotated[int, Field(ge=16, le=1_000_000)] = 2000
    near_share: Annotated[float, Field(ge=0, le=1)] = 0.3
    model: Literal["auto", "simulator", "learned"] = "auto"
    history: bool | None = None
    transitions: Annotated[int, Field(ge=2000, le=20_000_000)] = 100_000
    sweeps: NonNegativeInt = 900
    teachers: list[Teacher] = Field(default_factory=list)
    practice: Annotated[int, Field(ge=2000, le=1_000_000_000)] | None = None
    step_time: PositiveFloat | None = None
    plan: Literal["actor", "fixed"] | PlanSettings | None = None
    base_steps: Annotated[int, Field(ge=0, le=1_000_000_000)] | None = None

    @field_validator("plan", mode="before")
    @classmethod
    def _parse_plan(cls, plan: Any) -> Any:
        """Report the errors of the form that was given, instead of those of every member of the union."""
        if plan is None:
            return None
        if isinstance(plan, str):
            return match_name("Besides {horizon: ..., candidates: ...}, fit.plan", "value", plan, ("actor", "fixed"))
        return PlanSettings.parse(plan)
