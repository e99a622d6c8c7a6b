"""Training a ResNet, from resident and from streamed data, and encoding with DINOv2."""

import functools
import itertools
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from gpu.card import DEVICE, REHEARSAL, time_torch
from gpu.turns import Figure, Steps
from jaxpriv._models.apply import in_batches
from jaxpriv._training.stages import synthetic_stage
from jaxpriv.bench._timing import BATCHES, time_calls, time_stage
from jaxpriv.config import Config, preset
from jaxpriv.pipeline._encoder import first_variables, starting_from
from jaxpriv.pipeline._model import encode_pixels

BATCH_SIZE = 4 if REHEARSAL else 1024
ENCODED = 8 if REHEARSAL else 4096


def paper_config() -> Config:
    config = preset("paper", "both")
    schedule = config.encoder.schedule.replace(batch_size=BATCH_SIZE)
    augmentation = config.encoder.augmentation.replace(flip=True)
    return config.replace(
        encoder=config.encoder.replace(schedule=schedule, augmentation=augmentation)
    )


def training() -> Steps:
    stage = synthetic_stage("encoder", paper_config(), BATCHES * BATCH_SIZE)

    def rate(resident: bool, seconds: float) -> Figure | None:
        step = time_stage("", stage, resident=resident, seconds=seconds).median_seconds
        return {"views/s": 2 * BATCH_SIZE / step} if seconds else None

    for seconds in (0, 2):
        for resident in (True, False):
            names = {"training": "resident" if resident else "streamed"}
            yield names, functools.partial(rate, resident, seconds)
        if not seconds:
            yield None


def torch_training() -> Steps:
    import torch
    import torch_training

    torch.backends.cudnn.benchmark = True
    config, workers = paper_config(), len(os.sched_getaffinity(0))
    step = torch_training.encoder_step(config, DEVICE)
    ready = torch.randn(2 * BATCH_SIZE, 3, 128, 128, device=DEVICE)
    step(ready)
    torch.cuda.empty_cache()

    def without_input() -> Figure:
        return {"views/s": 2 * BATCH_SIZE / time_torch(lambda: step(ready), 2)}

    def loaded() -> Figure:
        # The workers deliver in waves, so whole waves are timed, after the first two.
        views, marks = torch_training.loaded_views(config, workers), []
        for _ in range(2):
            for batch in itertools.islice(views, 2 * workers):
                step(batch)
            getattr(torch, DEVICE).synchronize()
            marks.append(time.perf_counter())
        return {"views/s": 2 * BATCH_SIZE * 2 * workers / (marks[1] - marks[0]), "workers": workers}

    yield None
    yield {"training": "PyTorch, no input"}, without_input
    yield {"training": "PyTorch"}, loaded


def random_dinov2(folder: str) -> None:
    """Writes a model of `facebook/dinov2-small`'s shape, which needs no network."""
    import transformers

    shape = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)
    transformers.Dinov2Model(shape).save_pretrained(folder)
    pixels = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(pixels))


def encoding(size: int) -> Steps:
    """From pixels on the host to float32 features there. The peer takes its faster batch size."""
    from encoders_against_transformers import peer

    with tempfile.TemporaryDirectory() as folder:
        random_dinov2(folder)
        config, theirs = starting_from(preset(), folder), peer(folder, DEVICE)
        variables = first_variables(config.encoder, (size, size, 3))
    images = np.random.default_rng(0).integers(256, size=(ENCODED, size, size, 3), dtype=np.uint8)

    def of_peer(batch: int) -> Any:
        return np.concatenate([theirs(each) for each in in_batches(images, batch)])

    calls = [lambda: encode_pixels(config, variables, [images])]
    calls += [functools.partial(of_peer, batch) for batch in (128, 512)]
    ours, *others = (call() for call in calls)

    def take() -> Figure:
        mine, *peers = (ENCODED / time_calls(call, seconds=0).median for call in calls)
        gap = float(np.abs(ours - others[0]).max())
        return {"images/s": mine, "torch": max(peers), "differs by": gap, "passed": gap < 1e-3}

    yield None
    yield {"encoding": f"DINOv2 at {size} px"}, take
