"""A process that dies, or whose disk fills. experiments/pod_kills.py does it at full length."""

import os
import resource
import shutil
import signal
import time

import numpy as np
import pytest

from tests.pods.processes import Host
from tests.pods.runs import ON_FEATURES, assert_same, logged, restored, saved_steps

pytestmark = pytest.mark.slow
COMMAND = f"{ON_FEATURES} --epochs 12 --out"


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_at_the_audit():
    from jaxpriv.pipeline import _training

    _training.assess = lambda *arguments, **options: die()


def die_while_removing_a_checkpoint():
    from orbax.checkpoint._src.path import deleter

    def remove_half(self, step):
        shutil.rmtree(self._directory / str(step) / "default")
        die()

    deleter.StandardCheckpointDeleter.delete = remove_half


def fill_the_disk():
    """No file can grow past a few kilobytes, which is room for the logs and not for a save."""
    import jax

    jax.config.update("jax_persistent_cache_min_compile_time_secs", float("inf"))
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))


def train(home, run, prepare=die_at_the_audit):
    return Host(f"{COMMAND} {run}", home, prepare=prepare)


def assert_ends_as(straight, home, run):
    host = train(home, run)
    assert host.status() == -signal.SIGKILL, host.output
    for stage in ("defence", "model"):
        assert_same(restored(run, stage), restored(straight, stage))
    losses = [[(line["step"], line["loss"]) for line in logged(each)] for each in (run, straight)]
    assert losses[0] == losses[1]


@pytest.fixture(scope="module")
def straight(home, tmp_path_factory):
    run = tmp_path_factory.mktemp("straight")
    assert train(home, run).status() == -signal.SIGKILL
    assert saved_steps(run) == [60]
    return run


def test_a_run_that_is_killed_again_and_again_ends_with_the_same_bits(home, straight, tmp_path):
    for delay in np.random.default_rng(0).uniform(0, 0.05, 3):
        host, before = train(home, tmp_path), set(tmp_path.glob("checkpoints/*/*"))
        # A new folder is a save that has begun.
        host.wait_for(lambda before=before: set(tmp_path.glob("checkpoints/*/*")) - before)
        time.sleep(delay)
        host.process.kill()
        host.status()
    assert train(home, tmp_path, die_while_removing_a_checkpoint).status() == -signal.SIGKILL
    assert_ends_as(straight, home, tmp_path)


def test_a_full_disk_leaves_the_last_checkpoint_whole(home, straight, tmp_path):
    train(home, tmp_path, die_while_removing_a_checkpoint).status()
    before = restored(tmp_path, "defence")
    host = train(home, tmp_path, fill_the_disk)
    assert host.status() == 2, host.output
    assert "cannot be written: File too large" in host.output, host.output
    assert "Traceback" not in host.output
    assert_same(restored(tmp_path, "defence"), before)
    assert_ends_as(straight, home, tmp_path)
