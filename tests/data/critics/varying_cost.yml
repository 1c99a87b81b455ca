plant: dc-motor
conditions:
  inertia: [0.0125, 0.1]
  current_weight: {range: [1e-7, 2e-5], scale: log, source: cost}
fit: {trajectories: 500, updates: 1000}
