"""What differs on accelerators, as far as a CPU can show it."""

import re
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxpriv import losses
from jaxpriv._distributed import hosts
from jaxpriv._models.resnet import convolve, on_any_platform
from jaxpriv._training import defence, devices
from jaxpriv._training.stages import synthetic_stage
from jaxpriv.bench._cases import Case
from jaxpriv.bench._timing import check_loss, time_loss
from jaxpriv.config import preset
from jaxpriv.errors import JaxprivError
from jaxpriv.pipeline import _model as model
from jaxpriv.release import code
from jaxpriv.release.reader import Reader


@pytest.mark.parametrize(("platform", "is_cached"), [("cpu", False), ("gpu", False), ("tpu", True)])
def test_d8_programs_that_span_hosts_stay_out_of_the_cache(platform, is_cached):
    pod = [SimpleNamespace(platform=platform, process_index=host) for host in range(2)]
    with hosts.compiling_alike(pod):
        assert (jax.config.jax_persistent_cache_min_compile_time_secs < np.inf) == is_cached


def test_a_private_part_of_jax_that_has_moved_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax._src.distributed", SimpleNamespace())
    assert hosts.exchange(7) == [7]
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with pytest.raises(JaxprivError, match="has moved"):
        hosts.exchange()


def test_d9_a_case_that_the_compiler_refuses_costs_no_other(monkeypatch):
    class MosaicError(Exception):
        pass

    def refuse(*arguments):
        raise MosaicError("Ran out of memory in memory space vmem.")

    monkeypatch.setattr(Case, "value_and_grad", refuse)
    assert "vmem" in time_loss(Case("supcon", 48, 8), "pallas").skipped
    checked = check_loss(Case("supcon", 48, 8), "pallas")
    assert not checked.passed and "vmem" in checked.failure


def test_d11_what_is_released_and_audited_takes_float32_products():
    config, x = preset(defence="both"), np.ones((4, 8), np.float32)
    stage = synthetic_stage("defence", config, 256, feature_size=8)
    params, settings = stage.init().params, config.defence
    plain = defence.classifier(preset().defence, (2, 2)).init(jax.random.key(0), x)["params"]
    classes = stage.make_step.args[1].targets
    words = code.Code([np.ones((3, 3))], np.ones((8, 1)), np.ones((1, 4)))

    def everything(x):
        templates = defence.obfuscate(settings, params, x)
        best = defence.best_classes(settings, classes, params, templates)
        return best, code.probabilities(words, x, Reader(plain, (2, 2)).logits(x))

    products = re.findall(r"dot_general.*", jax.jit(everything).lower(x).as_text())
    assert len(products) > 6 and all("HIGHEST" in product for product in products)


def test_d12_another_gpu_than_hopper_gets_our_refusal(monkeypatch):
    a100 = SimpleNamespace(compute_capability="8.0", device_kind="NVIDIA A100")
    monkeypatch.setattr(jax, "local_devices", lambda: [a100])
    loss = jax.jit(lambda z: losses.supcon(z, np.arange(9) % 2, backend="pallas"))
    with pytest.raises(ValueError, match="cuda: it runs on Hopper GPUs"):
        jax.export.export(loss, platforms=["cuda"])(np.ones((9, 3), np.float32))


@pytest.mark.parametrize("machine", ["cpu", "gpu"])
def test_d13_an_export_holds_each_platforms_own_convolution(monkeypatch, machine):
    monkeypatch.setattr(jax, "default_backend", lambda: machine)
    kernel = np.ones((1, 1, 3, 4), np.float32)
    model = jax.jit(lambda x: on_any_platform(lambda x: convolve(x, kernel, 1), x))
    for platform in ("cpu", "cuda", "tpu"):
        exported = jax.export.export(model, platforms=[platform])(np.ones((2, 5, 5, 3), "f4"))
        assert ("stablehlo.convolution" in exported.mlir_module()) == (platform != "cpu")


def test_every_device_encodes(monkeypatch):
    used = []

    def features(config, weight, pixels):
        used.extend(weight.devices())
        return weight * pixels

    monkeypatch.setattr(model, "_pixel_features", features)
    batches = [np.full((3, 1), number) for number in range(6)]
    found = model.encode_pixels(preset(), np.ones(1), batches, jax.devices()[:4])
    assert sorted(device.id for device in used) == [0, 0, 1, 1, 2, 3]
    np.testing.assert_array_equal(found, np.concatenate(batches))


def test_a_streamed_batch_is_on_its_devices_before_the_step_before_it():
    read = []
    batches = ({"x": read.append(number) or np.full(4, number)} for number in range(3))
    for number, batch in enumerate(devices._sent_ahead(batches, jax.devices()[:2])):
        assert read[-1] == min(number + 1, 2)
        assert batch["x"].devices() == set(jax.devices()[:2])
        np.testing.assert_array_equal(batch["x"], np.full((2, 2), number))
