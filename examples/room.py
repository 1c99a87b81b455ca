"""An env that is noisy and hides a part of its state: a room, heated through a radiator that has no sensor.

sb3-sca run examples/room.yml --import examples.room
"""

import gymnasium
import numpy as np

DT = 120.0  # [s]
RADIATOR_CAPACITY = 1e5  # [J/K]
AIR_CAPACITY = 4e5  # [J/K]
CONDUCTANCE = 200.0  # [W/K] from the radiator to the air
OUTSIDE_TEMPERATURE = 5.0  # [°C]
SENSOR_STD = 0.1  # [K]


class HeatedRoom(gymnasium.Env):
    """Observes the noisy air temperature and the set-point, as (T − 20 °C) / 5 K. The action is a fraction of power."""

    observation_space = gymnasium.spaces.Box(-5.0, 5.0, (2,))
    action_space = gymnasium.spaces.Box(0.0, 1.0, (1,))
    loss = 100.0  # [W/K] through the walls
    power = 4000.0  # [W]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._temperatures = np.full(2, self.np_random.uniform(15, 23))  # of the radiator and the air
        self._set_point = self.np_random.uniform(18, 23)
        self._step_count = 0
        return self._get_observation(), {}

    def step(self, action):
        radiator, air = self._temperatures
        duty = float(np.clip(action[0], 0, 1))
        transfer = CONDUCTANCE * (radiator - air)
        heat_flows = np.array([duty * self.power - transfer, transfer - self.loss * (air - OUTSIDE_TEMPERATURE)])
        self._temperatures = self._temperatures + DT * heat_flows / (RADIATOR_CAPACITY, AIR_CAPACITY)
        cost = (self._temperatures[1] - self._set_point) ** 2 + 0.05 * duty
        self._step_count += 1
        if self._step_count % 100 == 0:
            self._set_point = self.np_random.uniform(18, 23)
        return self._get_observation(), -cost, False, False, {}

    def _get_observation(self):
        temperatures = np.array([self._temperatures[1] + SENSOR_STD * self.np_random.normal(), self._set_point])
        return ((temperatures - 20) / 5).astype(np.float32)


gymnasium.register("HeatedRoom-v0", HeatedRoom, max_episode_steps=200)
