import numpy as np
import pytest

from sb3_sca.control.tracking.preview import Preview

STEPS = np.arange(300)
CIRCLE = np.column_stack([np.sin(0.02 * STEPS), np.cos(0.02 * STEPS)])  # 2 m/s at 100 Hz


def make_preview():
    return Preview({2: ""}, (), extrapolates_rows=True)


def measure_forecast_error(references, forecast_steps=15):
    """Return the RMS distance of the forecast from CIRCLE. Without extrapolation it is 0.3."""
    preview = make_preview()
    errors = []
    for step, reference in enumerate(references[:250]):
        preview.set_reference(reference)
        errors.append(np.linalg.norm(preview.get_window(forecast_steps + 1)[-1] - CIRCLE[step + forecast_steps]))
    return np.sqrt(np.mean(np.square(errors[100:])))


def test_setpoints_at_any_rate_are_extrapolated(rng):
    assert measure_forecast_error(CIRCLE) < 0.002
    assert measure_forecast_error(CIRCLE[STEPS // 2 * 2]) < 0.004
    assert measure_forecast_error([None if step % 10 else row for step, row in enumerate(CIRCLE)]) < 0.03
    assert measure_forecast_error([row if rng.random() < 0.4 else None for row in CIRCLE]) < 0.01
    assert measure_forecast_error(CIRCLE + rng.normal(0, 0.005, CIRCLE.shape)) < 0.06


def test_waypoints_and_a_stop_are_not_extrapolated(rng):
    preview = make_preview()
    for reference in rng.uniform(-1, 1, (10, 2)).repeat(30, axis=0):
        preview.set_reference(reference)
        assert (preview.get_window(20) == reference).all()
    for reference in [*CIRCLE[:50], None, None, None]:
        preview.set_reference(reference)
    assert (preview.get_window(20) == CIRCLE[49]).all()


def test_a_path_that_is_given_once_advances_and_its_last_row_is_held():
    preview = make_preview()
    preview.set_reference(CIRCLE)
    for step in range(1, 400):
        _, is_valid = preview.set_reference([np.nan, 0] if step == 7 else None)
        assert is_valid == (step != 7)
        assert (preview.get_window(1) == CIRCLE[min(step, 299)]).all()
    assert preview.is_constant


def test_angles_are_unwrapped():
    preview = Preview({1: ""}, (0,), extrapolates_rows=True)
    headings = (0.05 * STEPS[:, None] + np.pi) % (2 * np.pi) - np.pi
    for step in range(100):
        preview.set_reference(headings[step : step + 2])
    np.testing.assert_allclose(np.diff(preview.get_window(40), axis=0), 0.05, atol=1e-4)


@pytest.mark.parametrize("shape", [(3,), (2, 5), (0, 2), (1, 1, 2)])
def test_a_wrong_shape_is_rejected_with_the_valid_shapes(shape):
    with pytest.raises(ValueError, match=r"must have shape \(2,\) or \(4,\) for more"):
        Preview({2: "", 4: "more"}, (), extrapolates_rows=True).set_reference(np.zeros(shape))
