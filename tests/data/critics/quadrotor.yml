plant: quadrotor
