"""Calibrate on two real flights and evaluate on others, as `sb3-sca calibrate` and `sb3-sca identify` do.

python benchmarks/real_logs.py nanobench DIRECTORY   # CSV files from github.com/syediu/nanobench-iros2026
python benchmarks/real_logs.py crazypad DIRECTORY    # from github.com/AerialRoboticsUUST/CrazyPAD, decoded to CSV

Each flight (for CrazyPAD, each healthy*.csv) is held out in turn, and the next two are calibrated on. The example task
file gives the layout, and its first comment the parameters.
"""

import argparse
import re
import time
from pathlib import Path

from sb3_sca.config.tasks import load_task
from sb3_sca.logs.calibrated_task import build_calibrated_task
from sb3_sca.logs.calibration import calibrate
from sb3_sca.logs.log_analysis import analyze_log
from sb3_sca.logs.recordings import DraftModel, load_log
from sb3_sca.logs.replay import replay_log

EXAMPLES = Path(__file__).parents[1] / "examples"


def calibrate_example(task_path, log_paths, horizon):
    names = re.search(r"--parameters (\S+)", task_path.read_text())[1].split(",")
    task = load_task(task_path)
    model = DraftModel(task)
    start_time = time.process_time()
    logs = [load_log(model, path) for path in log_paths]
    calibration = calibrate(model, logs, names, horizon)
    values = ", ".join(f"{name} {interval.value:.3g}" for name, interval in calibration.parameters.items())
    print(f"  {values}, delay {calibration.delay.value}; {time.process_time() - start_time:.0f} s of CPU")
    return DraftModel(build_calibrated_task(task, model, logs, calibration)[0])


def evaluate_log(model, path, dataset):
    log = load_log(model, path)
    replay = replay_log(model, log)
    analysis = analyze_log(model, log, replay)
    if dataset == "nanobench":
        rows = analysis.metrics.prediction.query("quantity == 'position [m]' and steps in (10, 50)").itertuples()
        results = [
            f"{row.time:g} s: {100 * row.model:.2f} cm, {row.model / row.naive:.2f} of constant velocity's "
            f"({row.nominal / row.naive:.2f} at η₀)"
            for row in rows
        ]
    else:
        rows = analysis.conditions.itertuples()
        results = [f"{row.Index} {row.median / row.nominal - 1:+.1%}{' CHANGED' * row.changed}" for row in rows]
    print(f"  {path.stem}: {'; '.join(results)}; flagged {replay.n_rejected / log.usable.sum():.1%}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", choices=["nanobench", "crazypad"])
    parser.add_argument("log_directory", type=Path)
    parser.add_argument("--horizon", type=int, default=50)
    options = parser.parse_args()
    paths = sorted(options.log_directory.glob("*.csv"))
    healthy_paths = [path for path in paths if options.dataset == "nanobench" or path.name.startswith("healthy")]
    damaged_paths = [path for path in paths if path not in healthy_paths]
    for index, held_out_path in enumerate(healthy_paths):
        training_paths = [healthy_paths[(index + offset) % len(healthy_paths)] for offset in (1, 2)]
        print(f"Calibrated on {training_paths[0].stem} and {training_paths[1].stem}:")
        model = calibrate_example(EXAMPLES / f"{options.dataset}.yml", training_paths, options.horizon)
        for path in [held_out_path, *damaged_paths]:
            evaluate_log(model, path, options.dataset)
