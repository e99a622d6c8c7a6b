"""Which folder a command resumes, and with which settings."""

import json

import jax
import numpy as np
import pytest

from jaxpriv._checkpoints import Checkpoints
from jaxpriv._training.devices import scale
from jaxpriv.config import preset
from jaxpriv.errors import JaxprivError
from jaxpriv.pipeline._resume import start_or_resume

DATA = {"rows": 10**6, "preparation": {"size": 8}}
CONFIG = preset(defence="both")


def start(out, devices, config=CONFIG, data=DATA, named=False):
    """The folder and the encoder's batch size, with the CPU's devices taken for accelerators."""

    def config_for(hardware, further_test_people):
        pod = hardware._replace(accelerators=True)
        schedule = scale("encoder", config.encoder.schedule, "auto", 10**6, pod)
        return config.replace(encoder=config.encoder.replace(schedule=schedule))

    with start_or_resume(out, "data", data, config_for, 0, jax.devices()[:devices], named) as (
        run,
        settled,
    ):
        if not run.has_checkpoint():
            with Checkpoints(run.checkpoints("encoder")) as checkpoints:
                checkpoints.save(1, {"w": np.zeros(1)})
    return run.folder, settled.encoder.schedule.batch_size


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_run_keeps_its_folder_and_batch_on_other_devices():
    folder, size = start(None, 4)
    assert size == 512 and start(None, 2) == start(folder, 8) == (folder, 512)
    assert start(None, 4, CONFIG.replace(seed=1))[0] != folder
    with pytest.raises(JaxprivError, match="began with a batch of 512 rows, which 3 devices"):
        start(folder, 3)


def test_a_run_of_an_earlier_version_resumes_unless_a_new_setting_is_used():
    folder, _ = start("runs/data-0123abcd", 1)
    record = json.loads((folder / "run.json").read_text())
    del record["config"]["seed"]
    (folder / "run.json").write_text(json.dumps(record))
    assert start(None, 4, data=DATA | {"new": 1}) == (folder, 64)
    with pytest.raises(JaxprivError, match="seed was 0 and is now 1"):
        start(folder, 1, CONFIG.replace(seed=1))


def test_a_run_keeps_the_default_encoder_of_its_day_unless_another_is_named():
    small, resnet = (
        CONFIG.replace(encoder=CONFIG.encoder.replace(architecture=name))
        for name in ("small", "resnet18")
    )
    other = start(None, 1, resnet, named=True)[0]
    folder = start(None, 1, small, named=True)[0]
    assert start(None, 1)[0] == start(folder, 1)[0] == folder != other
    for out, named in ((folder, True), (other, False)):
        with pytest.raises(JaxprivError, match="architecture"):
            start(out, 1, named=named)
