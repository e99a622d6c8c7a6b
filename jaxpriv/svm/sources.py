"""The images behind ``jaxpriv svm --data``, and which of them are public."""

import dataclasses
import re
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxpriv.data.columns import Column
from jaxpriv.data.dataset import decode_source, open_source
from jaxpriv.data.labels import select_labels
from jaxpriv.data.preparation import Preparation
from jaxpriv.data.splits import TEST, split_rows, stated_split
from jaxpriv.data.titles import fold
from jaxpriv.errors import JaxprivError
from jaxpriv.progress import Progress
from jaxpriv.svm.image_features import SIDE

# By a checksum of the images' sum, which no name or order changes. With each goes the value of a
# white pixel in the paper's noise.
_BENCHMARKS = {
    0x1A15BFCB: ("scikit-learn's digits", 16),
    0x8B26BBA5: ("MNIST", 1),
    0xCB226F93: ("Fashion-MNIST", 1),
}


@dataclasses.dataclass(frozen=True)
class Task:
    """uint8 images ``(n, height, width, channels)``, and labels as places among the classes.

    Attributes:
        benchmark: The name of a well-known public dataset, or None for the user's own data.
        white: The value of a white pixel, on the scale on which per-pixel noise is 1 / ε.
    """

    train_images: np.ndarray
    train_labels: np.ndarray
    test_images: np.ndarray  # Empty unless the test set is public.
    test_labels: np.ndarray
    classes: tuple[str, ...]
    benchmark: str | None
    white: int


def load_task(
    data: str | None,
    *,
    labels: Path | None = None,
    target: str | None = None,
    classes: Sequence[str] | None = None,
    public_test: bool = False,
    skip_bad: bool = False,
    progress: Progress | None = None,
) -> Task:
    """Reads the data. Only a benchmark may go without ``classes``, or have a test set drawn."""
    if target and re.search(r":\s*\d+ ?bins$", fold(target)):
        raise JaxprivError(
            f"--target {target} would read the bins' edges from the data. State them, as in "
            "age:18,40,65."
        )
    source = open_source(data, labels, [target] if target else (), progress)
    target = target or next((n for n in ("label", "digit") if source.table.find(n) is not None), "")
    if not target:
        raise JaxprivError(f"{source.table.source} has no column 'label'. Name one with --target.")
    stated = stated_split(source.table)
    has_test = stated is not None and bool((stated == TEST).any())
    could_be_benchmark = source.shape in ((8, 8, 1), (28, 28, 1))
    if not could_be_benchmark:  # Before the wait for decoding.
        _check_declarations(classes, public_test, has_test)
    size = min(side or SIDE for side in (*source.shape[:2], SIDE))
    chosen = select_labels(source.table, [target], None)
    preparation = Preparation.suited_to(source.shape, size)
    decoded = decode_source(source, chosen.rows, preparation, skip_bad, progress)
    chosen, images = chosen.take(decoded.rows), decoded.pixels
    benchmark, white = _BENCHMARKS.get(zlib.crc32(images.sum(axis=0, dtype="<i8").data), (None, 1))
    if benchmark is None:
        _check_declarations(classes, public_test, has_test)
    column = chosen.columns[target]
    classes = tuple(classes or column.classes)
    codes = _places(column, classes, decoded.names)
    # A drawn split depends on every row, so on private data only a stated one counts.
    split = split_rows(chosen, 0) if benchmark and not has_test else stated_split(chosen.table)
    held_out = np.zeros(len(codes), bool) if split is None else split == TEST
    if held_out.all():
        raise JaxprivError(f"{source.table.source} marks no usable row as train.")
    scored = held_out & (public_test or benchmark is not None)
    return Task(
        train_images=images[~held_out],
        train_labels=codes[~held_out],
        test_images=images[scored],
        test_labels=codes[scored],
        classes=classes,
        benchmark=benchmark,
        white=white,
    )


def _check_declarations(classes: Sequence[str] | None, public_test: bool, has_test: bool) -> None:
    if classes is None:
        raise JaxprivError(
            "On your own data, list every possible label with --classes, as in --classes cat,dog. "
            "Reading them from the data would give away a rare one."
        )
    if public_test and not has_test:
        raise JaxprivError(
            "--public-test needs rows that are marked as test: folders train/CLASS and test/CLASS, "
            "or a 'split' column in --labels."
        )


def _places(column: Column, classes: Sequence[str], names: Sequence[str]) -> np.ndarray:
    """Each row's place among the declared classes. Case and zeros count only if they must."""
    if len(set(classes)) < max(len(classes), 2):
        raise JaxprivError(f"--classes must list two or more different labels; got {classes}.")

    def place(label: str) -> int:
        alike = [index for index, name in enumerate(classes) if _plain(name) == _plain(label)]
        return classes.index(label) if label in classes else alike[0] if len(alike) == 1 else -1

    codes = np.array(list(map(place, column.classes)))[column.codes]
    if (codes < 0).any():
        row = int(np.argmax(codes < 0))
        raise JaxprivError(
            f"Image {names[row]} has the label {column.classes[column.codes[row]]!r}, which is "
            "not in --classes."
        )
    return codes


def _plain(label: str) -> str | float:
    return float(label) if re.fullmatch(r"[-+]?\d+(\.\d*)?", label) else fold(label)
