# The Crazyflie 2.0, from the figures in rotorpy's parameter sheet.
plant: quadrotor-airframe
parameters:
  mass: 0.03
  inertia_x: 1.43e-5
  inertia_y: 1.43e-5
  inertia_z: 2.89e-5
  arm: 0.043
  frame_angle: 45
  counter_rotating: 1
  max_thrust: 0.14375  # k_eta · (2500 rad/s)²
  thrust_curve: 1  # commands set the rotor speed
  yaw_arm: 0.0339  # k_m / k_eta
  rotor_lag: 0.072
  drag: 0
  rotor_drag: 0.01025  # 4 · k_d · 2500 rad/s
  axial_drag: -0.0027  # 4 · (k_z − k_d) · 2500 rad/s
