"""The arms of a comparison: their names, their offline training or tuning, and their controllers."""

import io
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sb3_sca.critic.critic import Critic
from sb3_sca.evaluation import arms, peer_arms
from sb3_sca.evaluation.baselines import tuning
from sb3_sca.evaluation.baselines.peers import PEERS, PeerObservationEncoder, get_algorithm_class, train_peer
from sb3_sca.evaluation.baselines.rma import train_rma
from sb3_sca.evaluation.baselines.vanilla_settings import Hyperparameters, load_vanilla_settings
from sb3_sca.evaluation.direct import DirectAdaptationController
from sb3_sca.evaluation.jobs import Job, compute_digest
from sb3_sca.models.compiled.plant_model import PlantModel
from sb3_sca.models.model import Model
from sb3_sca.wrappers.shaping import get_shaping

QUICK_ARMS = ("fixed", "direct", "oracle", "estimated")
CRITIC_ARMS = (*QUICK_ARMS, "identified_model")
PLANT_ARMS = ("optimal", "mpc", "classical")
PEER_ARMS = ("td3_online", "sac_online", *PEERS)
PRIVILEGED_ARMS = ("oracle", "optimal")
ARMS = (*CRITIC_ARMS, *PLANT_ARMS, *PEER_ARMS)


class LoadedArm(NamedTuple):
    make_controller: arms.ControllerFactory
    offline_seconds: float
    weight_bytes: int = 0
    mpc_horizon: int | None = None


class ControllerSpec(NamedTuple):
    """An arm with one training seed. It is sent to the workers, which call ``load``."""

    arm: str
    seed: int
    model: Model
    critic: Critic | None
    training_result: bytes  # the output of ``make_training_job``: a saved SB3 model, JSON, or empty

    def load(self) -> LoadedArm:
        if self.arm in PEER_ARMS:
            return self._load_peer_arm()
        tuned = json.loads(self.training_result or b'{"value": null, "seconds": 0}')
        if self.critic is not None:
            return self._load_critic_arm(self.critic, tuned["value"], tuned["seconds"])
        return self._load_plant_arm(tuned["value"], tuned["seconds"])

    def _load_critic_arm(self, critic: Critic, learning_rate: float, tuning_seconds: float) -> LoadedArm:
        factories: dict[str, arms.ControllerFactory] = {
            "fixed": partial(arms.NominalController, critic),
            "direct": partial(DirectAdaptationController, critic, learning_rate),
            "oracle": partial(arms.OracleController, critic),
            "estimated": partial(arms.StructuredCriticController, critic),
            "identified_model": partial(arms.StructuredCriticController, critic, reconfigure=False),
        }
        weight_bytes = sum(len(network.graph) for network in (critic.network, critic.actor) if network)
        return LoadedArm(factories[self.arm], critic.report["seconds"] + tuning_seconds, weight_bytes)

    def _load_plant_arm(self, tuned_value: Any, seconds: float) -> LoadedArm:
        model = self.model
        assert isinstance(model, PlantModel)
        if self.arm == "optimal":
            return LoadedArm(partial(arms.OptimalController, model), seconds)
        if self.arm == "mpc":
            return LoadedArm(partial(arms.MPCController, model, tuned_value), seconds, mpc_horizon=tuned_value)
        gains = np.array(tuned_value)
        return LoadedArm(
            lambda n: arms.EstimatingController(model, tuning.make_classical_controller(model, gains), n), seconds
        )

    def _load_peer_arm(self) -> LoadedArm:
        model = self.model
        peer = PEERS[self.arm.removesuffix("_online")]
        algorithm = get_algorithm_class(peer.algorithm).load(io.BytesIO(self.training_result), device="cpu")
        networks = [algorithm.actor]
        factory: arms.ControllerFactory
        if self.arm.endswith("_online"):
            networks = [algorithm.policy]
            factory = partial(peer_arms.OnlineRLController, algorithm, model)
        elif peer.encodes_history:
            networks.append(algorithm.sca_encoder)
            factory = partial(peer_arms.RMAController, algorithm, model)
        elif peer.observes_estimate:
            factory = partial(peer_arms.ConditionedPolicyController, algorithm, model, PeerObservationEncoder(model))
        else:
            factory = partial(peer_arms.FrozenPolicyController, algorithm, model)
        weight_bytes = sum(parameter.nbytes for network in networks for parameter in network.parameters())
        return LoadedArm(factory, algorithm.sca_seconds, weight_bytes)


def _run_training(model: Model, name: str, settings: Hyperparameters, seed: int, log_directory: Path) -> bytes:
    peer = PEERS[name]
    train = partial(train_rma, model) if peer.encodes_history else partial(train_peer, model, peer)
    stream = io.BytesIO()
    train(settings, seed, log_directory / "training" / f"{name}_{seed}").save(stream)
    return stream.getvalue()


def _run_tuning(tune_arm: Callable[[], Any], log_directory: Path) -> bytes:
    start_time = time.perf_counter()
    value = np.asarray(tune_arm()).tolist()
    return json.dumps({"value": value, "seconds": time.perf_counter() - start_time}).encode()


def make_training_job(arm: str, seed: int, critic: Critic, peer_steps: int, code_digest: str) -> Job | None:
    """Return the job that trains or tunes ``arm``, if it needs one.

    :param code_digest: Identifies the package and the task's equations.
    """
    model = critic.model
    key = compute_digest(model.get_resolved_task().model_dump(mode="json", exclude={"fit"}), code_digest)
    if arm in PEER_ARMS:
        name = arm.removesuffix("_online")
        settings = load_vanilla_settings(model.task, PEERS[name].algorithm.lower(), peer_steps).hyperparameters
        key = compute_digest(key, settings, get_shaping(model))
        return Job(f"{name}-{seed}", key, ".zip", partial(_run_training, model, name, settings, seed))
    tuners: dict[str, Callable[[], Any]] = {"direct": partial(tuning.tune_direct_learning_rate, critic)}
    if isinstance(model, PlantModel):
        tuners["classical"] = partial(tuning.tune_classical_gains, model)
        tuners["mpc"] = partial(tuning.tune_mpc_horizon, model)
    if arm == "direct":
        key = compute_digest(key, critic.fingerprint)
    return Job(f"tune-{arm}", key, ".json", partial(_run_tuning, tuners[arm])) if arm in tuners else None
