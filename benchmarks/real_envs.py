"""Envs that differ from the fitted ones in ways that no task declares. The zoo configs of learning.py name them."""

import gymnasium
import numpy as np

from sb3_sca.wrappers import VecCanonicalObservation, VecIdentifyCondition, batched
from sb3_sca.wrappers.shaping import ShapedReward


class SideLoad(gymnasium.Wrapper):
    """A constant torque [Nm] on Pendulum, added to the motor's torque after its limit."""

    def __init__(self, env, torque=0.8):
        super().__init__(env)
        self.torque = torque

    def step(self, action):
        pendulum = self.unwrapped
        limit = self.unwrapped.max_torque
        motor_torque = np.clip(action, -limit, limit)
        pendulum.max_torque = np.inf
        observation, reward, *rest = self.env.step(motor_torque + self.torque)
        pendulum.max_torque = limit
        return observation, reward + 0.001 * float(((motor_torque + self.torque) ** 2 - motor_torque**2)[0]), *rest


class Spin(gymnasium.Wrapper):
    """Replaces Pendulum's reward with one for rotating at 4 rad/s."""

    def step(self, action):
        observation, _, *rest = self.env.step(action)
        return observation, -0.25 * float(observation[2] - 4) ** 2, *rest


class DragAndOffset(gymnasium.Wrapper):
    """Linear drag [N·s/m] on the quadrotor, and a center of mass that is offset from the thrust axis [m]."""

    def __init__(self, env, drag=0.8, offset=(0.02, -0.015)):
        super().__init__(env)
        self.drag = drag
        self.offset = offset

    def step(self, action):
        simulator = self.unwrapped.simulator
        state = simulator.states[0]
        (p,) = simulator.model.parameters(simulator.scheduler.eta)
        dt = simulator.model.dt
        thrust = p.max_thrust * (np.clip(action, -1, 1) + 1) @ [p.rotor1_gain, 1, 1, 1] / 2
        state[3:6] *= 1 - dt * self.drag / p.mass
        state[15:17] += dt * thrust * np.array([self.offset[1], -self.offset[0]]) / (p.inertia_x * p.inertia_scale)
        return self.env.step(action)


def make_shaped_batch(venv):
    """Return the training env of the PPO baseline: batched quadrotors, in the body frame, with a shaped reward."""
    identified = VecIdentifyCondition(batched(venv))
    return ShapedReward(VecCanonicalObservation(identified, "body"), identified.sca_identified_model)
