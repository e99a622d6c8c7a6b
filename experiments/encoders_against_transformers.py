"""Compares our pretrained encoders with those of `transformers`: their features, and their speed.

    pip install --group peers
    python experiments/encoders_against_transformers.py [NAME:SIZE ...]

Both get the same uint8 pixels and compute in float32. The peer takes its faster of two batch sizes.
"""

import sys
import time
from collections.abc import Callable

import numpy as np
import torch
import transformers

from jaxpriv._models.apply import in_batches
from jaxpriv._models.pretrained import load_facts
from jaxpriv.config import preset
from jaxpriv.pipeline._encoder import first_variables, starting_from
from jaxpriv.pipeline._model import encode_pixels

MODELS = [
    "facebook/dinov2-small:112",
    "facebook/dinov2-small:224",
    "facebook/dinov2-with-registers-small:112",
    "google/vit-base-patch16-224:112",
    "microsoft/resnet-50:128",
]


def peer(name: str, device: str = "cpu") -> Callable[[np.ndarray], np.ndarray]:
    model, facts = transformers.AutoModel.from_pretrained(name).eval(), load_facts(name)
    forward = model if device == "cpu" else torch.compile(model.to(device), dynamic=False)
    mean, deviation = (
        torch.tensor(facts[key], device=device)[:, None, None]
        for key in ("image_mean", "image_std")
    )
    options = {"interpolate_pos_encoding": True} if facts["model_type"] == "vit" else {}

    @torch.inference_mode()
    def encode(pixels: np.ndarray) -> np.ndarray:
        images = torch.from_numpy(pixels).to(device).permute(0, 3, 1, 2)
        found = forward((images / 255 - mean) / deviation, **options)
        if facts["model_type"] == "resnet":
            return found.pooler_output.flatten(1).cpu().numpy()
        tokens, first = found.last_hidden_state, 1 + facts.get("num_register_tokens", 0)
        return torch.cat([tokens[:, 0], tokens[:, first:].mean(1)], 1).cpu().numpy()

    return encode


def compare(name: str, size: int) -> None:
    config, theirs = starting_from(preset(), name), peer(name)
    variables = first_variables(config.encoder, (size, size, 3))
    coarse = np.random.default_rng(0).integers(256, size=(64, size // 2, size // 2, 3))
    images = coarse.repeat(2, 1).repeat(2, 2).astype(np.uint8)[: 64 if size < 200 else 32]
    calls = [lambda: encode_pixels(config, variables, [images])]
    calls += [
        lambda n=n: np.concatenate([theirs(x) for x in in_batches(images, n)]) for n in (8, 32)
    ]
    gap = np.abs(calls[0]() - calls[1]()).max()
    seconds = np.full(len(calls), np.inf)
    for number, call in 2 * list(enumerate(calls)):
        start = time.perf_counter()
        call()
        seconds[number] = min(seconds[number], time.perf_counter() - start)
    ours, best = len(images) / seconds[0], len(images) / seconds[1:].min()
    print(
        f"{name:38} {size} px  gap {gap:.1e}  {ours:5.1f} images/s, transformers {best:5.1f}: "
        f"{ours / best:.2f}x",
        flush=True,
    )


if __name__ == "__main__":
    for each in sys.argv[1:] or MODELS:
        compare(each.rpartition(":")[0], int(each.rpartition(":")[2]))
