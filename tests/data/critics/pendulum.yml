env: Pendulum-v1
conditions: {m: [0.4, 2.5], g: [5.6, 18.0]}
fit: {base_steps: 0, sweeps: 240, transitions: 24000, updates: 1000, validation_cases: 24}
