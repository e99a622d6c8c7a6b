"""Differentially private support vector machines, as scikit-learn classifiers."""

from jaxpriv.svm.budget import Budget
from jaxpriv.svm.estimator import PrivateSVC
from jaxpriv.svm.noisy_pixels import NoisyPixelSVC

__all__ = ["Budget", "NoisyPixelSVC", "PrivateSVC"]
