"""A fitted critic together with the model that gives its inputs."""

import hashlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sb3_sca.critic.shape import CriticArchitecture
from sb3_sca.models.correction import Correction
from sb3_sca.models.model import Model
from sb3_sca.utils.arrays import Array, as_rows
from sb3_sca.utils.onnx_model import OnnxModel

Eta = Mapping[str, ArrayLike] | ArrayLike


@dataclass(eq=False)
class Critic:
    """Ĵ(x, η) = β(x, η)·J₀(x). ``value``, ``base`` and ``beta`` are for users, and ``report`` describes the fit.

    The other methods take float64 states (n, n_state), scaled actions, and conditions coded as θ (n, n_conditions).
    """

    model: Model
    network: OnnxModel
    """Maps the model's features to Ĵ. Among its weights are the features' ``offset`` and ``gain``, and a ``scale``."""
    shape: CriticArchitecture | None = None
    """The sizes from which ``build_value_module`` rebuilds the network in torch, or None if ``is_from_agent``."""
    report: dict[str, Any] = field(default_factory=dict)
    actor: OnnxModel | None = None
    """A wrapped env's policy, from rows of (state, θ) to scaled actions."""
    improve: str = "lookahead"
    adapts: bool = True
    """``False`` if the fixed base did better than any operator that adapts."""
    plan: dict[str, Any] | None = None
    """The settings of lookahead over several steps, where the fit chose that."""
    fitted: Critic | None = None
    """The critic as it was fitted, if training has added anything to this one."""
    correction: Correction | None = None
    """What training has added to ``model`` and ``network``."""
    policy: Callable[[Array, Array], Array] | None = None
    """A trained SB3 actor, which replaces the stored one."""

    @cached_property
    def batched(self) -> Critic:
        """The same critic on the model that is fastest on large batches."""
        return self if self.model.batched is self.model else replace(self, model=self.model.batched)

    @cached_property
    def scale(self) -> float:
        """A typical cost-to-go."""
        return float(self.network.weights["scale"])

    @property
    def is_from_agent(self) -> bool:
        """Whether J₀ is an SB3 agent's critic, and not a ``StructuredCritic``. It then exists only as an ONNX graph."""
        return self.shape is None

    @property
    def supports_critic_checks(self) -> bool:
        """Whether the validity monitor can test this critic, which must have been fitted to be Bellman-consistent."""
        return self.adapts and not self.is_from_agent and self.correction is None

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the networks and of the chosen operator."""
        graphs = b"".join(network.graph for network in (self.network, self.actor) if network)
        return hashlib.sha256(graphs + repr((self.improve, self.adapts, self.plan)).encode()).hexdigest()[:16]

    def _read_states(self, states: Any) -> Array:
        """Return ``states``, in any of the forms that ``value`` accepts, as (n, n_state)."""
        if isinstance(states, list) and states and isinstance(states[0], Mapping | tuple):
            return np.vstack([self._read_states(observation) for observation in states])
        try:
            states = self.model.flatten_batch(states)[0]
        except ValueError, TypeError:
            if isinstance(states, Mapping):
                raise
            if isinstance(states, tuple):  # gym-electric-motor's, which VaryCondition flattens before any fit
                with suppress(ValueError):
                    return as_rows(np.concatenate(states, axis=-1), self.model.n_state, "states")
        return as_rows(states, self.model.n_state, "states")

    def value(self, states: Any, eta: Eta) -> Array:
        """Return Ĵ(x, η) for each of ``states``.

        :param states: Flat rows, or an observation as the env or a vector env gives it, or a list of observations.
        :param eta: In the plant's units, as ``{name: value}`` or in the task's order, for all rows or for each.
        """
        batch = self._read_states(states)
        return self.compute_value(batch, self.model.space.normalize_conditions(eta, len(batch)))

    def base(self, states: Any) -> Array:
        """Return the base critic J₀(x) = Ĵ(x, η₀)."""
        return self.value(states, {})

    def beta(self, states: Any, eta: Eta) -> Array:
        """Return β(x, η) = Ĵ(x, η) / J₀(x)."""
        return self.value(states, eta) / self.base(states)

    def list_parts(self) -> list[object]:
        """Return the immutable objects that copies of a controller share."""
        parts = [self, self.model, self.network, self.batched, self.batched.model]
        return parts + (self.fitted.list_parts() if self.fitted else [])

    def compute_value(self, states: Array, theta: Array) -> Array:
        """Return Ĵ(x, η) = β(x, η)·J₀(x), as (n,)."""
        return self.network(self.model.features(states, theta))

    def get_initial_action(self, states: Array, theta: Array) -> Array:
        """Return the stored actor's action, or else the action that holds the equilibrium."""
        if self.policy is not None:
            return self.policy(states, theta)
        if self.actor is None:
            return self.model.project_action(self.model.get_equilibrium_action(states, theta))
        return self.actor(np.concatenate([states, theta], axis=1, dtype=np.float32)).astype(np.float64)

    def compute_q_values(
        self, states: Array, actions: Array, theta: Array, *, reconfigure: bool = True, smooth: bool = False
    ) -> Array:
        """Return the Bellman backup Q = g + α·Ĵ(f(x, u; η), η) for candidate ``actions`` (n, m, n_action), as (n, m).

        :param reconfigure: If False, value the next states with J₀ in place of β·J₀.
        :param smooth: Copy the first candidate's termination flag to those that have the opposite one, so that finite
            differences of Q don't cross that discontinuity.
        """
        outcomes = self.model.outcomes(states, actions, theta)
        if smooth:
            terminal = outcomes.terminal * 1.0
            is_opposite = np.abs(terminal - terminal[:, :1]) == 1
            outcomes = outcomes._replace(terminal=np.where(is_opposite, terminal[:, :1], terminal))
        if not reconfigure:
            self.model.set_nominal_parameters(outcomes.features)
        values = self.network(outcomes.features.reshape(outcomes.cost.size, -1))
        return self.model.compute_bellman_target(outcomes, values.reshape(outcomes.cost.shape))
