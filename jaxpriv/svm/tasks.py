"""What ``jaxpriv svm`` trains on: images or features, with labels, people and any test rows."""

import dataclasses
import re
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from jaxpriv._labelled import TEST, Column
from jaxpriv._progress import Progress, note
from jaxpriv.data._cells import AMBIGUITY, NumberReader
from jaxpriv.data._labels import (
    Labels,
    check_split,
    other_columns,
    select_labels,
    split_rows,
    stated_split,
)
from jaxpriv.data._pixels import Preparation
from jaxpriv.data._tables import Table, fold, plain_title, read_table, says_names
from jaxpriv.data.dataset import decode_source, open_source, read_labelled_features
from jaxpriv.errors import JaxprivError
from jaxpriv.svm._image_features import SIDE

# By a checksum of the images' sum, which no name or order changes. With each goes the value of a
# white pixel in the paper's noise.
_BENCHMARKS = {
    0x1A15BFCB: ("scikit-learn's digits", 16),
    0x8B26BBA5: ("MNIST", 1),
    0xCB226F93: ("Fashion-MNIST", 1),
}
_TRUTH = {"false": 0, "true": 1}  # As pandas writes the columns of a category.


@dataclasses.dataclass(frozen=True)
class Task:
    """uint8 images ``(n, height, width, channels)`` or features, and places among the classes.

    Attributes:
        groups: Each training row's person, if people are known.
        benchmark: The name of a well-known public dataset, or None for the user's own data.
        white: The value of a white pixel, on the scale on which per-pixel noise is 1 / ε.
        titles: Of the features' columns, if they have any.
    """

    train_inputs: np.ndarray
    train_labels: np.ndarray
    test_inputs: np.ndarray  # Empty unless the test set is public.
    test_labels: np.ndarray
    classes: tuple[str, ...]
    groups: np.ndarray | None
    benchmark: str | None
    white: int = 1
    titles: list[str] | None = None

    @property
    def image_shape(self) -> tuple[int, ...] | None:
        return self.train_inputs.shape[1:] if self.train_inputs.ndim > 2 else None


def load_images(
    data: str | None,
    *,
    labels: Path | None = None,
    target: str | None = None,
    group: str | None = None,
    classes: Sequence[str] | None = None,
    public_test: bool = False,
    skip_bad: bool = False,
    progress: Progress | None = None,
) -> Task:
    """Only a benchmark may go without ``classes``, or have a test set drawn."""
    _refuse_bins_from_data(target)
    source = open_source(data, labels, [target] if target else (), progress)
    target = target or next((n for n in ("label", "digit") if source.table.find(n) is not None), "")
    if not target:
        raise JaxprivError(f"{source.table.source} has no column 'label'. Name one with `target`.")
    if source.shape not in ((8, 8, 1), (28, 28, 1)):  # No benchmark, so why wait for decoding.
        _check_declarations(classes, public_test, source.table)
    size = min(side or SIDE for side in (*source.shape[:2], SIDE))
    chosen = select_labels(source.table, [target], group, declared=classes)
    preparation = Preparation.suited_to(source.shape, size)
    decoded = decode_source(source, chosen.rows, preparation, skip_bad, progress)
    chosen, images = chosen.take(decoded.rows), decoded.pixels
    benchmark, white = _BENCHMARKS.get(zlib.crc32(images.sum(axis=0, dtype="<i8").data), (None, 1))
    task = _task(
        images, chosen, classes, public_test, lambda row: f"Image {decoded.names[row]}", benchmark
    )
    return dataclasses.replace(task, white=white)


def load_features(
    features: Path,
    *,
    labels: Path | None,
    target: str | None,
    group: str | None,
    classes: Sequence[str] | None,
    public_test: bool,
) -> Task:
    """Without ``labels``, the file is a table that holds them too."""
    _refuse_bins_from_data(target)
    target = target or "label"
    titles: list[str] | None
    if labels is None or labels.resolve() == features.resolve():
        if features.suffix.lower() in (".npy", ".npz", ".safetensors"):
            raise JaxprivError(f"{features} holds no labels. Give their table with `labels`.")
        chosen = select_labels(read_table(features, [target]), [target], group, declared=classes)
        columns = other_columns(chosen.table, [target, group])
        values, titles = _numbers(chosen.table, columns), list(columns)
        others = [title for title in chosen.table.header if title not in columns]
        note(f"Read {len(titles):,} features: all columns but {', '.join(map(repr, others))}.")
    else:
        file, chosen, _, _ = read_labelled_features(
            features, labels, [target], group, declared=classes
        )
        values, titles = file.values[chosen.rows], file.titles
        # Its values would decide whether such a column is a feature, and the model would show it.
        of_labels = set(map(plain_title, chosen.table.header))
        doubtful = (t for t in titles or () if says_names(t) or plain_title(t) in of_labels)
        if (title := next(doubtful, None)) is not None:
            raise JaxprivError(
                f"{features} has the column {title!r}, which is titled like a name or a label, and "
                "must not be a feature. Remove or rename it, or leave `labels` out."
            )
    task = _task(values, chosen, classes, public_test, chosen.table.place)
    return dataclasses.replace(task, titles=titles)


