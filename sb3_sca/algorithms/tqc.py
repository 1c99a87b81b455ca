"""sb3-contrib's TQC on the structured critic."""

from typing import Any, ClassVar

from sb3_contrib import TQC

from sb3_sca.algorithms.off_policy import StructuredSoftAlgorithm
from sb3_sca.policies.tqc import StructuredTQCPolicy


class StructuredTQC(StructuredSoftAlgorithm, TQC):
    """It takes ``TQC``'s arguments. The model's backup is deterministic, so the update is ``StructuredSAC``'s."""

    policy: Any
    policy_aliases: ClassVar = {"MlpPolicy": StructuredTQCPolicy}
