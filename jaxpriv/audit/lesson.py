"""What an attacker is given for one fold. The test rows' labels are not in it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from jaxpriv.stats.leak import Cells
from jaxpriv.stats.splits import Split

_MAX_KNOWN_COMBINATIONS = 32


def one_hot_targets(combination: np.ndarray) -> np.ndarray:
    """Every row's combination of targets, one-hot over the most common ones."""
    common = np.argsort(-np.bincount(combination), kind="stable")
    return (combination[:, None] == common[:_MAX_KNOWN_COMBINATIONS]).astype(np.float32)


@dataclass(frozen=True)
class Lesson:
    """An attacker learns from `train` and returns log-odds for `asked`: validation, then test."""

    train: np.ndarray
    secret: np.ndarray
    weight: np.ndarray  # Mean 1.
    asked: np.ndarray
    validation_secret: np.ndarray
    validation_weight: np.ndarray  # Sum 1.
    combination: np.ndarray  # Of every row: the attacker knows the true targets.
    testable: np.ndarray
    seed: int

    @classmethod
    def of(cls, cells: Cells, split: Split, seed: int) -> "Lesson":
        train, validation = (rows[cells.tested[rows]] for rows in split[:2])
        return cls(
            train,
            cells.secret[train],
            cells.weights(train) * len(train),
            np.concatenate([validation, split.test]),
            cells.secret[validation],
            cells.weights(validation),
            cells.combination,
            cells.testable,
            seed,
        )

    @property
    def classes(self) -> int:
        return self.testable.shape[1]

    @property
    def validation(self) -> np.ndarray:
        return self.asked[: len(self.validation_secret)]

    @cached_property
    def targets(self) -> np.ndarray:
        return one_hot_targets(self.combination)

    def validation_log_odds(self, scores: np.ndarray) -> np.ndarray:
        """Log-probabilities of the validation rows, over the classes that their targets allow."""
        allowed = self.testable[self.combination[self.validation]]
        return special.log_softmax(np.where(allowed, scores[: len(allowed)], -np.inf), axis=1)

    def validation_loss(self, scores: np.ndarray) -> float:
        chosen = np.arange(len(self.validation_secret)), self.validation_secret
        return float(-self.validation_weight @ self.validation_log_odds(scores)[chosen])
