env: Pendulum-v1
conditions: {m: [0.4, 2.5], g: [5.6, 18.0]}
