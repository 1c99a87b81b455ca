plant: servo
fit: {trajectories: 500, updates: 1000}
