import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from sb3_sca.plants.quadrotor.symmetry import rotate_yaw, to_canonical, yaw_frames


def sample_state(rng, n_vectors=1):
    return np.concatenate(
        [rng.normal(size=6), Rotation.random(rng=rng).as_matrix().ravel(), rng.normal(size=5 + 3 * n_vectors)]
    )


def test_rotation_agrees_with_scipy(rng):
    state = sample_state(rng)
    rotation = Rotation.from_euler("z", 0.7).as_matrix()
    parts = [rotation @ state[:3], rotation @ state[3:6], (rotation @ state[6:15].reshape(3, 3)).ravel(), state[15:18]]
    np.testing.assert_allclose(rotate_yaw(state, 0.7, 1), np.concatenate([*parts, rotation @ state[18:21], state[21:]]))


def test_canonical_form_matches_the_paper():
    state = np.array([0, 2, 5, 1, 0, 0, 1, 0, 0, 0, 1, 0, 0, 0, 1, 7, 8, 9.0])
    expected = [2, 5, 0, -1, 0, 0, 1, 0, -1, 0, 0, 0, 0, 1, 7, 8, 9]
    np.testing.assert_allclose(to_canonical(state[None], 0)[0], expected, atol=1e-12)


@pytest.mark.parametrize("frame", yaw_frames(1).values(), ids=yaw_frames())
@pytest.mark.parametrize("location", ["anywhere", "on the axis", "on the axis, nose down"])
def test_frames_are_invariant_and_lose_only_the_yaw(frame, location, rng):
    for _ in range(30):
        state = sample_state(rng)
        if location != "anywhere":
            state[:2] = 0
        if "nose" in location:
            state[6:15] = Rotation.from_euler("yz", [np.pi / 2, rng.normal()]).as_matrix().ravel()
        encoded = frame.encode(state[None])
        np.testing.assert_allclose(frame.encode(rotate_yaw(state, rng.uniform(-4, 4), 1)[None]), encoded, atol=1e-9)
        decoded = frame.decode(encoded)[0]
        angle = np.arctan2(state[4], state[3]) - np.arctan2(decoded[4], decoded[3])
        np.testing.assert_allclose(rotate_yaw(decoded, angle, 1), state, atol=1e-9)
