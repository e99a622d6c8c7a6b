"""Checks of the rows, and of the public facts that the user declares about them."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxpriv.errors import JaxprivError

# Within these, every norm stays below `EXACT_LENGTH`.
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

    @property
    def origin(self) -> np.ndarray:
        """Where the values are first taken to lie. Loose bounds are mostly loose away from 0."""
        return np.where((self.low <= 0) & (self.high >= 0), 0, (self.low + self.high) / 2)

    @property
    def reach(self) -> np.ndarray:
        return np.maximum(self.high - self.origin, self.origin - self.low)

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


def rows_of_each_person(groups: Any, rows: int) -> np.ndarray:
    """For each row, how many have its group."""
    if groups is None:
        return np.ones(rows, np.int64)
    import pandas as pd

    people = np.asarray(groups, None if hasattr(groups, "dtype") else object)
    if people.shape != (rows,):
        raise JaxprivError(f"groups must have shape ({rows},), one per row; got {people.shape}.")
    if ((codes := pd.factorize(people)[0]) < 0).any():
        raise JaxprivError(f"Row {codes.argmin()} has no group, so nobody knows whose it is.")
    return np.bincount(codes)[codes]


def declared_weights(class_weight: Any, classes: np.ndarray) -> np.ndarray | None:
    """A weight for each class, or None if they are to be balanced."""
    if isinstance(class_weight, str) and class_weight == "balanced":
        return None
    given = {} if class_weight is None else class_weight
    if isinstance(given, Mapping) and set(given) <= set(classes.tolist()):
        weights = [given.get(label, 1) for label in classes.tolist()]
        if all(isinstance(w, numbers.Real) and 0 <= float(w) < np.inf for w in weights) and any(
            weights
        ):
            return np.array(weights, float)
    raise JaxprivError(
        "class_weight must be None, 'balanced', or a dict from some of the classes to weights that "
        f"are finite and not negative; got {class_weight!r:.200}."
    )


def new_rows(estimator: BaseEstimator, rows: Any) -> np.ndarray:
    """Rows for a fitted model, as a finite array with the columns that it was trained on."""
    check_is_fitted(estimator)
    try:
        return validate_data(estimator, rows, reset=False)
    except ValueError as error:
        raise JaxprivError(str(error)) from error
