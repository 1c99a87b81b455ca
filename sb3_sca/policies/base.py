"""What all structured policies share."""

import io
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import gymnasium
import numpy as np
import torch
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import Tensor

from sb3_sca.control.action_selectors import make_lookahead
from sb3_sca.critic.corrected import apply_correction, replace_policy
from sb3_sca.critic.critic import Critic
from sb3_sca.critic.storage import to_bytes
from sb3_sca.deploy.loading import CriticLike, load_fitted_critic
from sb3_sca.models.correction import Correction
from sb3_sca.policies.legacy_format import infer_view, remove_critic_weights
from sb3_sca.policies.reader import ObservationDecoder, to_array
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.files import write_atomically
from sb3_sca.utils.settings import match_name
from sb3_sca.wrappers.discovery import EnvFinder, attachments
from sb3_sca.wrappers.lookup import AnyEnv, call_env_method, sync_parameter_order
from sb3_sca.wrappers.view import ObservationSlice

_FINGERPRINT_KEY = "critic_fingerprint"  # in the state dict
_CORRECTION_PREFIX = "correction."


class StructuredPolicy(BasePolicy):
    """A mixin that precedes an SB3 policy among the base classes.

    ``structured`` is the frozen critic β·J₀, ``correction`` is what training has learned about the real env, and
    ``corrected`` is their combination.

    :param critic: A critic file, or a task, which is fitted on first use and cached. ``"from_env"`` is the env's task.
    :param improve: ``"actor"``, or ``"lookahead"`` to make ``predict`` look ahead instead.
    :param view: Where an observation holds the state and θ̂. The algorithm measures it on its env.
    :param kwargs: The SB3 policy's arguments.
    """

    algorithm_names: ClassVar[tuple[str, ...]]
    """The SB3 algorithms that take this policy. ``dispatch`` turns each into its structured subclass."""

    def __init__(
        self,
        observation_space: gymnasium.Space,
        action_space: gymnasium.Space,
        lr_schedule: Schedule,
        critic: CriticLike,
        improve: str = "actor",
        view: tuple[Any, ...] | None = None,
        **kwargs: Any,
    ) -> None:
        self.improve = match_name("A structured policy", "Improve operator", improve, ("actor", "lookahead"))
        self.structured = load_fitted_critic(critic)
        self.corrected = self.structured
        observation_slice = ObservationSlice(*view) if view else infer_view(self.structured, observation_space)
        self.reader = ObservationDecoder(self.structured, observation_slice)
        model = self.structured.model
        if getattr(model, "choices", None) is None and action_space.shape != (model.n_action,):
            raise ValueError(f"The critic has {model.n_action} actions, but the env has {action_space}.")
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)
        self._env_finder = EnvFinder()
        self.replaces_critic = False
        """Whether the next state dict may come from a policy with another critic."""
        self.set_correction(Correction())

    def set_correction(self, correction: Correction) -> None:
        self.correction = correction
        self.corrected = apply_correction(self.structured, correction)
        self._lookahead = make_lookahead(self.corrected) if self.improve == "lookahead" else None
        self._attachment = correction.dynamics or self.structured

    @abstractmethod
    def act(self, states: Array, theta: Array) -> Array:
        """Return the actor's deterministic action, scaled as the model takes it."""

    def to_deployable_critic(self) -> Critic:
        """Return a critic on which ``Controller`` acts as this policy does."""
        return replace_policy(self.corrected, None if self._lookahead else self.act)

    def invert_action_wrappers(self, scaled_actions: Tensor) -> Tensor:
        """Return the policy output that reaches the plant as ``scaled_actions``."""
        if self.correction.actions is None:
            return scaled_actions
        gain, offset = scaled_actions.new_tensor(self.correction.actions)
        return ((scaled_actions - offset) / gain).clamp(-1, 1)

    def run_lookahead(self, observation: PyTorchObs) -> Tensor:
        """Return the scaled actions of a policy with ``improve="lookahead"``."""
        assert self._lookahead and isinstance(observation, Tensor)
        states, theta = self.reader.decode(to_array(observation))
        return torch.as_tensor(self._lookahead(states, theta, None), dtype=torch.float32)

    def serve(self, env: AnyEnv) -> None:
        """Check that ``env`` encodes η as the critic does, and give its filter the corrected dynamics."""
        attachments.clear()  # `env` may wrap any of those envs
        self._attach(env)

    def _attach(self, env: AnyEnv) -> bool:
        """Return whether the env's conditions had to be reordered, which restarts its estimate."""
        is_reordered = sync_parameter_order(env, self.structured.model)
        call_env_method(env, "set_correction", self.correction.dynamics)
        return is_reordered

    def predict(
        self, observation: Any, state: Any = None, episode_start: Array | None = None, deterministic: bool = False
    ) -> Any:
        shape = self.observation_space.shape or ()
        if not isinstance(observation, dict | tuple) and np.shape(observation)[-len(shape) :] == shape:
            observation = self._prepare_observation(np.asarray(observation), shape)
        return super().predict(observation, state, episode_start, deterministic)

    def _prepare_observation(self, observation: Array, shape: tuple[int, ...]) -> Array:
        """Attach the envs that returned ``observation``, and return it as it would be in the training env."""
        view = self.reader.view
        model = self.structured.model
        finder = self._env_finder
        envs = finder.find_local(view.extract(observation.reshape(-1, *shape)))
        if not envs:
            if (original := finder.find_unnormalized(observation)) is not None:
                observation = original / view.scale
            rows = view.extract(observation.reshape(-1, *shape))
            envs = finder.find_local(rows) or finder.find_remote(rows, self._attachment)
        if not envs:
            self._check_estimate(observation.reshape(-1, *shape))
        for env in envs:
            if attachments.get(env) is not self._attachment:
                if self._attach(env):
                    rows = observation.reshape(-1, np.prod(shape)).copy()
                    rows[:, view.get_theta_columns(model)] = model.space.nominal_theta / view.scale
                    observation = rows.reshape(observation.shape)
                attachments[env] = self._attachment
        return observation

    def _check_estimate(self, observations: Array) -> None:
        theta = self.reader.decode_estimates(observations)[1]
        limits = 1.5 * np.abs(self.structured.model.space.theta_bounds).max(axis=0)  # a rotated wind may reach √2
        if (is_invalid := (np.abs(theta) > limits).any(axis=1)).any():
            raise ValueError(
                f"The observation holds the estimate theta={theta[is_invalid][0]}, which IdentifyCondition can't have "
                "given. Wrap this env as the training env was, and load the statistics of any VecNormalize."
            )

    def save(self, path: Any) -> None:
        """A failed write leaves the previous file."""
        buffer: Any = path if hasattr(path, "write") else io.BytesIO()
        super().save(buffer)
        if buffer is not path:
            write_atomically(path, buffer.getvalue())

    def _get_fingerprint(self) -> Tensor:
        return torch.tensor(list(bytes.fromhex(self.structured.fingerprint)), dtype=torch.float32)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = super().state_dict(*args, **kwargs)
        prefix = kwargs.get("prefix", "")
        for name, array in self.correction.to_arrays().items():
            state[prefix + _CORRECTION_PREFIX + name] = torch.tensor(array)
        state[prefix + _FINGERPRINT_KEY] = self._get_fingerprint()
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        state, is_same_critic = remove_critic_weights(state_dict, self.structured)
        is_complete = _FINGERPRINT_KEY in state
        if is_complete:
            is_same_critic = torch.equal(state.pop(_FINGERPRINT_KEY).cpu(), self._get_fingerprint())
        if not (is_same_critic or self.replaces_critic):
            raise ValueError(
                "These parameters were trained on another critic than this model's. "
                "Open their file with the algorithm's load(), which also loads its critic."
            )
        names = [name for name in state if name.startswith(_CORRECTION_PREFIX)]
        arrays = {name.removeprefix(_CORRECTION_PREFIX): state.pop(name).cpu().numpy() for name in names}
        result = super().load_state_dict(state, strict, assign)
        if is_complete or strict:
            self.set_correction(Correction.from_arrays(arrays if is_same_critic else {}))
        self.replaces_critic = False
        return result

    def _get_constructor_parameters(self) -> dict[str, Any]:
        parameters = {"critic": to_bytes(self.structured), "improve": self.improve, "view": tuple(self.reader.view)}
        return super()._get_constructor_parameters() | parameters
