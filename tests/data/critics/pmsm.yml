plant: pmsm
fit: {trajectories: 500, updates: 1000}
