import numpy as np

from sb3_sca.config.tracking import Tracking
from sb3_sca.offline.cache import build_model
from sb3_sca.plants.pmsm_torque import PmsmGuide

MAX_VOLTAGE = 0.93 * 150


def compute_torque_and_squared_voltage(i_d, i_q, speed, p):
    flux_d = p["l_d"] * i_d + p["flux"]
    flux_q = p["l_q"] * i_q
    u_d = p["resistance"] * i_d - 3 * speed * flux_q
    u_q = p["resistance"] * i_q + 3 * speed * flux_d
    return 4.5 * (flux_d * i_q - flux_q * i_d), u_d**2 + u_q**2


def test_currents_match_an_exhaustive_grid_search(rng):
    model = build_model("pmsm")
    guide = PmsmGuide(model.plant, model.nominal, Tracking(), {})
    i_d, i_q = np.meshgrid(np.linspace(-150, 0, 301), np.linspace(-200, 200, 801), sparse=True)
    grid_currents = np.hypot(i_d, i_q)
    unreachable_count = 0
    for eta in model.space.sample(rng, 25):
        p = model.nominal | model.space.named(eta)
        speed = rng.uniform(-300, 300)
        target = rng.uniform(-220, 220)
        (currents,), reason = guide.translate(np.array([[target]]), np.array([0, 0, speed, 0, 0]), p)
        torque, squared_voltage = compute_torque_and_squared_voltage(*currents, speed, p)
        assert np.sqrt(squared_voltage) <= MAX_VOLTAGE + 1e-6

        grid_torques, grid_squared_voltages = compute_torque_and_squared_voltage(i_d, i_q, speed, p)
        grid_torques *= np.sign(target)
        feasible = grid_squared_voltages <= MAX_VOLTAGE**2
        sufficient = feasible & (grid_torques >= abs(target))
        if sufficient.any():
            assert reason is None
            assert abs(torque - target) < 0.01
            assert np.hypot(*currents) <= grid_currents[sufficient].min() + 0.01
        else:
            assert abs(torque) >= grid_torques[feasible].max() - 0.01
            unreachable_count += reason is not None
    assert 3 <= unreachable_count <= 20
