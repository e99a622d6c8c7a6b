"""The data sets, each with one label to keep and one to hide, both of two classes."""

import dataclasses
from typing import Literal

import numpy as np

from jaxpriv import pipeline
from jaxpriv._labelled import Column
from jaxpriv._progress import Progress
from jaxpriv._stats.splits import sample_people
from jaxpriv.data._decoding import digest
from jaxpriv.errors import JaxprivError
from jaxpriv.pipeline._examples import Examples

Dataset = Literal["celeba", "fashion-mnist", "digits"]

_TOPS = ("0", "2", "4", "6")  # T-shirt, pullover, coat, shirt.
_WARM = ("1", "2", "4", "9")  # Trousers, pullover, coat, ankle boot.


def load(dataset: Dataset, data: str | None, size: int | None, progress: Progress) -> Examples:
    """``data`` is where the download lies, or its TFDS name."""
    if (dataset == "digits") != (data is None):
        raise JaxprivError("celeba and fashion-mnist need --data, and digits takes none.")
    if dataset == "digits":
        return pipeline.load_images(size=size, progress=progress)
    if dataset == "celeba":
        return pipeline.load_images(
            data, targets=["Male"], private=["Young"], size=size, progress=progress
        )
    examples = pipeline.load_images(
        data, targets=["label"], one_row_per_person=True, size=size, progress=progress
    )
    article = examples.targets["label"]

    def among(classes: tuple[str, ...]) -> Column:
        return Column(
            np.isin(article.classes, classes)[article.codes].astype(np.int32), ("no", "yes")
        )

    return dataclasses.replace(
        examples, targets={"top": among(_TOPS)}, private={"warm": among(_WARM)}
    )


def sample(examples: Examples, count: int) -> Examples:
    """At most so many rows, drawn at random, each in the split that it had."""
    people = np.arange(len(examples.inputs)) if examples.groups is None else examples.groups
    # Not the split's seed: the same shuffle would put the held-out rows first.
    rows = sample_people(people, count, np.random.default_rng(1))

    def taken(columns: dict[str, Column]) -> dict[str, Column]:
        return {name: c.take(rows) for name, c in columns.items()}

    return dataclasses.replace(
        examples,
        inputs=examples.inputs[rows],
        targets=taken(examples.targets),
        private=taken(examples.private),
        groups=None if examples.groups is None else examples.groups[rows],
        split=examples.split[rows],
        fingerprint=digest([examples.fingerprint, count]),
    )
