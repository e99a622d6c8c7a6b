"""How often the certificate fails, and how wide it is, on populations whose leak is known.

    python experiments/certificate_coverage.py [--populations 1000] [--people 600]

A population has one or two binary targets, a secret of two or three unequal classes, and a code of
noisy labels with up to two further bits. People have 1 to 9 rows, which resemble each other, and a
third of the populations have a cell of about 1% of the people.
"""

import argparse
from typing import NamedTuple

import numpy as np

from jaxpriv._stats.certificate import Sample, certify, sample_of
from jaxpriv._stats.leak import Cells


class Population(NamedTuple):
    shares: np.ndarray  # Of the cells: (combinations, classes).
    words: np.ndarray  # Each cell's chance of each word.
    habit: float  # The chance that a row repeats its person's usual word.

    @property
    def leak(self) -> float:
        return float(self.shares.sum(axis=1) @ self.words.max(axis=1).sum(axis=1) / self.classes)

    @property
    def classes(self) -> int:
        return self.shares.shape[1]

    def sample(self, people: int, rng: np.random.Generator) -> Sample:
        def choose(chances: np.ndarray) -> np.ndarray:
            return (chances.cumsum(axis=-1)[..., :-1] < rng.random((*chances.shape[:-1], 1))).sum(
                -1
            )

        secret = choose(np.tile(self.shares.sum(axis=0), (people, 1)))
        given_secret = (self.shares / self.shares.sum(axis=0)).T[secret]
        person = np.repeat(np.arange(people), rng.integers(1, 10, people))
        # Most rows keep their person's combination, and the rest draw their own.
        keeps = rng.random(len(person)) < 0.8
        combination = np.where(keeps, choose(given_secret)[person], choose(given_secret[person]))
        usual = choose(self.words[:, secret])[combination, person]
        fresh = choose(self.words[combination, secret[person]])
        word = np.where(rng.random(len(person)) < self.habit, usual, fresh)
        cells = Cells(secret[person], combination, person, self.classes)
        return sample_of(np.eye(self.words.shape[2])[word], cells, rng)


def draw_population(rng: np.random.Generator) -> Population:
    combinations, classes, endings = rng.choice([2, 4]), rng.choice([2, 3]), 2 ** rng.integers(3)
    shares = rng.dirichlet(np.full(combinations * classes, 6.0))
    if rng.random() < 1 / 3:
        shares[0] = rng.uniform(0.002, 0.02)
    labels = np.full((combinations, combinations), rng.uniform(0.01, 0.15) / combinations)
    labels += np.diag(1 - labels.sum(axis=1))
    fair = np.repeat(labels, endings, axis=1)[:, None]
    tilt = rng.choice([0, 0.1, 0.3, 1]) * rng.normal(size=(combinations, classes, fair.shape[2]))
    words = fair * np.exp(tilt)
    return Population(
        (shares / shares.sum()).reshape(combinations, classes),
        words / words.sum(axis=2, keepdims=True),
        rng.uniform(0, 0.6),
    )


def slacks(populations: int, people: int, seed: int = 0) -> np.ndarray:
    """The bound less the true leak. No bound counts as a bound of 1."""
    rng, found = np.random.default_rng(seed), []
    for _ in range(populations):
        population = draw_population(rng)
        bound = certify(population.sample(people, rng), population.sample(people, rng)).bound
        found.append((1.0 if bound is None else bound) - population.leak)
    return np.array(found)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--populations", type=int, default=1000)
    parser.add_argument("--people", type=int, default=600)
    options = parser.parse_args()
    slack = slacks(options.populations, options.people)
    low, median, high = 100 * np.quantile(slack, [0.1, 0.5, 0.9])
    print(f"Failures: {np.sum(slack < 0)} of {len(slack)}")
    print(f"Slack: median {median:.1f} points, and {low:.1f} to {high:.1f} in four of five")
