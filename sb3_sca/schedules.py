"""The documented path of a schedule whose function outlives resets."""

from sb3_sca.config.schedules import FromFunction

__all__ = ["FromFunction"]
