"""The path under which a model saved by 0.2.0 holds a ``Task`` that was its ``critic``."""

from sb3_sca.config.fit_settings import FitSettings, Teacher
from sb3_sca.config.tasks import Range, Task

__all__ = ["FitSettings", "Range", "Task", "Teacher"]
