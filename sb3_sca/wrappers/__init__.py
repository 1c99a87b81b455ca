"""Wrappers for single envs and for SB3 vector envs."""

from sb3_sca.models.adapters.vary import VaryCondition
from sb3_sca.plants.quadrotor.layouts import Layout
from sb3_sca.wrappers.batching import batched
from sb3_sca.wrappers.canonical import CanonicalObservation, VecCanonicalObservation
from sb3_sca.wrappers.identify import IdentifyCondition, VecIdentifyCondition
from sb3_sca.wrappers.shaping import ShapedReward
from sb3_sca.wrappers.symmetry_check import check_yaw_symmetry

__all__ = [
    "CanonicalObservation",
    "IdentifyCondition",
    "Layout",
    "ShapedReward",
    "VaryCondition",
    "VecCanonicalObservation",
    "VecIdentifyCondition",
    "batched",
    "check_yaw_symmetry",
]
