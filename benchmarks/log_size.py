"""CPU time and peak memory of reading CSV logs up to the size limit, each in a separate process.

python benchmarks/log_size.py DIRECTORY   # needs 256 MiB there
"""

import subprocess
import sys
from pathlib import Path

import numpy as np

READER_SCRIPT = """
import resource, sys, time
from pathlib import Path
from sb3_sca.config.tasks import load_task
from sb3_sca.logs.recordings import build_log_model, load_log

def get_peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6

model = build_log_model(load_task(sys.argv[1]))
initial_peak = get_peak_megabytes()
start_time = time.process_time()
row_count = len(load_log(model, Path(sys.argv[2])).actions)
seconds = time.process_time() - start_time
print(f"{row_count:,} rows in {seconds:.1f} s of CPU; peak {get_peak_megabytes():.0f} MB, {initial_peak:.0f} before")
"""
NANOBENCH = str(Path(__file__).parents[1] / "examples/nanobench.yml")
NANOBENCH_HEADER = "t,px,py,pz,vx,vy,vz,qx,qy,qz,qw,imu_gyro_x,imu_gyro_y,imu_gyro_z,pwr_pm_vbat"
NANOBENCH_HEADER += ",motor_motor_m1,motor_motor_m2,motor_motor_m3,motor_motor_m4"
CASES = [("pmsm", 1e-4, "time,i_d,i_q,omega,u_d,u_q"), (NANOBENCH, 0.01, NANOBENCH_HEADER)]  # task, dt, header

path = Path(sys.argv[1]) / "large.csv"
for task, dt, header in CASES:
    values = np.random.default_rng(0).uniform(0, 0.7, (1000, header.count(",")))
    rows = [",".join(f"{value:.5f}" for value in row) for row in values]
    if task == NANOBENCH:  # the motor commands of a hover
        rows = [row.rsplit(",", 4)[0] + ",50000" * 4 for row in rows]
    with path.open("w") as stream:
        stream.write(header + "\n")
        step = 0
        for mebibytes in (64, 256):
            while stream.tell() < mebibytes * 2**20 - 200_000:
                stream.write("".join(f"{(step + k) * dt:.4f},{row}\n" for k, row in enumerate(rows)))
                step += len(rows)
            stream.flush()
            print(f"{Path(task).stem}, {mebibytes} MiB: ", end="", flush=True)
            subprocess.run([sys.executable, "-c", READER_SCRIPT, task, path], check=True)
path.unlink()
