"""Checks what the audit is given, and refuses what it cannot do."""

import contextlib
import itertools
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from numpy.typing import ArrayLike

from jaxpriv._labelled import MOST_NUMBERS, Column
from jaxpriv.errors import JaxprivError


def memory_limit() -> int:
    """The least of the machine's memory, its container's limit and the process's own."""
    limits = [psutil.virtual_memory().total + psutil.swap_memory().total]
    with contextlib.suppress(OSError, ValueError):  # It reads "max" where there is none.
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    if hasattr(psutil, "RLIMIT_AS"):
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    return min(limit for limit in limits if limit > 0)


def require_memory(least: int, work: str) -> None:
    if least > (limit := memory_limit()):
        raise JaxprivError(
            f"Out of memory: {work} needs at least {least / 1e9:.1f} GB, and the limit here is "
            f"{limit / 1e9:.1f} GB. Use fewer rows or columns."
        )


MAX_CLASSES = 1000
_ANY_SIZE_UP_TO = 100  # Classes.
_MOST_WORK = 10**10  # Of rows × classes × (columns + 400): a few minutes on two cores.
_TARGETS_PER_SECRET = 6  # A target meets fewer attackers.


def check_features(features: ArrayLike) -> np.ndarray:
    """Finite floats of shape (n, d). Float64 stays, since a secret can sit in its low bits."""
    array = np.asarray(features)
    if not np.can_cast(array.dtype, np.float64):
        raise JaxprivError(f"Features must be real numbers, not {array.dtype}.")
    if array.ndim == 0 or array.size == 0:
        raise JaxprivError(f"Features need at least one row and one column, got {array.shape}.")
    dtype = np.float32 if np.can_cast(array.dtype, np.float32) else np.float64
    array = array.reshape(len(array), -1).astype(dtype, copy=False)
    bad = np.flatnonzero(~np.isfinite(array).all(axis=1))
    if len(bad):
        raise JaxprivError(
            f"Row {bad[0]} of the features (counting from 0) holds NaN or infinity; "
            f"rows like it: {len(bad)} of {len(array)}."
        )
    return array


def check_indexes(tables: Mapping[str, object]) -> None:
    """Refuses pandas objects whose indexes say that their rows differ, since rows go by position.

    Aligning them could be as wrong: an index may be left over from before a shuffle.
    """
    indexes = [(n, t.index) for n, t in tables.items() if isinstance(t, pd.Series | pd.DataFrame)]
    for (first, one), (second, other) in itertools.combinations(indexes, 2):
        if len(one) != len(other) or one.equals(other):
            continue
        has_no_names = any(each.equals(pd.RangeIndex(len(each))) for each in (one, other))
        if not has_no_names or (one.isin(other).all() and other.isin(one).all()):
            raise JaxprivError(
                f"The pandas indexes of {first!r} and {second!r} differ. Put them in one order "
                "with .loc, or pass .to_numpy() if the rows are in step as they stand."
            )


def number_values(name: str, values: ArrayLike, rows: int) -> Column:
    """Numbers one value per row, of any type."""
    # As objects, because NumPy would turn a NaN among strings into the text "nan".
    array = np.asarray(values, dtype=object)
    if array.ndim != 1:
        raise JaxprivError(f"{name!r} must hold one value per row, got shape {array.shape}.")
    if len(array) != rows:
        raise JaxprivError(f"The features have {rows} rows, but {name!r} has {len(array)}.")
    codes, classes = pd.factorize(array, sort=True)
    if (codes < 0).any():
        raise JaxprivError(f"{name!r} has no value in row {codes.argmin()} (counting from 0).")
    return Column(codes.astype(np.int64), tuple(map(str, classes)))


def _check_labels(name: str, values: ArrayLike, rows: int) -> Column:
    labels = number_values(name, values, rows)
    if len(labels.classes) > MAX_CLASSES:
        raise JaxprivError(
            f"{name!r} has {len(labels.classes)} different values, and the limit is {MAX_CLASSES}. "
            "Sort a quantity into ranges first; give identities as the group."
        )
    return labels


def _check_secret(name: str, values: ArrayLike, rows: int) -> Column:
    """Many different numbers with fractions among them are a quantity, and no classes."""
    column = number_values(name, values, rows)
    array = np.asarray(np.asarray(values).tolist())
    if array.dtype.kind == "f" and len(column.classes) > MOST_NUMBERS and (array % 1 != 0).any():
        return Column.continuous(name, array)
    return _check_labels(name, values, rows)


def check_size(private: Mapping[str, Column], targets: Mapping[str, Column], width: int) -> None:
    """Refuses many classes on so many features that the attackers would take hours."""
    for name, column in {**private, **targets}.items():
        codes, classes = column.codes, column.classes
        allowed = _MOST_WORK * (1 if name in private else _TARGETS_PER_SECRET)
        most = allowed // (len(classes) * (width + 400))
        if len(classes) > _ANY_SIZE_UP_TO and len(codes) > most:
            raise JaxprivError(
                f"With the {len(classes):,} classes of {name!r} and {width:,} columns, the limit "
                f"is {most:,} rows, and there are {len(codes):,}. Audit a sample of the people, or "
                f"merge the classes to {_ANY_SIZE_UP_TO} or fewer."
            )


def check_numbers(
    numbers: Mapping[str, ArrayLike], private: Mapping[str, Column], rows: int
) -> dict[str, np.ndarray]:
    """The finite values behind some of the private columns."""
    checked = {name: np.asarray(values, float) for name, values in numbers.items()}
    for name, values in checked.items():
        if name not in private or values.shape != (rows,) or not np.isfinite(values).all():
            raise JaxprivError(
                f"numbers[{name!r}] must be a private column's {rows} finite values."
            )
    return checked


def check_images(images: ArrayLike, rows: int) -> np.ndarray:
    """Uint8 images of shape (n, h, w, c). The range of floats is never guessed."""
    array = np.asarray(images)
    if array.dtype != np.uint8:
        raise JaxprivError(f"Images must be uint8, from 0 to 255, not {array.dtype}.")
    if array.ndim == 3:
        array = array[..., None]
    if array.ndim != 4 or array.shape[3] not in (1, 3) or min(array.shape[1:3]) < 3:
        raise JaxprivError(
            f"Images must have shape (n, height, width, 1 or 3) with sides of at least 3, "
            f"got {array.shape}."
        )
    if len(array) != rows:
        raise JaxprivError(f"The features have {rows} rows, but there are {len(array)} images.")
    return array


def check_columns(
    private: Mapping[str, ArrayLike], targets: Mapping[str, ArrayLike], rows: int
) -> tuple[dict[str, Column], dict[str, Column]]:
    """The numbered private columns and targets."""
    private_columns = {str(name): _check_secret(name, each, rows) for name, each in private.items()}
    target_columns = {str(name): _check_labels(name, each, rows) for name, each in targets.items()}
    for name, labels in private_columns.items():
        if name in target_columns:
            raise JaxprivError(f"{name!r} cannot be both a target and private.")
        if len(labels.classes) < 2:
            raise JaxprivError(
                f"{name!r} is {labels.classes[0]!r} in every row, so there is nothing to guess."
            )
    return private_columns, target_columns
