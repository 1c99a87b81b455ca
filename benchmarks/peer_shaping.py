"""Choose the peers' reward for each plant with state limits, from five runs of SAC given η̂ on a separate tuning seed.

python benchmarks/peer_shaping.py [pmsm] [dc-motor] [vehicle]
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

from sb3_sca.evaluation.baselines.peers import PEERS, PeerObservationEncoder, train_peer
from sb3_sca.evaluation.baselines.vanilla_settings import load_vanilla_settings
from sb3_sca.evaluation.peer_arms import ConditionedPolicyController
from sb3_sca.evaluation.scenarios import make_switch_scenario
from sb3_sca.evaluation.trial import run_trial
from sb3_sca.offline.cache import build_model
from sb3_sca.wrappers.shaping import TUNED, Shaping

CANDIDATES = Shaping(24, 0), Shaping(6, 1), Shaping(24, 1), Shaping(100, 1), Shaping(24, 5)
PEER = PEERS["sac_estimate"]
SEED = 20_000

for name in sys.argv[1:] or ("pmsm", "dc-motor", "vehicle"):
    model = build_model(name)
    settings = load_vanilla_settings(model.task, "sac", 200_000).hyperparameters
    for shaping in CANDIDATES:
        TUNED[name] = shaping  # read by train_peer
        with tempfile.TemporaryDirectory() as log_directory:
            sac = train_peer(model, PEER, settings, SEED, Path(log_directory))
        make_controller = partial(ConditionedPolicyController, sac, model, PeerObservationEncoder(model))
        trial = run_trial(model, make_controller, make_switch_scenario(model), 48, SEED)
        print(
            f"{name}, {shaping}: cost {trial.cost.sum(axis=0).mean():.4g}, "
            f"{trial.violation.sum()} violations, {trial.ended[-1].sum()} crashes",
            flush=True,
        )
