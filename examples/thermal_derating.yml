# A limit that varies: the drive lowers its current limit as it heats up, and reports only constraint activity.
plant: dc-motor
conditions:
  resistance: [0.0112, 0.032]
  current_limit: {range: [100, 210], source: constraint}
schedule: {kind: gradual, duration: 400, before: {}, after: {resistance: 0.028, current_limit: 120}}
