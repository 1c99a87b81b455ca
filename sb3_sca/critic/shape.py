"""The sizes of a structured critic's network."""

from typing import Annotated

from pydantic import Field

from sb3_sca.utils.settings import Settings

Size = Annotated[int, Field(ge=0, le=4096)]


class CriticArchitecture(Settings):
    """The features are ``n_errors`` that vanish at the equilibrium, ``n_context`` others of the state, and θ."""

    n_errors: Size
    n_context: Size
    n_conditions: Size
    width: Size

    @property
    def n_state(self) -> int:
        return self.n_errors + self.n_context

    @property
    def n_features(self) -> int:
        return self.n_state + self.n_conditions

    @property
    def n_outputs(self) -> int:
        """The dimension of φ."""
        return max(16, self.n_errors + 4)
