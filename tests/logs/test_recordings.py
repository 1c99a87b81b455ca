from types import SimpleNamespace

import pytest

from sb3_sca.config.tasks import load_task
from sb3_sca.logs.recordings import get_time_step


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env_id", "conditions", "expected"),
    [("Cont-CC-PermExDc-v0", {"r_a": [0.01, 0.03]}, 1e-4), ("MountainCarContinuous-v0", {"power": [1e-3, 2e-3]}, None)],
)
def test_time_step_is_the_simulation_step_and_not_the_frame_rate(env_id, conditions, expected):
    assert get_time_step(SimpleNamespace(task=load_task({"env": env_id, "conditions": conditions}))) == expected
