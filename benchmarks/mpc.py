"""How much longer a step of the ``mpc`` arm takes than one of the ``estimated`` arm, at equal cost.

Equal cost is the shortest horizon that, on the switch scenario, costs at most 0.5% more over whole runs and at most 5%
more after the change. A step's time is the mean CPU time for one plant, including the filter that both use.

python benchmarks/mpc.py [TASK | CRITIC.sca]...
"""

import sys
import time
from functools import partial

import numpy as np

from sb3_sca import load_critic
from sb3_sca.evaluation.arms import EstimatingController, MPCController, StructuredCriticController
from sb3_sca.evaluation.scenarios import make_switch_scenario
from sb3_sca.evaluation.trial import run_trial
from sb3_sca.models.simulation import make_batch_simulator, rollout
from sb3_sca.offline.cache import cached_fit

HORIZONS = (1, 2, 4, 8, 12, 16, 20, 24, 32, 48, 64)
RUNS = 24
SEED = 2000
TIMED_RUNS = 3
PASSES = 5


def compute_costs(model, make_controller):
    scenario = make_switch_scenario(model)
    cost = run_trial(model, make_controller, scenario, RUNS, SEED).cost
    return np.array([cost.sum(), cost[scenario.recovery].sum()])


def record_run(model, make_controller, seed):
    """Return a controller's (time step, action) pairs in one run. Replaying them times it without the simulator."""
    simulator = make_batch_simulator(model, make_switch_scenario(model), 1, seed)
    controller = make_controller(1)
    steps = []

    def act(time_step, active_mask):
        action = controller.act(time_step).copy()
        steps.append((time_step, action))
        return action

    rollout(simulator, act)
    return steps


def time_replay(make_controller, runs):
    seconds = 0.0
    for steps in runs:
        controller = make_controller(steps)
        start_time = time.thread_time()
        for time_step, _ in steps:
            controller.act(time_step)
        seconds += time.thread_time() - start_time
    return 1e6 * seconds / sum(map(len, runs))


def make_filter_only_controller(model, steps):
    """Return a controller that runs the filter, and replays the recorded actions."""
    actions = (action for _, action in steps)
    return EstimatingController(model, lambda *_: next(actions), 1)


def compare_with_mpc(name):
    critic = load_critic(name) if name.endswith(".sca") else cached_fit(name)
    model = critic.model
    estimated = partial(StructuredCriticController, critic)
    estimated_costs = compute_costs(model, estimated)
    for horizon in HORIZONS:
        mpc = partial(MPCController, model, horizon)
        total_ratio, after_change_ratio = compute_costs(model, mpc) / estimated_costs
        print(
            f"{model.task.name}, horizon {horizon}: {total_ratio:.4f} times our cost, "
            f"and {after_change_ratio:.4f} after the change"
        )
        if total_ratio <= 1.005 and after_change_ratio <= 1.05:
            break
    estimated_runs, mpc_runs = (
        [record_run(model, arm, SEED + run) for run in range(TIMED_RUNS)] for arm in (estimated, mpc)
    )
    arms = (
        (lambda _: estimated(1), estimated_runs),
        (lambda _: mpc(1), mpc_runs),
        (partial(make_filter_only_controller, model), estimated_runs),
    )
    estimated_time, mpc_time, filter_time = np.median(
        [[time_replay(*arm) for arm in arms] for _ in range(PASSES)], axis=0
    )
    print(
        f"  ours {estimated_time:.0f} µs, MPC {mpc_time:.0f} µs ({mpc_time / estimated_time:.1f} times), "
        f"the filter alone {filter_time:.0f} µs",
        flush=True,
    )


for name in sys.argv[1:] or ("quadrotor", "pmsm", "dc-motor", "vehicle"):
    compare_with_mpc(name)
