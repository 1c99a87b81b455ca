"""What every structured algorithm adds to its SB3 base class."""

import io
from base64 import b64decode, b64encode
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_sca.algorithms.correction_callback import ModelCorrectionCallback
from sb3_sca.algorithms.serialization import CorruptModelError, compute_checksum, write_archive
from sb3_sca.critic.critic import Critic
from sb3_sca.critic.storage import from_bytes, to_bytes
from sb3_sca.deploy.loading import EMBEDDED_CRITIC_KEY, load_fitted_critic
from sb3_sca.policies.base import StructuredPolicy
from sb3_sca.policies.legacy_format import infer_view
from sb3_sca.utils.saved_models import find_model_path, verify_archive
from sb3_sca.wrappers.lookup import disable_normalization, get_env_attr, get_identified_model, sync_parameter_order
from sb3_sca.wrappers.view import ObservationSlice, get_default_view, measure_view

_EMBEDDED_CRITIC = "embedded"  # as a ``critic`` argument: the critic inside the saved model
_CHECKSUM_KEY = "sca_parameter_checksum"


def _prepare_env(env: VecEnv, critic: Critic, known_view: ObservationSlice | None) -> ObservationSlice:
    """Check ``env`` against ``critic``, and return where its observations hold the state and θ̂."""
    sync_parameter_order(env, critic.model)
    disable_normalization(env)
    # SB3 checks that a later env has the first one's spaces, and ModelCorrectionCallback checks its values.
    return get_default_view(env)._replace(start=known_view.start) if known_view else measure_view(env)


class StructuredAlgorithm(BaseAlgorithm):
    """Resolves ``policy_kwargs["critic"]``, checks envs and the discount against it, and embeds it in saved models.

    SB3 saves the ``sca_`` attributes, and restores them before it builds the policy.
    """

    policy: Any  # a StructuredPolicy, which each SB3 base class declares as its own policy type
    gamma: float
    sca_view: list[Any] | None = None
    sca_critic_name: str | None = None

    def _resolve_critic(self) -> tuple[Critic, bool]:
        """Return the critic, and whether it replaces the one in a saved model."""
        source = self.policy_kwargs.get("critic")
        embedded = vars(self).get(EMBEDDED_CRITIC_KEY)
        if embedded and (source is None or self.sca_critic_name in (None, source)) and not isinstance(source, Critic):
            source = _EMBEDDED_CRITIC
        if (load_argument := vars(self).pop("critic", _EMBEDDED_CRITIC)) != _EMBEDDED_CRITIC:
            source = load_argument
        if source == _EMBEDDED_CRITIC and embedded:
            return from_bytes(b64decode(embedded), "The saved model's critic"), False
        if source is None:
            raise ValueError(
                "A structured policy needs policy_kwargs={'critic': FILE_OR_TASK}. rl-zoo's -optimize drops "
                "policy_kwargs, unless the config's callbacks include sb3_sca.callbacks.StructuredSearch."
            )
        if source == "from_env":
            if self.env is None:
                raise ValueError("critic='from_env' needs an algorithm with an env.")
            # A task that came out of a critic file is never fitted again: it can name an agent to unpickle.
            source = (
                get_env_attr(self.env, "sca_critic")
                or get_identified_model(self.env, "a structured policy").get_resolved_task()
            )
        return load_fitted_critic(source), bool(embedded)

    def _check_discount(self, critic: Critic) -> None:
        if abs(self.gamma - critic.model.discount) > 1e-9:
            raise ValueError(
                f"The critic was fitted for a discount of {critic.model.discount}, but the algorithm has "
                f"gamma={self.gamma}. Set gamma to match, or fit with `discount: {self.gamma}` in the task file."
            )

    def _setup_model(self) -> None:
        if not issubclass(self.policy_class, StructuredPolicy):
            raise ValueError(f"{type(self).__name__} needs a structured policy, not {self.policy_class.__name__}.")
        critic, replaces_critic = self._resolve_critic()
        self._check_discount(critic)
        view = ObservationSlice(*self.sca_view) if self.sca_view else None
        if self.env is not None:
            view = _prepare_env(self.env, critic, view)
        view = view or infer_view(critic, self.observation_space)

        user_kwargs = self.policy_kwargs
        self.policy_kwargs = user_kwargs | {"critic": critic, "view": view}
        super()._setup_model()  # type: ignore[safe-super]
        self.policy.replaces_critic = replaces_critic

        # SB3 pickles policy_kwargs, so they keep only the critic's name. The critic is saved as its own file's bytes.
        self.sca_critic_name = name if isinstance(name := user_kwargs.get("critic"), str) else _EMBEDDED_CRITIC
        self.policy_kwargs = user_kwargs | {"critic": self.sca_critic_name}
        self.sca_view = list(view)
        setattr(self, EMBEDDED_CRITIC_KEY, b64encode(to_bytes(critic)).decode())
        self.correction_callback = ModelCorrectionCallback(self.policy, self.n_envs, self.seed)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "correction_callback"]

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        reader = self.policy.reader
        sync_parameter_order(
            env, self.policy.structured.model
        )  # before SB3 compares the spaces, whose bounds depend on the order
        super().set_env(env, force_reset)
        assert self.env is not None
        reader.view = _prepare_env(self.env, self.policy.structured, reader.view)
        self.sca_view = list(reader.view)
        self.correction_callback = ModelCorrectionCallback(self.policy, self.n_envs, self.seed)

    def learn(self, total_timesteps: int, callback: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._check_discount(self.policy.structured)
        if not isinstance(callback, list):
            callback = [callback if isinstance(callback, BaseCallback) else ConvertCallback(callback)]
        self.correction_callback.set_eval_envs(callback)
        if len(args) < 2:  # tb_log_name is the second of them
            kwargs.setdefault("tb_log_name", type(self).__name__)
        return super().learn(total_timesteps, [self.correction_callback, *callback], *args, **kwargs)  # type: ignore[safe-super]

    def save(self, path: Any, exclude: Any = None, include: Any = None) -> None:
        """A failed write leaves the previous file."""
        super().save(archive := io.BytesIO(), exclude, include)
        # ``custom_objects`` can replace only what a file holds, so the file needs a ``critic`` entry.
        write_archive(
            archive, {"critic": _EMBEDDED_CRITIC, _CHECKSUM_KEY: compute_checksum(self.get_parameters())}, path
        )

    def set_parameters(self, load_path_or_dict: Any, *args: Any, **kwargs: Any) -> None:
        """``load`` calls this with the tensors that it read, and SB3 doesn't check their CRC."""
        source = load_path_or_dict
        expected_checksum = vars(self).pop(_CHECKSUM_KEY, None)
        if not isinstance(source, dict):
            verify_archive(find_model_path(source) if isinstance(source, str | Path) else source)
        elif expected_checksum is not None and compute_checksum(source) != expected_checksum:
            raise CorruptModelError("The saved model is corrupt: its parameters fail their checksum. Restore a backup.")
        super().set_parameters(source, *args, **kwargs)
