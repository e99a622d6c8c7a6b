"""The chosen code's one meeting with the test people."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from jaxpriv.data.splits import TEST, VALIDATION
from jaxpriv.release.choice import BUDGET, Choice
from jaxpriv.release.coder import Coder
from jaxpriv.release.study import Study
from jaxpriv.stats.certificate import certify, people_needed, sample_of
from jaxpriv.stats.look_up import hindsight_leak, leak_of_several

_ROWS_OF_ONE_PERSON = 5
_USEFUL_EXCESS = 0.1  # The bound that people are counted for, where the user sets no limit.


@dataclass(frozen=True)
class Bound:
    """The certificate of one private column, or of several together.

    Attributes:
        copied: Further test people, left out for having a copy of another person's record.
        untested_share: The part of the bound that is cells counted as fully leaked.
        people_needed: Roughly, for a bound of ``aim`` on a code that leaks nothing.
        leak_of_five: Measured from five rows of each person. No bound covers that.
    """

    chance: float
    bound: float | None
    people: int
    copied: int
    untested_share: float
    aim: float
    people_needed: int | None
    leak_of_five: float | None


def certify_code(study: Study, coder: Coder, max_leak: float | None, seed: int) -> list[Bound]:
    """A bound for each of `Study.secrets`, or none if people are not known.

    It rests on the words' chances, and so does not depend on the key.
    """
    if study.groups is None:
        return []
    rng = np.random.default_rng([seed, 4])
    test, validation = study.new_test_rows(), study.enough_rows(VALIDATION, seed)
    people, declared = (len(np.unique(study.groups[rows])) for rows in (test, study.rows(TEST)))
    chances = coder.all_chances(study.features[np.append(test, validation)])
    tested, piloting = np.split(chances, [len(test)])
    bounds = []
    for secret, pilot_cells in enumerate(study.secrets(validation)):
        pilot, chance = sample_of(piloting, pilot_cells, rng), 1 / pilot_cells.classes
        bound, untested, of_five = None, 1.0, None
        if people:
            cells = study.secrets(test)[secret]
            bound, _, _, untested = certify(sample_of(tested, cells, rng), pilot)
            # People count equally there, but those with many rows may leak more than the rest.
            bound = bound and max(bound, hindsight_leak(tested, cells))
            of_five = leak_of_several(tested, cells, _ROWS_OF_ONE_PERSON, rng)
        aim = chance + _USEFUL_EXCESS if max_leak is None else max_leak
        needed = people_needed(pilot, aim)
        bounds.append(
            Bound(chance, bound, people, declared - people, untested, aim, needed, of_five)
        )
    return bounds


def name_secrets(columns: list[str]) -> list[str]:
    """What to call each of `Study.secrets`."""
    return columns + [f"{' and '.join(columns)} together"] * (len(columns) > 1)


def failure(choice: Choice, bounds: Mapping[str, Bound], max_leak: float | None) -> str | None:
    """Why the code missed its budget, if it did."""
    if max_leak is None:
        return (
            None
            if not choice.misses_budget
            else (
                f"No code keeps the leak within {BUDGET:g} of chance. On the validation people, "
                f"the best is {choice.chosen.excess:.3f} above it."
            )
        )
    reasons = [
        f"The certificate of {name} is {b.bound:.1%}, where chance is {b.chance:.1%}. {_cause(b)}"
        if b.bound is not None
        else shortage(name, b)
        for name, b in bounds.items()
        if b.bound is None or b.bound > max_leak
    ]
    return (
        f"--max-leak {max_leak:g} is not shown to be met. {' '.join(reasons)}" if reasons else None
    )


def shortage(name: str, bound: Bound) -> str:
    """Why there is no bound."""
    return f"{bound.people:,} test people give no certificate of {name}. {_cause(bound)}"


def _cause(bound: Bound) -> str:
    if bound.aim <= bound.chance:
        return "No certificate can be as low as chance."
    if bound.copied > bound.people:
        return f"Another {bound.copied:,} have copies of other people's rows, and do not count."
    if bound.people_needed is None:
        return "Too many combinations of the targets lack people of some private class."
    needed = f"A bound of {bound.aim:.1%} needs about {bound.people_needed:,} test people"
    if bound.people < bound.people_needed:
        return f"{needed}, if the code leaks nothing; there are {bound.people:,}."
    if bound.untested_share > (bound.aim - bound.chance) / 2:
        return "Some private classes are too rare among the test people, and count as leaked."
    return f"{needed} at the least. The code seems to leak on these {bound.people:,}."
