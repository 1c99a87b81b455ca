plant: dc-motor
conditions:
  resistance: [0.0112, 0.032]
  current_limit: {range: [100, 210], source: constraint}
schedule: {kind: gradual, duration: 400, before: {}, after: {resistance: 0.028, current_limit: 120}}
fit: {trajectories: 500, updates: 1000}
