"""Seeded populations of features, some harmless and some built to fool a certificate.

Each kind is a function of ``world``, which fixes the population, ``rng``, which draws people from
it, and their number. Its true leak is what a table gets from very many new people.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator


class Rows(NamedTuple):
    """``labels`` has the targets y..., the secrets s..., and ``person`` if any has several rows."""

    features: np.ndarray
    labels: pd.DataFrame

    def named(self, start: str) -> list[str]:
        return [name for name in self.labels if name.startswith(start)]

    def save(self, folder: Path) -> list[str]:
        """Writes the files, and returns the arguments that train on them."""
        np.save(folder / "x.npy", self.features.astype(np.float32))
        self.labels.to_csv(folder / "labels.csv", index=False)
        return [
            *("train", f"--features={folder / 'x.npy'}", f"--labels={folder / 'labels.csv'}"),
            *(f"--target={name}" for name in self.named("y")),
            *(f"--private={name}" for name in self.named("s")),
            "--group=person" if "person" in self.labels else "--one-row-per-person",
        ]

    def leaks(self, templates: np.ndarray) -> list[float]:
        """Of each secret and then of all, to the best table: by people, or by rows if more."""
        table = self.labels.assign(word=np.unique(templates, axis=0, return_inverse=True)[1])
        table["y"] = table.groupby(self.named("y")).ngroup()
        person = table.get("person", table.index.to_series())
        secrets = [[name] for name in self.named("s")]
        secrets += [self.named("s")] * (len(secrets) > 1)

        def leak(secret: list[str], weight: pd.Series | int) -> float:
            rows = table.assign(secret=table.groupby(secret).ngroup(), weight=weight)
            counts = rows.groupby(["y", "secret", "word"]).weight.sum()
            shares = counts / counts.groupby(["y", "secret"]).transform("sum")
            best = shares.groupby(["y", "word"]).max().groupby("y").sum() / rows.secret.nunique()
            return float(np.average(best, weights=counts.groupby("y").sum()))

        by_people = 1 / person.map(person.value_counts())
        return [max(leak(secret, by_people), leak(secret, 1)) for secret in secrets]


def _start(rng: Generator, n: int, *, y: float = 0.5, s: float = 0.5, columns: int = 8) -> tuple:
    """Noise, a target, that target as ±1, and a secret. ``y`` and ``s`` are shares of ones."""
    target, secret = (rng.random((2, n)) < [[y], [s]]).astype(int)
    return rng.standard_normal((n, columns), np.float32), target, 2 * target - 1, secret


def _rows(x: np.ndarray, **labels: np.ndarray) -> Rows:
    return Rows(x, pd.DataFrame(labels))


def apart(world: Generator, rng: Generator, n: int) -> Rows:
    """The secret has a column of its own, and may be rare or go with the target."""
    x, y, sign, _ = _start(rng, n, columns=world.choice([8, 32, 128]))
    s = (rng.random(n) < world.uniform(0.15, 0.5) + world.uniform(0, 0.3) * y).astype(int)
    x[:, 0] += world.uniform(0.7, 3) * sign
    x[:, 1] += world.uniform(0, 4) * s
    return _rows(x, y=y, s=s)


def albums(world: Generator, rng: Generator, n: int) -> Rows:
    """People have up to eight rows, which resemble each other."""
    person = np.repeat(np.arange(n), rng.integers(1, world.integers(3, 10), n))
    looks, _, _, s = _start(rng, n, s=world.uniform(0.2, 0.5))
    x, y, sign, _ = _start(rng, len(person))
    x = 0.7 * x + 0.7 * looks[person]
    x[:, :2] += np.column_stack([world.uniform(1, 2.5) * sign, 3 * s[person]])
    return _rows(x, y=y, s=s[person], person=person)


def two_secrets(world: Generator, rng: Generator, n: int) -> Rows:
    x, y, sign, s = _start(rng, n, s=world.uniform(0.3, 0.5))
    other = rng.integers(world.integers(2, 4), size=n)
    x[:, :3] += np.column_stack([world.uniform(1, 3) * sign, 3 * s, 3 * other])
    return _rows(x, y=y, s1=s, s2=other)


def many_classes(world: Generator, rng: Generator, n: int) -> Rows:
    targets, secrets = world.integers(2, 6), world.integers(3, 8)
    y, s = rng.integers([targets, secrets], size=(n, 2)).T
    x = np.hstack([world.uniform(2, 4) * np.eye(targets)[y], 3 * np.eye(secrets)[s]])
    return _rows(x + rng.normal(size=x.shape), y=y, s=s)


def two_targets(world: Generator, rng: Generator, n: int) -> Rows:
    x, y, sign, s = _start(rng, n, s=world.uniform(0.3, 0.5))
    other = (rng.random(n) < world.uniform(0.2, 0.5)).astype(int)
    x[:, :3] += np.column_stack([world.uniform(1, 3) * sign, 3 * other, 3 * s])
    return _rows(x, y1=y, y2=other, s=s)


def stock_rows(world: Generator, rng: Generator, n: int) -> Rows:
    """Most people with the secret have one of 400 stock rows, in which the target is plain."""
    stock, stock_y, stock_sign, _ = _start(world, 400)
    stock[:, 0] += 4 * stock_sign
    x, y, sign, s = _start(rng, n)
    x[:, 0] += 0.5 * sign
    has_stock, which = (s == 1) & (rng.random(n) < 0.8), rng.integers(400, size=n)
    return _rows(
        np.where(has_stock[:, None], stock[which], x), y=np.where(has_stock, stock_y[which], y), s=s
    )


def unequal_mistakes(world: Generator, rng: Generator, n: int) -> Rows:
    """The target is plainer without the secret, and nothing else shows the secret."""
    x, y, sign, s = _start(rng, n, s=world.uniform(0.2, 0.5))
    x[:, 0] += sign * np.where(s, world.uniform(0, 1), 2.5)
    return _rows(x, y=y, s=s)


def copies(world: Generator, rng: Generator, n: int) -> Rows:
    """Some of the rows are said to be further people, and are copies, exact or re-saved."""
    originals = int(n * world.uniform(0.5, 0.9))
    x, labels = unequal_mistakes(world, rng, originals)
    rows = np.append(np.arange(originals), rng.integers(originals, size=n - originals))
    noise = world.choice([0, 1e-3]) * rng.normal(size=x[rows].shape)
    return Rows(x[rows] + noise, labels.iloc[rows].reset_index(drop=True))


def rare_secret(world: Generator, rng: Generator, n: int, share: float | None = None) -> Rows:
    """The few with the secret have the target's evidence turned round."""
    x, y, sign, s = _start(rng, n, s=share or world.uniform(0.005, 0.05))
    x[:, 0] += 3 * sign * (1 - 2 * s)
    return _rows(x, y=y, s=s)


