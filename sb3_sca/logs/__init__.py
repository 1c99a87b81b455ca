"""Read recorded logs, replay the estimator over them (``identify``), and fit a plant to them (``calibrate``).

Reading: ``recordings.load_log`` calls ``reading.read_log``, which uses ``formats`` (``csv_logs``, ``parquet_logs``,
``px4_logs``), ``columns``, ``units``, ``clocks``, ``resampling`` and ``flights``.
Identification: ``replay`` and ``log_analysis``. Calibration: ``calibration``, which minimizes ``loss``.
Both predict with ``prediction`` (kernels in ``observer``), and report through ``summary_text`` and ``report``.
"""
