"""The accuracy of the batch and rate that several chips would get, against one chip's.

    python experiments/large_batches.py FASHION_MNIST_FOLDER [CHIPS...] [--size SIDE]

Both train on this machine's one device, since the number of devices changes only rounding. The
classifier keeps the label and has no defence, so that the figure is the encoder's.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from jaxpriv import pipeline
from jaxpriv._distributed import hosts
from jaxpriv._labelled import TEST, TRAIN, VALIDATION, LabelledSet
from jaxpriv._models.apply import fit_scaler, in_batches, standardise
from jaxpriv._runs import Run
from jaxpriv._training import defence, loop
from jaxpriv._training.devices import Hardware, scale
from jaxpriv._training.stages import defence_stage, encoder_stage
from jaxpriv.cli._startup import start_jax
from jaxpriv.config import preset
from jaxpriv.pipeline._examples import Examples
from jaxpriv.pipeline._model import encode_pixels
from jaxpriv.release.reader import train_alone


def measure(examples: Examples, chips: int) -> None:
    labels = LabelledSet(examples.targets, examples.private, None, examples.split).labels
    config, rows = preset("quick", "none"), int(np.sum(examples.split == TRAIN))
    encoder, head = (
        stage.replace(schedule=scale(name, stage.schedule, "auto", rows, Hardware(chips, True)))
        for name, stage in (("encoder", config.encoder), ("defence", config.defence))
    )
    config = config.replace(encoder=encoder, defence=head)
    with tempfile.TemporaryDirectory() as folder:
        stage = encoder_stage(config, examples.inputs, labels)
        state = loop.fit(stage, Run(Path(folder), {}), hosts.all_devices())
    variables = {"params": state.params["encoder"], "batch_stats": state.batch_stats}
    features = encode_pixels(config, variables, in_batches(examples.inputs))
    scaled = standardise(fit_scaler(features[labels.rows]), features)
    params = train_alone(defence_stage(config, scaled, scaled, labels))
    right = defence.best_classes(head, labels.columns.targets, params, scaled) == labels.targets
    validation, test = (100 * np.mean(right[examples.split == p]) for p in (VALIDATION, TEST))
    print(
        f"{chips} chips: batch {encoder.schedule.batch_size}, {stage.steps} steps at a rate of "
        f"{encoder.schedule.learning_rate:g}; validation {validation:.2f}%, test {test:.2f}%",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("chips", type=int, nargs="*", default=[1, 8])
    parser.add_argument("--size", type=int)
    options = parser.parse_args()
    start_jax()
    images = pipeline.load_images(options.data, targets=["label"], size=options.size)
    for count in options.chips:
        measure(images, count)
