# The Crazyflie 2.1 of CrazyPAD (github.com/AerialRoboticsUUST/CrazyPAD), and how its logs are laid out. Calibrate with
# --parameters rotor1_gain,rotor2_gain,rotor3_gain,rotor4_gain,drag,flapping
plant: quadrotor-airframe
parameters:
  mass: 0.036  # what the firmware's thrust needs to hover
  inertia_x: 1.7e-5
  inertia_y: 1.7e-5
  inertia_z: 2.9e-5
  arm: 0.046
  frame_angle: 45
  counter_rotating: 1
  max_thrust: 0.147  # the firmware's 15 g. It makes motor.m1 to m4 proportional to thrust at any voltage
  yaw_arm: 0.006
  rotor_lag: 0.05
  drag: 0.01
conditions: {rotor1_gain: [0.55, 1.3], rotor2_gain: [0.55, 1.3], rotor3_gain: [0.55, 1.3], rotor4_gain: [0.55, 1.3]}
log:
  time: {column: timestamp, unit: ms}
  z_up: true
  position: [stateEstimate.x, stateEstimate.y, stateEstimate.z]
  velocity: [stateEstimate.vx, stateEstimate.vy, stateEstimate.vz]
  attitude: {columns: [stateEstimate.roll, null, stateEstimate.yaw], format: euler, unit: deg}
  actions: {columns: [motor.m1, motor.m2, motor.m3, motor.m4], range: [0, 65535]}
