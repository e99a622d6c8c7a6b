import json
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpriv._checkpoints import Checkpoints
from jaxpriv._models.resnet import ResNet
from jaxpriv._runs import lock_run
from jaxpriv._training import loop
from jaxpriv._training.stages import synthetic_stage
from jaxpriv.config import Config, DefenceConfig, EncoderConfig, Schedule
from jaxpriv.errors import JaxprivError


@pytest.fixture(autouse=True)
def report_every_step(monkeypatch):
    monkeypatch.setattr(loop, "_SECONDS_PER_REPORT", 1e-9)


@pytest.fixture(scope="module")
def stage():
    """Six steps of Algorithm 1 on 16 rows in batches of 4."""
    settings = DefenceConfig("attribute", schedule=Schedule(2, 4, "adamw", 0.01, 0.0))
    whole = synthetic_stage("defence", Config(EncoderConfig(image_size=2), settings), 16)
    return whole._replace(steps=6, scan=False)


def fit(stage, folder, **options):
    with lock_run(folder, {}) as run:
        return loop.fit(stage, run, jax.devices()[:1], **options)


def logged(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line["loss"]) for line in lines]


def test_each_epoch_has_every_row_once_in_a_new_order(stage):
    first, second = np.reshape([stage.batches.positions(step) for step in range(8)], (2, 16))
    assert sorted(first) == sorted(second) == list(range(16))
    assert (first != second).any()


def test_a_run_stopped_by_signals_ends_with_the_same_bits(stage, tmp_path):
    straight = fit(stage, tmp_path / "straight", profile=True)
    assert list((tmp_path / "straight/profile/defence").rglob("*.xplane.pb"))
    for step, number in [(3, signal.SIGTERM), (5, signal.SIGINT)]:
        usual = signal.getsignal(number)

        def stop(task, done, total, step=step, number=number):
            if done == step:
                signal.raise_signal(number)

        with pytest.raises(loop.Stopped, match=f"step {step} ") as stopped:
            fit(stage, tmp_path / "run", progress=stop)
        assert (stopped.value.signal_number, signal.getsignal(number)) == (number, usual)
    with (tmp_path / "run/metrics.jsonl").open("a") as log:  # As a killed run leaves it.
        log.write('{"stage": "defence", "step": 6, "loss": 9}\n{"sta')
    jax.tree.map(np.testing.assert_array_equal, fit(stage, tmp_path / "run"), straight)
    assert logged(tmp_path / "run") == logged(tmp_path / "straight")


def test_a_run_stopped_within_an_epoch_can_go_on_by_whole_epochs(stage, tmp_path):
    def stop(task, done, total):
        if done == 1:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(loop.Stopped):
        fit(stage, tmp_path, progress=stop)
    assert fit(stage._replace(scan=True), tmp_path).step == 6


@pytest.mark.parametrize("what", ["loss", "weights"])
def test_no_checkpoint_takes_a_nan(stage, tmp_path, what):
    def step(state, batch):
        poison = jnp.where(state.step == 2, jnp.nan, 1.0)
        params = jax.tree.map(lambda p: p * poison, state.params)
        loss = poison if what == "loss" else 1.0
        return state._replace(step=state.step + 1, params=params), {"loss": loss}

    with pytest.raises(JaxprivError, match=f"{what} became NaN or infinite by step 3"):
        fit(stage._replace(make_step=lambda axis: step), tmp_path, checkpoint_every=0)
    with Checkpoints(tmp_path / "checkpoints/defence") as checkpoints:
        assert checkpoints.restore(like=jax.eval_shape(stage.init)).step == 2


def test_devices_fed_black_and_white_keep_the_statistics_of_the_whole_batch():
    pixels = np.uint8([0, 255]).repeat(2 * 4 * 4).reshape(2, 2, 4, 4, 1)
    layout = jax.eval_shape(ResNet("small").init, jax.random.key(0), pixels[0])
    rng = np.random.default_rng(0)
    variables = jax.tree.map(lambda x: rng.normal(size=x.shape).astype(np.float32), layout)

    def statistics(axis_name):
        encoder = ResNet("small", axis_name=axis_name)
        return lambda v, x: encoder.apply(v, x, train=True, mutable="batch_stats")[1]

    split = jax.pmap(statistics("batch"), "batch", in_axes=(None, 0))(variables, pixels)
    whole = jax.jit(statistics(None))(variables, pixels.reshape(4, 4, 4, 1))
    for each, wanted in zip(jax.tree.leaves(split), jax.tree.leaves(whole), strict=True):
        np.testing.assert_array_equal(*np.asarray(each))
        np.testing.assert_allclose(np.asarray(each)[0], wanted, rtol=1e-3, atol=1e-3)
