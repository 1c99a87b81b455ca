import numpy as np
import pytest
from scipy import stats

from sb3_sca.config.conditions import Condition, ConditionSpace

SPACE = ConditionSpace("rig", [Condition("wind", 0, -4, 2, "m/s"), Condition("mass", 1, 0.1, 10, "kg", "log")])


def test_encode_maps_ranges_onto_the_unit_interval():
    eta = np.array([[-4, 0.1], [-1, 1], [2, 10]])
    np.testing.assert_allclose(SPACE.encode(eta), [[-1, -1], [0, 0], [1, 1]], atol=1e-12)
    np.testing.assert_allclose(SPACE.decode(SPACE.encode(eta)), eta)
    np.testing.assert_allclose(SPACE.decode_std(np.zeros(2), np.ones(2)), [3, np.log(10)])


def test_samples_are_uniform_along_each_scale(rng):
    wind, mass = SPACE.sample(rng, 2000).T
    assert stats.kstest(wind, stats.uniform(-4, 6).cdf).pvalue > 0.01
    assert stats.kstest(mass, stats.loguniform(0.1, 10).cdf).pvalue > 0.01


@pytest.mark.parametrize(
    ("values", "message"),
    [({"mas": 1}, "no condition 'mas'. Did you mean 'mass'"), ({"mass": -1}, "positive"), ({"wind": np.nan}, "finite")],
)
def test_invalid_values_are_rejected(values, message):
    with pytest.raises(ValueError, match=message):
        SPACE.vector(values)


@pytest.mark.parametrize(("low", "high", "message"), [(2, 1, "reversed"), (1, 1, "empty"), (-1, 1, "linear scale")])
def test_invalid_ranges_are_rejected(low, high, message):
    with pytest.raises(ValueError, match=message):
        Condition("mass", 1, low, high, scale="log")


def test_theta_bounds_keep_a_positive_condition_positive():
    np.testing.assert_allclose(SPACE.decode(SPACE.theta_bounds), [[-5.5, 0.05], [3.5, 10**1.5]])


@pytest.mark.parametrize(
    ("eta", "message"), [({"wind": 8.1}, r"wind = 8.1 .* \[-4, 2\] m/s\. "), ({"mass": 0.004}, "mass = 0.004")]
)
def test_a_value_far_outside_its_range_is_rejected(eta, message):
    SPACE.normalize_conditions({"wind": 7.9, "mass": 0.006}, 1)
    with pytest.raises(ValueError, match=message):
        SPACE.normalize_conditions(eta, 1)
