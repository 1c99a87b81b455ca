"""SB3 callbacks: identification at each learner update, and the ``sca/`` curves."""

from sb3_sca.callbacks.identification import IdentificationCallback
from sb3_sca.callbacks.metrics import AdaptationMetricsCallback
from sb3_sca.callbacks.search import StructuredSearch

__all__ = ["AdaptationMetricsCallback", "IdentificationCallback", "StructuredSearch"]
