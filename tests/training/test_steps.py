"""Every kind of step, on one device against four. Plain SGD shows a gradient of the wrong size."""

import jax
import numpy as np
import pytest

from jaxpriv._labelled import Columns, Labels
from jaxpriv._models import resnet
from jaxpriv._training import defence
from jaxpriv._training.devices import fit_batch, run_steps
from jaxpriv._training.stages import defence_stage, synthetic_stage
from jaxpriv._training.state import combine
from jaxpriv.config import Augmentation, Config, DefenceConfig, EncoderConfig, Schedule
from jaxpriv.errors import JaxprivError

pytestmark = pytest.mark.slow
ROWS = 32
ONE_STEP = Schedule(1, ROWS, "sgd", 0.1, 1e-4)


def assert_splitting_changes_nothing(stage):
    first = jax.device_get(stage.init())
    (_, one, one_metrics), (_, four, four_metrics) = (
        next(run_steps(stage, jax.tree.map(np.array, first), jax.devices()[:n])) for n in (1, 4)
    )
    for a, b in zip(*map(jax.tree.leaves, [(one, one_metrics), (four, four_metrics)]), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-3, atol=2e-5)
        assert all(np.array_equal(shard.data, b) for shard in b.addressable_shards)
    for name, part in first.params.items():
        moves = jax.tree.map(lambda a, b: np.abs(a - np.asarray(b)).max(), part, one.params[name])
        assert max(jax.tree.leaves(moves)) > 1e-3, name


@pytest.mark.parametrize(
    "loss", ["nt_xent", "supcon", "unicon", "private_supcon", "private_unicon"]
)
def test_a_contrastive_step_is_the_same_on_four_devices(loss, monkeypatch):
    monkeypatch.setitem(resnet._LAYOUTS, "tiny", resnet._Layout((0,), (8,)))  # Compiles quickly.
    augmentation = Augmentation(flip=True, grey=0.2)
    encoder = EncoderConfig(image_size=4, loss=loss, augmentation=augmentation, schedule=ONE_STEP)
    assert_splitting_changes_nothing(synthetic_stage("encoder", Config(encoder), ROWS))


@pytest.mark.parametrize(
    ("kind", "dependence"),
    [("none", "dcor"), ("attribute", "dcor"), ("reconstruction", "hsic"), ("both", "dcor")],
)
def test_a_defence_step_is_the_same_on_four_devices(kind, dependence):
    settings = DefenceConfig(kind, dependence, schedule=ONE_STEP)
    config = Config(EncoderConfig(image_size=4), settings)
    stage = synthetic_stage(
        "defence", config, ROWS, feature_size=6, columns=Columns((2, 2), (3, 2))
    )
    if settings.traits.hides_attribute:  # An untrained adversary has no advantage to take away.
        stage.batches.arrays["blind_losses"][:] += 5
    assert_splitting_changes_nothing(stage)


@pytest.mark.parametrize("kind", ["attribute", "reconstruction"])
def test_a_defence_lowers_its_own_term_and_keeps_the_target(kind):
    rng = np.random.default_rng(0)
    target, secret = rng.integers(2, size=(2, 512, 1), dtype=np.int32)
    features = np.hstack([2 * target - 1, 2 * secret - 1]) + rng.normal(0, 0.2, (512, 2))
    features = features.astype(np.float32)
    settings = DefenceConfig(
        kind, feature_noise=0.0, schedule=Schedule(60, 64, "adamw", 0.002, 0.0)
    )
    labels = Labels(target, secret, Columns((2,), (2,)), np.arange(512))
    stage = defence_stage(Config(defence=settings), features, features, labels)
    *_, (_, _, metrics) = run_steps(stage, stage.init(), jax.devices()[:1])
    assert metrics["target_loss"] < 0.05
    # With a weight of 0, the adversary's loss ends near 0 and the dependence near 1.
    if kind == "attribute":
        assert metrics["adversary_loss"] > 0.3 and metrics["loss"] >= 0
    else:
        assert metrics["dependence"] < 0.3


def test_a_bfloat16_step_keeps_float32_state():
    encoder = EncoderConfig("resnet18", 32, precision="bfloat16", schedule=ONE_STEP)
    stage = synthetic_stage("encoder", Config(encoder), ROWS)
    state = jax.eval_shape(stage.init)
    traced = jax.jit(stage.make_step(None)).trace(state, stage.batches.take(slice(None)))
    convolutions = [e for e in traced.jaxpr.eqns if e.primitive.name == "conv_general_dilated"]
    assert {e.outvars[0].aval.dtype.name for e in convolutions} == {"bfloat16"}
    before, after = ([x.dtype for x in jax.tree.leaves(s)] for s in (state, traced.out_info[0]))
    assert before == after


def test_streamed_data_trains_as_resident_data_does():
    settings = DefenceConfig("none", schedule=Schedule(2, 8, "sgd", 0.1, 0.0))
    stage = synthetic_stage("defence", Config(EncoderConfig(image_size=2), settings), 30)
    resident, streamed = (
        list(run_steps(stage, stage.init(), jax.devices()[:n], resident=n == 1))[-1] for n in (1, 2)
    )
    assert resident[0] == streamed[0] == 6
    for a, b in zip(jax.tree.leaves(resident[1]), jax.tree.leaves(streamed[1]), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5)


def test_a_batch_that_does_not_divide_is_refused_with_both_numbers():
    with pytest.raises(JaxprivError, match=r"6 rows .* 4 devices"):
        fit_batch(ONE_STEP.replace(batch_size=6), 100, 4)
    assert fit_batch(ONE_STEP, 10, 4).batch_size == 8


def test_a_blind_adversary_knows_the_shares_within_each_target():
    targets, private = np.array([[0, 0, 0, 0, 1, 1]]).T, np.array([[0, 0, 0, 1, 1, 1]]).T
    within, overall = (
        np.exp(-defence.blind_losses(DefenceConfig("both", given_targets=given), targets, private))[
            :, 0
        ]
        for given in (True, False)
    )
    np.testing.assert_allclose(within, [0.75, 0.75, 0.75, 0.25, 1, 1], rtol=1e-6)
    np.testing.assert_allclose(overall, 0.5, rtol=1e-6)


def test_forty_columns_combine_without_losing_the_first():
    codes = np.vstack([np.zeros(40, np.int32), np.eye(40, dtype=np.int32)])
    assert len(np.unique(combine(codes, (2,) * 40))) == 41
