"""Runs the commands on a population, and reads what they leave."""

import json
from typing import NamedTuple

import numpy as np

from experiments import populations
from jaxpriv import pipeline
from tests.cli.test_train import jaxpriv


class Outcome(NamedTuple):
    status: int
    figures: dict
    page: str


def outcome(status, folder):
    figures = json.loads((folder / "audit.json").read_text())
    assert (status == 1) == (figures["passed"] is False) == bool(figures["reasons"])
    return Outcome(status, figures, (folder / "report.html").read_text())


def train(home, rows, options=""):
    command = " ".join(rows.save(home))
    return outcome(jaxpriv(home, f"{command} --no-rivals --out run {options}"), home / "run")


def leaks(home, rows):
    """What the best table gets from the run's templates of these rows."""
    templates = pipeline.load_model(home / "run").templates(rows.features.astype(np.float32))
    return rows.leaks(templates)


def new_people(kind, count=40_000):
    return populations.draw(kind, 0, count, new=True)


def headline(page):
    return page.partition("<h1")[2].partition(">")[2].partition("</h1>")[0]
