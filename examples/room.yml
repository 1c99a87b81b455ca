env: HeatedRoom-v0
conditions: {loss: [60, 180], power: [3000, 6000]}
