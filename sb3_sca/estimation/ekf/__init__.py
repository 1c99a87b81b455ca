"""The joint extended Kalman filter (EKF) on a plant's state and its normalized condition θ.

Start at ``joint_ekf.JointEKF``. ``step`` is one filter step, ``kalman`` and ``algebra`` are the textbook equations, and
``measurement_noise``, ``change_detection`` and ``process_noise`` adapt R, θ's covariance and Q. docs/sensors.md gives
the measured benefit of each adaptive layer. Each module's ``CONFIG`` is a compile-time constant of its kernels.

Notation:

- δ is the state error in tangent coordinates, of size ``n_x``. ``covariance`` is that of (δ, θ).
- The joint vector is (δ, θ, signals, outputs), and ``joint`` is its covariance. Signals are the observed cost and
  constraint activity. Outputs are y = h(x; θ), if the plant has a measurement map h.
- A channel is a measurable scalar: an entry of (δ, signals, outputs).
- z is a normalized innovation: measured minus predicted, in standard deviations.

Kernels use explicit loops, because Numba compiles them faster than array expressions and they allocate nothing.
"""
