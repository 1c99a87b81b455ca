"""Filtered real transitions, from which training learns the model's residual."""

from typing import NamedTuple, Self

import numpy as np

from sb3_sca.models.corrected import CorrectedModel
from sb3_sca.models.gym.env_model import EnvModel
from sb3_sca.models.model import Model
from sb3_sca.utils.arrays import Array

STEP_KEY = "sca_step"  # in ``info``: the fields of one transition, concatenated


class Steps(NamedTuple):
    """Both states are relative to the same goal, and actions are scaled. Each field is (..., field size)."""

    states: Array
    requested: Array
    """The actions that ``IdentifyCondition`` received."""
    applied: Array
    """The actions that took effect, after any delay or fallback."""
    next_states: Array
    theta: Array
    """The estimate after the step."""
    path_reward: Array
    """The term that path tracking added to the task's reward."""

    @classmethod
    def split(cls, rows: Array, model: Model) -> Self:
        """Unpack ``rows`` of ``info[STEP_KEY]``."""
        boundaries = np.cumsum([model.n_state, model.n_action, model.n_action, model.n_state, len(model.space)])
        return cls(*(np.ascontiguousarray(part) for part in np.split(rows, boundaries, axis=-1)))

    def compute_state_errors(self, model: Model | CorrectedModel) -> Array:
        """Return the tangent-space difference between the next states and the predictions of ``model``."""
        return model.difference(self.next_states, model.predict(self.states, self.applied, self.theta))

    def rewards(self, model: Model | CorrectedModel) -> Array:
        """Return the rewards that ``model`` predicts."""
        if type(model) is EnvModel:  # its outcomes may come from faster, coarser rollouts
            return model.source(self.states, self.applied, self.theta).rewards
        cost = model.outcomes(self.states, self.applied[:, None], self.theta).cost[:, 0]
        return model.objective.reward(cost) + self.path_reward[:, 0]
