"""`PrivateSVC`: the scikit-learn face of the private training."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags

from jaxpriv.errors import JaxprivError
from jaxpriv.svm import inputs
from jaxpriv.svm._conditioning import People, centre, class_counts, whiten
from jaxpriv.svm._descent import descend, plan
from jaxpriv.svm._mechanism import (
    WHOLE_SHARE,
    Mechanism,
    blocks,
    check_guarantee,
    is_number,
    random_bytes,
)
from jaxpriv.svm._perturbation import affordable_width, minimise
from jaxpriv.svm.budget import Budget
from jaxpriv.svm.features import FeatureMap, declared_shape

_MAX_COUNTS = {"n_components": inputs.MAX_FEATURES, "max_iter": 100_000, "n_samples": 10**12}
_PREDICTED_VALUES = 2**23
_MOST_PENALTY = 1e30  # Keeps it finite.


def _weighed(
    weights: np.ndarray | None,
    codes: np.ndarray,
    classes: int,
    people: People,
    mechanism: Mechanism,
) -> tuple[np.ndarray, float]:
    """The classes' weights, balanced if None, and about what the people weigh if none passes 1."""
    if weights is not None and np.ptp(weights) == 0:
        return weights, people.number
    counts = class_counts(codes, classes, people, mechanism).clip(0) + 1e-9
    if weights is None:
        # A class that may be absent would otherwise take all the weight.
        rarest = counts[counts > 1e-9].min(initial=counts.max())
        weights = counts.sum() / (classes * np.maximum(counts, rarest))
    return weights, max(counts @ weights / weights.max(), 1.0)