def _numbers(table: Table, columns: dict[str, np.ndarray]) -> np.ndarray:
    if not columns:
        raise JaxprivError(f"{table.source} has no column of features beside its labels.")
    if twice := [title for title in columns if table.header.count(title) > 1]:
        raise JaxprivError(f"{table.source} has more than one column {twice[0]!r}. Rename one.")
    cells, reader = np.column_stack(list(columns.values())), NumberReader()
    try:
        values = cells.astype(float)
    except ValueError:
        values = np.array(
            [
                [_TRUTH[c.lower()] if c.lower() in _TRUTH else reader.read(c, row) for c in line]
                for row, line in enumerate(cells)
            ],
            float,
        )
    if len(faulty := np.argwhere(~np.isfinite(values))):
        row, column = faulty[0]
        raise JaxprivError(
            f"{table.place(row)}: {list(columns)[column]!r} is {cells[row, column]!r:.60}, not a "
            "number. Remove a column that is no feature, fill gaps with a fixed value, and give "
            "each possible category a column of 0 and 1: reading the categories from the data "
            "would give away a rare one."
        )
    if doubt := reader.ambiguous():
        raise JaxprivError(f"{table.place(doubt[0])} has {doubt[1]!r}, {AMBIGUITY}")
    return values


def _task(
    inputs: np.ndarray,
    chosen: Labels,
    classes: Sequence[str] | None,
    public_test: bool,
    where: Callable[[int], str],
    benchmark: str | None = None,
) -> Task:
    if benchmark is None:
        _check_declarations(classes, public_test, chosen.table)
    if chosen.groups is not None:
        check_split(chosen)  # A public test row would give its person away.
    (column,) = chosen.columns.values()
    classes = tuple(classes or column.classes)
    codes, held_out = _places(column, classes, where), _marked_as_test(chosen.table)
    # A drawn split depends on every row, so on private data only a stated one counts.
    if benchmark and not held_out.any():
        held_out = split_rows(chosen, 0) == TEST
    if held_out.all():
        raise JaxprivError(f"{chosen.table.source} marks no usable row as train.")
    scored = held_out & (public_test or benchmark is not None)
    return Task(
        train_inputs=inputs[~held_out],
        train_labels=codes[~held_out],
        test_inputs=inputs[scored],
        test_labels=codes[scored],
        classes=classes,
        groups=None if chosen.groups is None else chosen.groups[~held_out],
        benchmark=benchmark,
    )


def _marked_as_test(table: Table) -> np.ndarray:
    stated = stated_split(table)
    return np.zeros(len(table), bool) if stated is None else stated == TEST


def _refuse_bins_from_data(target: str | None) -> None:
    if target and re.search(r":\s*\d+ ?bins$", fold(target)):
        raise JaxprivError(
            f"The target {target} would read the bins' edges from the data. State them, as in "
            "age:18,40,65."
        )


def _check_declarations(classes: Sequence[str] | None, public_test: bool, table: Table) -> None:
    if classes is None:
        raise JaxprivError(
            "On your own data, list every possible label with `classes`, such as cat,dog. "
            "Reading them from the data would give away a rare one."
        )
    if public_test and not _marked_as_test(table).any():
        raise JaxprivError(
            "`public_test=True` needs rows that are marked as test: folders train/CLASS and "
            "test/CLASS, or a 'split' column beside the labels."
        )


def _places(column: Column, classes: Sequence[str], where: Callable[[int], str]) -> np.ndarray:
    """Each row's place among the declared classes. Case and zeros count only if they must."""
    if len(set(classes)) < max(len(classes), 2):
        raise JaxprivError(f"`classes` must list two or more different labels; got {classes}.")

    def place(label: str) -> int:
        alike = [index for index, name in enumerate(classes) if _plain(name) == _plain(label)]
        return classes.index(label) if label in classes else alike[0] if len(alike) == 1 else -1

    codes = np.array(list(map(place, column.classes)))[column.codes]
    if (codes < 0).any():
        row = int(np.argmax(codes < 0))
        raise JaxprivError(
            f"{where(row)} has the label {column.classes[column.codes[row]]!r}, which is "
            "not in `classes`."
        )
    return codes


def _plain(label: str) -> str | float:
    return float(label) if re.fullmatch(r"[-+]?\d+(\.\d*)?", label) else fold(label)
