"""How quickly jaxpriv starts, and how near `encode` comes to the encoder's bare rate.

    python experiments/start_and_encode.py RUN IMAGES

RUN is a finished run on images, and IMAGES a folder or zip. Times are medians.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from jaxpriv import pipeline
from jaxpriv._models.apply import BATCH_SIZE
from jaxpriv.cli._startup import start_jax
from jaxpriv.data._decoding import read_batches
from jaxpriv.data._images import list_files
from jaxpriv.pipeline._model import encode_pixels


def medians(repeats: int, *jobs: Callable[[], object]) -> list[float]:
    """The jobs take turns, after one round that compiles and fills the caches."""

    def seconds(job: Callable[[], object]) -> float:
        start = time.perf_counter()
        job()
        return time.perf_counter() - start

    rounds = [[seconds(job) for job in jobs] for _ in range(repeats + 1)]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def command(*words: str) -> Callable[[], object]:
    return lambda: subprocess.run(words, check=True, capture_output=True)


def main(run: str, images: str) -> None:
    imports = (
        command(sys.executable, "-c", f"import {name}") for name in ("jax", "jaxpriv.losses")
    )
    usage, jax, losses = medians(9, command("jaxpriv", "--help"), *imports)
    print(f"--help {usage:.2f} s; import jax {jax:.2f} s, and jaxpriv.losses {losses:.2f} s")

    start_jax()
    model = pipeline.load_model(run)
    ready = [
        np.array(b) for _, b in read_batches(list_files(images), model.preparation, BATCH_SIZE)
    ]
    with tempfile.TemporaryDirectory() as folder:
        bare, whole = medians(
            5,
            lambda: encode_pixels(model.config, model.weights["encoder"], ready),
            lambda: pipeline.encode(run, images, Path(folder, "templates.npy")),
        )
    count = sum(map(len, ready))
    print(f"Of {count:,} images, per second: {count / bare:.0f} bare, {count / whole:.0f} encoded")
    print(f"encode has {bare / whole:.0%} of the bare rate")


if __name__ == "__main__":
    main(*sys.argv[1:])
