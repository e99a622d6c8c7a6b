"""The paper's Algorithm 1: Laplace noise on the training pixels, then an ordinary SVM."""

import math
import warnings
from collections.abc import Iterable
from fractions import Fraction
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.dummy import DummyClassifier
from sklearn.svm import SVC
from sklearn.utils import Tags

from jaxpriv.errors import JaxprivError
from jaxpriv.svm import inputs
from jaxpriv.svm._mechanism import (
    MAX_SCALE,
    RandomBytes,
    check_guarantee,
    discrete_laplace,
    random_bytes,
    uniform,
)

_LEVELS = 2**16  # Grid steps from the low bound to the high one.
_MAX_LABEL_EPSILON = 10


class NoisyPixelSVC(ClassifierMixin, BaseEstimator):
    """scikit-learn's `SVC`, trained on noised rows. It is here for comparison: use `PrivateSVC`.

    Args:
        epsilon: With ``per="image"``, the pure ε of one record replaced, label included. With
            ``per="pixel"``, the paper's: noise of scale 1 / ε on each value, and none on labels.
        per: ``"image"`` or ``"pixel"``.
        kernel: ``"linear"`` or ``"rbf"``.
        classes: Every label that could occur. Required, and public.
        bounds: ``(low, high)`` of the values. Required, and public.
        random_state: Makes the fit repeatable, and so not private.

    Attributes:
        classes_: The declared classes, sorted.
        epsilon_: The true ε of a whole image, which per pixel is far above ``epsilon``.
        delta_: Always 0.
        is_private_: Whether ``epsilon_`` is finite and covers the label too.
        svc_: The fitted SVM. Its support vectors are noised rows.
    """

    def __init__(
        self,
        epsilon: float = 1.0,
        *,
        per: str = "image",
        kernel: str = "linear",
        classes: Iterable | None = None,
        bounds: tuple[ArrayLike, ArrayLike] | None = None,
        random_state: Any = None,
    ) -> None:
        self.epsilon = epsilon
        self.per = per
        self.kernel = kernel
        self.classes = classes
        self.bounds = bounds
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Trains on noised copies of the rows. The time grows with the square of their number."""
        check_guarantee(self.epsilon)
        inputs.check_kernel(self.kernel)
        if self.per not in ("image", "pixel"):
            raise JaxprivError(f"per must be 'image' or 'pixel'; got {self.per!r}.")
        classes = inputs.declared_classes(self.classes)
        rows, codes = inputs.training_rows(self, X, y, classes)
        bounds = inputs.Bounds.declared(self.bounds, rows.shape[1])
        source, epsilon = random_bytes(self.random_state), float(self.epsilon)
        rows = noised_rows(rows, bounds, epsilon, self.per, source)
        if self.per == "image" and epsilon < math.inf:
            codes = noised_labels(codes, len(classes), _label_epsilon(epsilon), source)
        true_epsilon = image_epsilon(epsilon, self.per, bounds)
        if self.per == "pixel" and epsilon < math.inf:
            warnings.warn(
                f"epsilon={epsilon:.3g} per pixel is epsilon={true_epsilon:,.1f} per image, and "
                "the labels are not protected.",
                stacklevel=2,
            )
        # At C = 1, the linear kernel's solver takes hours on rows that are mostly large noise.
        # The rows are noised by now, so their size is free to read.
        size = float(np.mean(rows.var(axis=0))) * rows.shape[1] ** 0.5
        svc = SVC(C=1 / max(size, 1) if self.kernel == "linear" else 1, kernel=self.kernel)
        self.svc_ = (svc if np.ptp(codes) else DummyClassifier()).fit(rows, codes)
        self.classes_, self._bounds = classes, bounds
        self.epsilon_, self.delta_ = true_epsilon if self.random_state is None else math.inf, 0.0
        self.is_private_ = self.per == "image" and self.epsilon_ < math.inf
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Classifies clean rows."""
        rows = inputs.new_rows(self, X)
        return self.classes_[self.svc_.predict(self._bounds.clip(rows))]

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "classes_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.poor_score = True
        return tags


def image_epsilon(epsilon: float, per: str, bounds: inputs.Bounds) -> float:
    """Two images can differ by the whole range in every pixel, and the pixels' ε add up."""
    return epsilon if per == "image" else epsilon * float(np.sum(bounds.high - bounds.low))


def noised_rows(
    rows: np.ndarray, bounds: inputs.Bounds, epsilon: float, per: str, source: RandomBytes
) -> np.ndarray:
    """The rows clipped, rounded to a grid and given discrete Laplace noise, in their units."""
    steps = np.rint(bounds.scale(rows) * _LEVELS).astype(np.int64)
    ranges = bounds.high - bounds.low
    for span in np.unique(ranges) if epsilon < math.inf else ():
        if per == "pixel":
            each = Fraction(epsilon) * Fraction(span)
        else:
            each = (Fraction(epsilon) - _label_epsilon(epsilon)) / len(ranges)
        if (scale := math.ceil(_LEVELS / each)) > MAX_SCALE:
            raise JaxprivError("epsilon is too small for these bounds and so many features.")
        count = len(rows) * int(np.sum(ranges == span))
        steps[:, ranges == span] += discrete_laplace(source, scale, count).reshape(len(rows), -1)
    return bounds.low + steps * ranges / _LEVELS


def noised_labels(
    codes: np.ndarray, classes: int, epsilon: Fraction, source: RandomBytes
) -> np.ndarray:
    """Randomised response: the true class is ``exp(epsilon)`` times as likely as any other."""
    noised = codes.copy()
    open_rows = np.arange(len(codes))
    while len(open_rows):
        offered = uniform(source, classes, len(open_rows))
        # A Laplace magnitude reaches m with probability at least exp(-m / scale).
        sizes = np.abs(discrete_laplace(source, 2**32, len(open_rows)))
        taken = (offered == codes[open_rows]) | (sizes >= math.floor(epsilon * 2**32))
        noised[open_rows[taken]] = offered[taken]
        open_rows = open_rows[~taken]
    return noised


def _label_epsilon(epsilon: float) -> Fraction:
    return min(Fraction(epsilon) / 2, Fraction(_MAX_LABEL_EPSILON))
