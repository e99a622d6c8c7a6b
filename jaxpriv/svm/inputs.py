"""Checks of the rows, and of the public facts that the user declares about them."""

import numbers
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxpriv.errors import JaxprivError

# Within these, every norm stays below the 2**26 up to which `grid` is exact.
MAX_CLASSES, MAX_FEATURES = 1_000, 100_000
KERNELS = ("linear", "rbf")


class Bounds(NamedTuple):
    """The least and greatest value of each column."""

    low: np.ndarray
    high: np.ndarray

    @classmethod
    def declared(cls, bounds: Any, columns: int) -> Self:
        if bounds is None:
            raise JaxprivError(
                "Declare bounds, such as bounds=(0, 255) for pixels. Reading them from the rows "
                "would give away the most extreme record."
            )
        try:
            low, high = (np.broadcast_to(np.array(end, float), columns) for end in bounds)
        except (TypeError, ValueError):
            raise JaxprivError(
                f"bounds must be (low, high), each a number or {columns} numbers; got {bounds!r}."
            ) from None
        if not (np.abs([low, high]).max() < 1e300 and (low < high).all()):
            raise JaxprivError(f"bounds must be finite, with low below high; got {bounds!r}.")
        return cls(low, high)

    def clip(self, rows: np.ndarray) -> np.ndarray:
        return np.clip(rows, self.low, self.high)

    def scale(self, rows: np.ndarray) -> np.ndarray:
        """The rows clipped, and scaled to lie from 0 to 1."""
        return (self.clip(rows) - self.low) / (self.high - self.low)


def declared_classes(classes: Any) -> np.ndarray:
    """The classes in sorted order, as scikit-learn keeps them."""
    if classes is None:
        raise JaxprivError(
            "Declare classes, such as classes=range(10). Reading them from the labels would give "
            "away whether the only holder of a rare label took part."
        )
    # An iterator would be empty by the second fit.
    is_list = isinstance(classes, Iterable) and iter(classes) is not classes
    listed = list(classes) if is_list and not isinstance(classes, str) else []
    if not any(
        all(isinstance(label, kind) for label in listed) for kind in (str, numbers.Real | np.bool_)
    ):
        raise JaxprivError(f"classes must be all numbers or all text; got {classes!r:.200}.")
    ordered = np.unique(listed)
    if not 2 <= len(ordered) == len(listed) <= MAX_CLASSES:
        raise JaxprivError(
            f"classes must list from 2 to {MAX_CLASSES:,} different labels; got {classes!r:.200}."
        )
    return ordered


def check_kernel(kernel: Any) -> None:
    if kernel not in KERNELS:
        raise JaxprivError(f"kernel must be 'linear' or 'rbf'; got {kernel!r}.")


def training_rows(
    estimator: BaseEstimator, rows: Any, labels: Any, classes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The rows as a finite array, and each label's place among the classes."""
    try:
        rows, labels = validate_data(estimator, rows, labels)
        check_classification_targets(labels)
    except ValueError as error:
        raise JaxprivError(str(error)) from error
    if rows.shape[1] > MAX_FEATURES:
        raise JaxprivError(f"X has {rows.shape[1]:,} features; the limit is {MAX_FEATURES:,}.")
    places = {label: place for place, label in enumerate(classes.tolist())}
    codes = np.array([places.get(label, -1) for label in labels.tolist()])
    if (codes < 0).any():
        row = int(np.argmax(codes < 0))
        raise JaxprivError(
            f"Row {row} has the label {labels.tolist()[row]!r}, which is not in "
            f"classes={classes.tolist()!r:.200}."
        )
    return rows, codes


def new_rows(estimator: BaseEstimator, rows: Any) -> np.ndarray:
    """Rows for a fitted model, as a finite array with the columns that it was trained on."""
    check_is_fitted(estimator)
    try:
        return validate_data(estimator, rows, reset=False)
    except ValueError as error:
        raise JaxprivError(str(error)) from error
