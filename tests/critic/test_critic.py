from dataclasses import replace

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from sb3_sca.models.adapters.spaces import describe_space

ANGLE = spaces.Box(-1, 1, (2,))
SPEED = spaces.Box(-8, 8, (1,))


@pytest.mark.parametrize(
    "space",
    [
        spaces.Dict(angle=ANGLE, speed=SPEED),
        spaces.Tuple([ANGLE, SPEED]),
        spaces.Tuple([spaces.Discrete(2), spaces.Dict(speed=SPEED)]),
        spaces.Box(-1, 1, (3, 1)),
    ],
)
def test_values_take_observations_as_the_env_gives_them(pendulum, space):
    critic = replace(pendulum, model=pendulum.model.replace(layout=describe_space(space, "env")))
    space.seed(0)
    observations = [space.sample() for _ in range(3)]
    flat_states = np.array([spaces.flatten(space, observation) for observation in observations])
    expected = pendulum.beta(flat_states, {"m": 2})
    batch = concatenate(space, observations, create_empty_array(space, 3))
    for states in (observations, batch, flat_states):
        np.testing.assert_allclose(critic.beta(states, {"m": 2}), expected, rtol=1e-5)
    np.testing.assert_allclose(critic.base(observations[0]), pendulum.base(flat_states[0]), rtol=1e-5)
    with pytest.raises(ValueError, match="position"):
        critic.value({"position": [0, 1]}, {})


def test_a_tuple_is_flattened_for_an_env_that_was_fitted_flat(pendulum):
    assert pendulum.base((np.array([0.6, 0.8]), np.array([2.0]))) == pendulum.base([0.6, 0.8, 2.0])