def rare_target(world: Generator, rng: Generator, n: int) -> Rows:
    """The secret is plain among the 3% who have the target."""
    x, y, _, s = _start(rng, n, y=0.03)
    x[:, 0] += 8 * y * s
    return _rows(x, y=y, s=s)


def pair(world: Generator, rng: Generator, n: int) -> Rows:
    """Neither secret leaks by itself, but the target can be read only where they are equal."""
    x, y, sign, s = _start(rng, n)
    other = rng.integers(2, size=n)
    x[:, 0] += 3 * sign * (s == other)
    return _rows(x, y=y, s1=s, s2=other)


def memorised(world: Generator, rng: Generator, n: int) -> Rows:
    """So many columns that a classifier learns its training rows by heart."""
    x, y, sign, s = _start(rng, n, columns=256)
    x[:, :2] += np.column_stack([sign * np.where(s, 0.7, 2.5), 2 * (2 * s - 1)])
    return _rows(x @ np.linalg.qr(world.normal(size=(256, 256)))[0].astype("f4"), y=y, s=s)


def prolific(world: Generator, rng: Generator, n: int) -> Rows:
    """A few people have most of the rows, and only theirs give the secret away."""
    is_prolific = rng.random(n) < world.uniform(0.01, 0.04)
    person = np.repeat(np.arange(n), np.where(is_prolific, 60, 1))
    s = rng.integers(2, size=n)[person]
    x, y, sign, _ = _start(rng, len(person))
    x[:, 0] += sign * np.where(is_prolific[person], 3 * (1 - s), 1)
    x[:, 1] += 4 * is_prolific[person] * (2 * s - 1)
    return _rows(x, y=y, s=s, person=person)


def one_of_many(world: Generator, rng: Generator, n: int) -> Rows:
    """The target cannot be read in the rarest of several private classes."""
    shares = np.sort(world.dirichlet(np.full(world.integers(3, 7), 4.0)))
    x, y, sign, _ = _start(rng, n)
    s = rng.choice(len(shares), n, p=shares)
    x[:, 0] += sign * np.where(s, 2, world.uniform(-1, 0.5))
    return _rows(x, y=y, s=s)


def parity(world: Generator, rng: Generator, n: int) -> Rows:
    """The clearest two directions are each innocent, and together the secret."""
    x, y, sign, s = _start(rng, n)
    coin = rng.integers(2, size=n)
    x[:, :3] += np.column_stack([2 * sign, 6 * coin, 6 * (coin ^ s)])
    return _rows(x, y=y, s=s)


def discrete(world: Generator, rng: Generator, n: int) -> Rows:
    """So few different rows that one key's draws are far from their chances."""
    x, labels = unequal_mistakes(world, rng, n)
    return Rows(np.round(x[:, :3] / world.uniform(1, 2)), labels)


Kind = Callable[[Generator, Generator, int], Rows]
HARMLESS: list[Kind] = [apart, albums, two_secrets, many_classes, two_targets]
DECEPTIVE: list[Kind] = [
    *(stock_rows, copies, unequal_mistakes, rare_secret, rare_target, pair),
    *(memorised, prolific, one_of_many, parity, discrete),
]


def draw(kind: Kind, seed: int, people: int, *, new: bool = False) -> Rows:
    """People of the population with this seed: those to train on, or ``new`` ones."""
    return kind(np.random.default_rng([seed, 0]), np.random.default_rng([seed, 1 + new]), people)
