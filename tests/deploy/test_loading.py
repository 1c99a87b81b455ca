import base64
import json
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from sb3_sca import Controller, load_critic
from sb3_sca.deploy.loading import load_fitted_critic
from sb3_sca.utils.saved_models import load_model

DATA = Path(__file__).parents[1] / "data"
MODEL = DATA / "td3-0.3.0.zip"
MARKER = "pickled_marker_module"


@pytest.fixture
def write_marked_model(tmp_path, monkeypatch):
    """Return a function that copies MODEL with one attribute whose unpickling imports MARKER."""
    (tmp_path / f"{MARKER}.py").write_text("value = 0")
    monkeypatch.syspath_prepend(tmp_path)
    pickled = {":serialized:": base64.b64encode(f"c{MARKER}\nvalue\n.".encode()).decode()}

    def write_model(name, attribute):
        with zipfile.ZipFile(MODEL) as source, zipfile.ZipFile(tmp_path / name, "w") as target:
            target.writestr("data", json.dumps(json.loads(source.read("data")) | {attribute: pickled}))
            target.writestr("policy.pth", source.read("policy.pth"))
        return tmp_path / name

    yield write_model
    sys.modules.pop(MARKER, None)


@pytest.mark.parametrize("name", ["received.sca", "received.SCA", "received.critic", "received", "model.zip.sca"])
@pytest.mark.parametrize("load", [Controller.load, load_fitted_critic, load_critic])
def test_an_archive_without_the_zip_suffix_is_not_unpickled(write_marked_model, name, load):
    with pytest.raises(ValueError, match="is a zip archive"):
        load(write_marked_model(name, "policy_class"))
    assert MARKER not in sys.modules


def test_a_missing_critic_file_does_not_resolve_to_an_archive(write_marked_model):
    with pytest.raises(FileNotFoundError, match=r"received\.sca"):
        Controller.load(write_marked_model("received.sca.zip", "policy_class").with_suffix(""))
    assert MARKER not in sys.modules


def test_load_model_does_not_unpickle_a_critic_file(write_marked_model):
    with pytest.raises(ValueError, match="named as a critic file"):
        load_model(write_marked_model("received.sca", "policy_class"))
    assert MARKER not in sys.modules


def test_only_the_required_attributes_of_a_model_are_unpickled(write_marked_model):
    assert load_fitted_critic(write_marked_model("model.zip", "policy_class")).model.task.plant == "pmsm"
    controller = Controller.load(write_marked_model("model.zip", "lr_schedule").with_suffix(""))
    assert controller.critic.improve == "actor"
    assert MARKER not in sys.modules


def test_a_critic_file_may_have_the_zip_suffix(tmp_path):
    shutil.copy(DATA / "agent-0.3.0.sca", tmp_path / "critic.zip")
    assert load_fitted_critic(tmp_path / "critic.zip").fingerprint == load_critic(DATA / "agent-0.3.0.sca").fingerprint


@pytest.mark.parametrize("load", [Controller.load, load_fitted_critic, load_model])
def test_a_corrupt_or_truncated_model_is_refused(load, tmp_path):
    path = tmp_path / "model.zip"
    with zipfile.ZipFile(MODEL) as archive:
        members = archive.infolist()
    for member in members:
        content = bytearray(MODEL.read_bytes())
        content[member.header_offset + len(member.FileHeader()) + member.compress_size // 2] ^= 1
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"model.zip is corrupt: {member.filename} fails its CRC"):
            load(path)
    for size in np.linspace(0, len(content) - 1, 5, dtype=int):
        path.write_bytes(MODEL.read_bytes()[:size])
        with pytest.raises(ValueError, match=r"model\.zip.*truncated"):
            load(path)
