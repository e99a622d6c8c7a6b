"""Every kind of step, lowered for 256 TPU chips. Nothing here compiles or runs on one."""

import math
import re
from typing import get_args

import jax
import pytest

from jaxpriv._distributed.hosts import AXIS
from jaxpriv._models import resnet
from jaxpriv._training.stages import synthetic_stage
from jaxpriv.config import Config, ContrastiveLoss, Defence, DefenceConfig, EncoderConfig

pytestmark = pytest.mark.slow
CHIPS, ROWS_PER_CHIP = 256, 128
BATCH = CHIPS * ROWS_PER_CHIP
POD = jax.sharding.AbstractMesh((CHIPS,), (AXIS,))


@pytest.fixture(autouse=True)
def as_on_a_tpu(monkeypatch):
    """The models choose their precision and their form of convolution by the back end."""
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    yield
    jax.clear_caches()


def largest_array(step, state, row):
    """In elements, within the program of one chip or among the whole pod's inputs."""

    def placed(shape, dtype, spec):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(POD, spec))

    state = jax.tree.map(lambda a: placed(a.shape, a.dtype, jax.P()), state)
    batch = {k: placed((BATCH, *a.shape[1:]), a.dtype, jax.P(AXIS)) for k, a in row.items()}
    # As pmap calls it, which takes no abstract mesh.
    specs = {"in_specs": (jax.P(), jax.P(AXIS)), "out_specs": jax.P(), "check_vma": False}
    split = jax.jit(jax.shard_map(step, mesh=POD, **specs))
    exported = jax.export.export(split, platforms=["tpu"])(state, batch)
    assert exported.nr_devices == CHIPS
    shapes = set(re.findall(r"tensor<((?:\d+x)+)", exported.mlir_module()))
    return max(math.prod(map(int, shape.split("x")[:-1])) for shape in shapes)


def assert_lowers_without_all_pairs(name, config):
    stage = synthetic_stage(name, config, 128, feature_size=16)
    row = stage.batches.take(slice(1))
    # The margin also catches the pairs cut into a few blocks.
    assert largest_array(stage.make_step(AXIS), jax.eval_shape(stage.init), row) < BATCH**2 / 16


@pytest.mark.parametrize(
    ("loss", "backend"),
    [*((loss, "auto") for loss in get_args(ContrastiveLoss)), ("private_unicon", "pallas")],
)
def test_an_encoders_step(loss, backend, monkeypatch):
    monkeypatch.setitem(resnet._LAYOUTS, "tiny", resnet._Layout((0,), (8,)))
    encoder = EncoderConfig(image_size=8, loss=loss)
    assert_lowers_without_all_pairs("encoder", Config(encoder, backend=backend))


@pytest.mark.parametrize(
    ("kind", "dependence"), [*((kind, "dcor") for kind in get_args(Defence)), ("both", "hsic")]
)
def test_a_defences_step(kind, dependence):
    config = Config(EncoderConfig(image_size=8), DefenceConfig(kind, dependence))
    assert_lowers_without_all_pairs("defence", config)


def test_a_step_that_gathers_the_batch_is_found_out():
    def step(state, batch):
        whole = jax.lax.all_gather(batch["x"], AXIS, tiled=True)
        return (whole @ whole.T).sum()

    assert largest_array(step, {}, {"x": jax.numpy.zeros((1, 4))}) == BATCH**2
