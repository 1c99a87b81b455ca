# The Crazyflie 2.1 of NanoBench (github.com/syediu/nanobench-iros2026), and how its logs are laid out. Calibrate with
# --parameters rotor1_gain,rotor2_gain,rotor3_gain,rotor4_gain,inertia_x,inertia_y,inertia_z,rotor_lag,drag,flapping,rate_damping,yaw_damping,voltage_sensitivity
plant: quadrotor-airframe
parameters:
  mass: 0.0395  # with its markers: what the firmware's thrust curve needs to hover
  inertia_x: 1.7e-5
  inertia_y: 1.7e-5
  inertia_z: 2.9e-5
  arm: 0.046
  frame_angle: 45
  counter_rotating: 1
  max_thrust: 0.125
  thrust_curve: 0.6
  yaw_arm: 0.006
  rotor_lag: 0.05
  drag: 0.01
  hover_share: 0.98  # it flies with little thrust to spare
  voltage: 3.5
  rated_voltage: 3.5
conditions: {rotor1_gain: [0.82, 1.2], rotor2_gain: [0.82, 1.2], rotor3_gain: [0.82, 1.2], rotor4_gain: [0.82, 1.2],
             wind_x: [-2, 2], wind_y: [-2, 2]}
log:
  time: {column: t, unit: s}
  z_up: true
  position: [px, py, pz]
  velocity: [vx, vy, vz]
  attitude: {columns: [qx, qy, qz, qw], format: xyzw}
  angular_velocity: [imu_gyro_x, imu_gyro_y, imu_gyro_z]
  actions: {columns: [motor_motor_m1, motor_motor_m2, motor_motor_m3, motor_motor_m4], range: [0, 65535]}
  parameters: {voltage: pwr_pm_vbat}
