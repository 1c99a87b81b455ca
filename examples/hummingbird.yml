# The AscTec Hummingbird, from the figures in rotorpy's parameter sheet.
plant: quadrotor-airframe
parameters:
  mass: 0.5
  inertia_x: 3.65e-3
  inertia_y: 3.68e-3
  inertia_z: 7.03e-3
  arm: 0.17
  frame_angle: 45
  counter_rotating: 1
  max_thrust: 12.53  # k_eta · (1500 rad/s)²
  thrust_curve: 1  # commands set the rotor speed
  yaw_arm: 0.0244  # k_m / k_eta
  rotor_lag: 0.005
  drag: 0
  rotor_drag: 0.714  # 4 · k_d · 1500 rad/s
  axial_drag: 0.678  # 4 · (k_z − k_d) · 1500 rad/s
  body_drag: 0.005  # c_Dx
  axial_body_drag: 0.005  # c_Dz − c_Dx
  translational_lift: 0.01356  # 4 · k_h
