import json
import os
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

from sb3_sca.config.tasks import load_task
from sb3_sca.critic.storage import load_critic, save_critic
from sb3_sca.offline.cache import build_model, get_cache_path
from sb3_sca.utils.files import write_atomically

STORED_CRITICS = Path(__file__).parent / "data/critics"


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    """Share one critic cache among this run's workers and subprocesses. SB3_SCA_TEST_CACHE keeps it between runs."""
    output_directory = tmp_path_factory.getbasetemp()
    fresh = (output_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else output_directory) / "critics"
    os.environ["SB3_SCA_CACHE"] = os.environ.get("SB3_SCA_TEST_CACHE", str(fresh))
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def reference():
    """Transitions and optima from an independent implementation."""
    return json.loads((Path(__file__).parent / "data/quadrotor.json").read_text())


@pytest.fixture(scope="session")
def quadrotor():
    return build_model("quadrotor")


@pytest.fixture(scope="session")
def stored_critic(_isolated):
    """Load data/critics/NAME.sca, and put it in the cache, so that a test that names its task fits nothing.

    To renew one, run `sb3-sca fit NAME.yml --out NAME.sca --overwrite` in that directory.
    """

    @cache
    def load(name):
        path = STORED_CRITICS / f"{name}.sca"
        write_atomically(get_cache_path(load_task(path.with_suffix(".yml"))), path.read_bytes())
        return load_critic(path)

    return load


@pytest.fixture(scope="session")
def critic(stored_critic):
    return stored_critic("quadrotor")


@pytest.fixture
def critic_file(critic, tmp_path):
    save_critic(critic, tmp_path / "quadrotor.sca")
    return tmp_path / "quadrotor.sca"


@pytest.fixture(scope="session")
def pendulum(stored_critic):
    return stored_critic("pendulum")


@cache
def cache_onnx_registry():
    """torch's ONNX exporter rebuilds its table of operators on every call, which is over half of an export's time."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    ONNXRegistry.from_torchlib = staticmethod(cache(ONNXRegistry.from_torchlib))


def pytest_runtest_setup(item: pytest.Item):
    if item.get_closest_marker("slow"):  # only these export, and the import takes seconds
        cache_onnx_registry()


def pytest_collection_modifyitems(items):
    """Start with the zoo's tests, which take minutes. At the end, they would leave the other workers idle."""
    items.sort(key=lambda item: item.path.name != "test_zoo.py")
