"""rl-zoo imports a module of this name if it finds one. That is the only way to tell `record_video` of the sca/ ids."""

import sb3_sca  # noqa: F401
