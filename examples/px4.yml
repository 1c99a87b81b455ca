# The layout of a PX4 log (version 1.13 or later) of a quadrotor in the X frame. Put in your own vehicle's figures.
# By default PX4 logs the motor commands at 10 Hz, which only reveals the thrust. To fit inertia, rotor lag and latency,
# set the high rate bit (16) of SDLOG_PROFILE before the flight.
# A 1.13 log without actuator_motors is read from the PWM outputs instead.
plant: quadrotor-airframe
parameters:
  mass: 1.5
  inertia_x: 0.03
  inertia_y: 0.03
  inertia_z: 0.055
  arm: 0.25
  frame_angle: 45
  counter_rotating: 1  # PX4's front right rotor spins anticlockwise
  max_thrust: 9
  thrust_curve: 0.7
log:
  position: [vehicle_local_position.x, vehicle_local_position.y, vehicle_local_position.z]
  velocity: [vehicle_local_position.vx, vehicle_local_position.vy, vehicle_local_position.vz]
  attitude:
    columns: ["vehicle_attitude.q[0]", "vehicle_attitude.q[1]", "vehicle_attitude.q[2]", "vehicle_attitude.q[3]"]
    format: wxyz
  angular_velocity: ["vehicle_angular_velocity.xyz[0]", "vehicle_angular_velocity.xyz[1]", "vehicle_angular_velocity.xyz[2]"]
  actions:  # clockwise from the front right, which are PX4's motors 1, 4, 2 and 3
    columns: ["actuator_motors.control[0]", "actuator_motors.control[3]", "actuator_motors.control[1]", "actuator_motors.control[2]"]
    range: [0, 1]
  only: {column: vehicle_land_detected.landed, below: 0.5}
