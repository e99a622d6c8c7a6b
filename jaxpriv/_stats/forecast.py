"""What the test people will show of a code, simulated before it meets them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from jaxpriv._stats import certificate
from jaxpriv._stats.certificate import Sample
from jaxpriv._stats.leak import MIN_CELL_PEOPLE, MIN_PEOPLE_TO_PASS, lowest_upper_end

_MOST_DRAWS, _FEWEST_DRAWS, _VALUES_DRAWN = 200, 8, 2**21
# Gaps that luck explains are still taken at this much of their size, since labels that were
# balanced on some people hide their true gaps from those people.
_LEAST_BELIEF = 0.5
_SURE = 3.0  # Standard deviations.


@dataclass(frozen=True)
class Tables:
    """The codewords of some people, by combination of the targets, private class and codeword.

    Attributes:
        people: In each cell: (combinations, classes).
        means: Each cell's chance of each codeword.
        variances: Of one person's probabilities. A small cell may hide its own, so each has
            at least
            that of its combination.
        spreads: What a certificate would take for the cells' variances.
    """

    people: np.ndarray
    means: np.ndarray
    variances: np.ndarray
    spreads: np.ndarray

    @classmethod
    def of(cls, sample: Sample, combinations: int) -> Self:
        size, rows = combinations * sample.classes, np.arange(len(sample.cell))
        members = sparse.csr_array((np.ones(len(rows)), (sample.cell, rows)), (size, len(rows)))
        people = members.sum(axis=1).reshape(combinations, -1, 1)

        def averages(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            sums = (members @ values).reshape(combinations, sample.classes, -1)
            alike = people.sum(axis=1, keepdims=True)
            pooled = np.where(alike, sums.sum(1, keepdims=True) / alike.clip(1), values.mean(0))
            return np.where(people, sums / people.clip(1), pooled), pooled

        (means, pooled), (squares, pooled_squares) = map(
            averages, (sample.probabilities, sample.probabilities**2)
        )
        variances = np.maximum(squares - means**2, pooled_squares - pooled**2).clip(0)
        return cls(people[:, :, 0], means, variances, certificate.rehearse(sample, size)[1])

    @classmethod
    def of_coin(cls, heads: float, shape: tuple[int, ...]) -> Self:
        """A code of two codewords that is known to leak nothing."""
        means = np.broadcast_to([heads, 1 - heads], (*shape, 2))
        variances = means * (1 - means)
        return cls(np.full(shape, 1e12), means, variances, variances[:, :, 0].ravel() + 1e-9)

    @property
    def chance(self) -> float:
        return 1 / self.people.shape[1]

    @cached_property
    def gains(self) -> tuple[np.ndarray, np.ndarray]:
        """The best table's leak above chance in each combination, and draws of it by luck alone."""
        counted = self.people >= MIN_CELL_PEOPLE
        by_luck = self._noise(1 / self.people.clip(1), np.random.default_rng(0))
        return _gain(self.means, counted), _gain(by_luck + self._pooled(), counted)

    def noise_of_leak(self) -> float:
        """The standard deviation of these people's leak, if the code leaks nothing."""
        return float(np.std(self.gains[1] @ _shares(self.people)))

    def exceed_somewhere(self, limit: float) -> bool:
        """Whether some combination's own leak is above the limit, and not by luck."""
        gain, by_luck = self.gains
        sure = _SURE + np.sqrt(np.log(len(gain)) / 2)
        doubtful = by_luck.mean(axis=0) + sure * by_luck.std(axis=0)
        return bool(np.any(gain > np.maximum(limit - self.chance, doubtful)))

    def forecast(
        self, expected: np.ndarray, certified: bool, rng: np.random.Generator
    ) -> np.ndarray:
        """Draws of the certificate, or else of the upper end of the audit's interval.

        Args:
            expected: The test people that each cell is expected to hold.
        """
        gain, by_luck = (each @ _shares(self.people) for each in self.gains)
        belief = np.clip(1 - (by_luck.mean() / (gain + 1e-12)) ** 2, _LEAST_BELIEF, 1)
        # An audit sees one drawn codeword of each row, and not its probabilities.
        tables = self if certified else replace(self, variances=self.means * (1 - self.means))
        pooled = self._pooled()
        drawn = tables._noise(1 / expected.clip(1), rng)
        drawn += pooled + belief * (self.means - pooled)
        drawn += self._noise(belief / self.people.clip(1), rng)
        if not certified:
            gains = _gain(drawn, expected >= MIN_CELL_PEOPLE) @ _shares(expected)
            return np.minimum(lowest_upper_end(expected) + gains, 1)
        if expected.sum() < MIN_PEOPLE_TO_PASS:
            return np.ones(len(drawn))
        classes, flat = expected.shape[1], expected.ravel()
        lambda_ = certificate.best_lambda(flat, flat.sum(), self.spreads, classes)[0]
        plans = (
            certificate.plan_cells(counts, self.spreads, classes, lambda_)
            for counts in rng.poisson(flat, (len(drawn), len(flat)))
        )
        return np.array(
            [
                min(plan.bound(means.reshape(len(flat), -1), plan.cost), 1)
                for plan, means in zip(plans, drawn, strict=True)
            ]
        )

    def _pooled(self) -> np.ndarray:
        weight = self.people + 1e-9
        shares = weight / weight.sum(axis=1, keepdims=True)
        return (shares[:, None] @ self.means).astype(np.float32)

    def _noise(self, scale: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draws of sampling errors, which sum to about zero over the codewords."""
        draws = np.clip(_VALUES_DRAWN // self.means.size, _FEWEST_DRAWS, _MOST_DRAWS)
        share = self.variances / (self.variances.sum(axis=2, keepdims=True) + 1e-30)
        noise = rng.standard_normal((draws, *self.means.shape), np.float32)
        noise *= np.sqrt(self.variances * scale[:, :, None])
        noise -= share.astype(np.float32) * noise.sum(axis=3, keepdims=True)
        noise /= np.sqrt((1 - share).clip(0.5))
        return noise


def lowest_limit(counts: np.ndarray, certified: bool) -> float:
    """The least that test people in these cells could show: their figure for a constant code."""
    return certificate.lowest_bound(counts) if certified else lowest_upper_end(counts)


def _shares(people: np.ndarray) -> np.ndarray:
    return people.sum(axis=1) / max(people.sum(), 1e-9)


def _gain(means: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """Among the ``counted`` cells of each combination, rescaled as the audit does."""
    count, classes = counted.sum(axis=1), counted.shape[1]
    best = np.where(counted[:, :, None], means, -1).max(axis=-2).sum(axis=-1)
    return np.where(count > 1, (best - 1) / (count - 1).clip(1) * (1 - 1 / classes), 0)