class PrivateSVC(ClassifierMixin, BaseEstimator):
    """A multi-class SVM that is (ε, δ)-private for one record or person, added or removed.

    Args:
        epsilon: Covers a whole record, features and label. ``inf`` trains without noise.
        delta: Keep it well below one over the number of rows. 0 gives pure ε.
        kernel: ``"linear"``, or ``"rbf"`` through random features that ignore the data.
        classes: Every label that could occur. Required, and public.
        bounds: ``(low, high)``, each a number or one per column. Required, and public. Values
            outside are clipped.
        image_shape: ``(height, width)`` or ``(height, width, channels)`` if the rows are flattened
            images, which are then described by fixed image features.
        C: The weight of the summed losses against ``|weights|² / 2``.
        class_weight: A dict from classes to factors of their losses, or ``"balanced"``, which
            weighs each by one over its noisy count.
        gamma: The RBF kernel's ``exp(-gamma |a - b|²)``, on rows scaled by ``bounds`` to lie from
            0 to 1, or on the image features. By default 6 / columns, or 1 for images.
        n_components: The number of random features. By default 1,024, or 128 with ``delta=0``.
        max_iter: The number of gradient steps. By default it follows from ε and n. With
            ``delta=0`` there are none: the minimum is always found.
        n_samples: About how many rows or people there are, if that is public; else it is estimated
            within ε. It only sets defaults, so a wrong value costs accuracy and not privacy.
        budget: A `Budget` that this fit is charged to.
        random_state: Makes the fit repeatable, and so not private.

    Attributes:
        classes_: The declared classes, sorted.
        coef_: A row per class, over the columns of X, or over the image or RBF features.
        intercept_: A value per class.
        epsilon_: The ε that the model satisfies: ``inf`` if it is not private.
        delta_: Its δ.
        unit_: What they cover: ``"person"`` with ``groups``, else ``"record"``.
        is_private_: False with ``random_state`` or ``epsilon=inf``.
        n_iter_: The number of gradient steps, or 1 with ``delta=0``.
    """

    class_weight: Mapping | str | None = None  # For models that were pickled without one.
    # With scikit-learn's metadata routing, a search or pipeline then hands the groups on.
    __metadata_request__fit: ClassVar = {"groups": True}

    def __init__(
        self,
        epsilon: float = 1.0,
        delta: float = 1e-5,
        *,
        kernel: str = "linear",
        classes: Iterable | None = None,
        bounds: tuple[ArrayLike, ArrayLike] | None = None,
        image_shape: tuple[int, ...] | None = None,
        C: float = 1.0,
        class_weight: Mapping | str | None = None,
        gamma: float | None = None,
        n_components: int | None = None,
        max_iter: int | None = None,
        n_samples: int | None = None,
        budget: Budget | None = None,
        random_state: Any = None,
    ) -> None:
        self.epsilon = epsilon
        self.delta = delta
        self.kernel = kernel
        self.classes = classes
        self.bounds = bounds
        self.image_shape = image_shape
        self.C = C
        self.class_weight = class_weight
        self.gamma = gamma
        self.n_components = n_components
        self.max_iter = max_iter
        self.n_samples = n_samples
        self.budget = budget
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Trains on rows ``(n, features)``. Bad input is refused before any budget is spent.

        With ``groups``, which names each row's person, ε covers all of a person's rows together.
        """
        self._check_settings()
        classes = inputs.declared_classes(self.classes)
        rows, codes = inputs.training_rows(self, X, y, classes)
        divisor = inputs.rows_of_each_person(groups, len(rows))
        class_weights = inputs.declared_weights(self.class_weight, classes)
        features = self._feature_map(rows.shape[1])
        epsilon, delta = float(self.epsilon), float(self.delta)
        mechanism = Mechanism(epsilon, delta, random_bytes(self.random_state))
        claimed = epsilon if self.random_state is None else math.inf
        unit = "record" if groups is None else "person"
        if self.budget is not None:
            self.budget.charge(claimed, delta, unit)

        rows = features(rows, spare_columns=1)
        public = self.n_samples
        people = People(divisor, public) if public else People.counted(divisor, mechanism)
        class_weights, mass = _weighed(class_weights, codes, len(classes), people, mechanism)
        largest = class_weights.max()
        shares = np.floor(class_weights / largest * WHOLE_SHARE)[codes] // divisor
        width = rows.shape[1] - 1
        width = width if delta else affordable_width(width, mass, len(classes), epsilon)
        rows, affine = centre(rows, features.radius, width, people, mechanism)
        problem = rows, codes, shares, len(classes)
        penalty = 1 / max(self.C * float(largest), 1 / _MOST_PENALTY)
        if delta:
            whitening = whiten(rows, people, mechanism)
            schedule = plan(mass, rows.shape[1], self.max_iter, mechanism)
            weights, steps = descend(*problem, schedule, penalty, mechanism), schedule.steps
            weights = weights if whitening is None else whitening @ weights
        else:
            weights, steps = minimise(*problem, penalty, mass, mechanism), 1

        # Training scaled each row by a positive number, which changes no row's best class.
        self.coef_, self.intercept_ = features.in_reported_units(*affine.undone(weights))
        self.classes_, self.n_iter_, self.unit_, self._features = classes, steps, unit, features
        self.epsilon_, self.delta_, self.is_private_ = claimed, delta, claimed < math.inf
        return self

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """A score per row and class; for two classes, the second's lead over the first."""
        scores = self._scores(X)
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: ArrayLike) -> np.ndarray:
        best = self._scores(X).argmax(axis=1)
        return self.classes_[best]

    def _scores(self, X: ArrayLike) -> np.ndarray:
        rows = inputs.new_rows(self, X)
        parts = blocks(len(rows), self.coef_.shape[1], _PREDICTED_VALUES)
        scores = [self._features.reported(rows[block]) @ self.coef_.T for block in parts]
        return np.concatenate(scores) + self.intercept_

    def _feature_map(self, columns: int) -> FeatureMap:
        bounds = inputs.Bounds.declared(self.bounds, columns)
        is_pure = self.delta == 0
        features = FeatureMap(bounds, declared_shape(self.image_shape, columns), coarse=is_pure)
        if self.kernel == "linear":
            return features
        return features.with_rbf(self.gamma, self.n_components or (128 if is_pure else 1024))

    def _check_settings(self) -> None:
        check_guarantee(self.epsilon, self.delta)
        inputs.check_kernel(self.kernel)
        if not (is_number(self.C) and self.C > 0):
            raise JaxprivError(f"C must be a positive number; got {self.C!r}.")
        if self.gamma is not None and not (is_number(self.gamma) and 0 < self.gamma <= 1e9):
            raise JaxprivError(
                f"gamma must be a positive number up to 1e9, or None for a default that does not "
                f"read the data; got {self.gamma!r}."
            )
        for name, most in _MAX_COUNTS.items():
            value = getattr(self, name)
            if value is not None and not (
                isinstance(value, int | np.integer) and 0 < value <= most
            ):
                raise JaxprivError(
                    f"{name} must be a whole number from 1 to {most:,}, or None; got {value!r}."
                )
        if not isinstance(self.budget, Budget | None):
            raise JaxprivError(f"budget must be a Budget, such as Budget(3); got {self.budget!r}.")

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "classes_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.poor_score = True  # On the checks' few rows, the noise wins.
        return tags
