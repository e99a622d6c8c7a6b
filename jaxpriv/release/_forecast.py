"""What the labels alone say before training: how many people to test on, and if any can pass."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from jaxpriv._labelled import TEST, TRAIN, VALIDATION, LabelledSet, Secret
from jaxpriv._report.wording import combination, percent
from jaxpriv._stats.certificate import fewest_people
from jaxpriv._stats.forecast import Tables, lowest_limit
from jaxpriv._stats.limits import DEFAULT_SHARE, Limits, limit_at
from jaxpriv.audit._inputs import MAX_CLASSES
from jaxpriv.errors import JaxprivError
from jaxpriv.release.code import MOST_CODEWORDS, MOST_COUNTS

_MOST_TEST_SHARE = 0.4
_USUAL_MISTAKES = 0.1  # Of the labels that the advice reckons with.
_LIKELY = 0.9


class Outlook(NamedTuple):
    """``obstacles`` are why nothing could pass. Without any, ``prospects`` say what to expect."""

    obstacles: list[str]
    prospects: list[str]


def check_countable(labelled: LabelledSet) -> None:
    """Refuses more labels than the tables of a code or of a forecast can hold."""
    codewords, secrets = labelled.label_words, math.prod(labelled.labels.columns.private)
    if codewords > MOST_CODEWORDS or codewords**2 * secrets > MOST_COUNTS:
        raise JaxprivError(
            f"The targets have {codewords:,} combinations and the private columns {secrets:,}. A "
            f"limit takes up to {MOST_CODEWORDS:,} of the first, and {MOST_COUNTS:,} for their "
            "square times the second. Name fewer columns, or pass `defence='both'` with no limit."
        )


def further_test_people(labelled: LabelledSet, limits: Limits, seed: int) -> int:
    """How many training people a drawn test part should get as well.

    It grows until a fair coin would very likely be shown within half of every limit.
    """
    have = labelled.count_people(labelled.rows(TEST))
    everybody = labelled.count_people(np.arange(len(labelled.split)))
    most = max(0, round(_MOST_TEST_SHARE * everybody) - have)
    # The labels of those who may be tested decide nothing.
    others = with_test_people(labelled, most, seed).rows(TRAIN, VALIDATION)
    wanted = 0
    for secret in labelled.secrets:
        limit = min(secret.limit(limits), limit_at(secret.chance, DEFAULT_SHARE))
        usual, aim = labelled.counts(secret, others), (secret.chance + limit) / 2
        wanted = max(wanted, _people_for(aim, usual, 0.5, labelled.groups is not None) or everybody)
    return int(np.clip(wanted - have, 0, most))


def with_test_people[AnySet: LabelledSet](labelled: AnySet, count: int, seed: int) -> AnySet:
    """The labelled set, with so many of its training people moved to the test part."""
    person = labelled.people(np.arange(len(labelled.split)))
    order = np.random.default_rng([seed, 1]).permutation(np.unique(person[labelled.rows(TRAIN)]))
    split = np.where(np.isin(person, order[:count]), np.int8(TEST), labelled.split)
    return dataclasses.replace(labelled, split=split)


def look_ahead(labelled: LabelledSet, rows: np.ndarray, limits: Limits, is_code: bool) -> Outlook:
    """Whether these held-out rows could show the limits to be met, and what would."""
    outlook, certified = Outlook([], []), is_code and labelled.groups is not None
    unit = "rows" if labelled.groups is None else "people"
    have = labelled.count_people(rows)
    for secret in labelled.secrets:
        limit, name = secret.limit(limits), secret.name
        if secret.classes > MAX_CLASSES and not certified and limit < 1:
            outlook.obstacles.append(
                f"{name} has {secret.classes:,} classes, and attackers take {MAX_CLASSES:,}. "
                "Name fewer classes, or certify a code with `group` or `one_row_per_person`."
            )
            continue
        lowest = lowest_limit(labelled.counts(secret, rows, of_people=certified), certified)
        usual = labelled.counts(secret, np.arange(len(labelled.split)))
        likely = _likely_limit(usual * have / usual.sum(), _USUAL_MISTAKES, certified)
        shown = f"{have:,} test {unit} can show the limit of {percent(limit)} for {name}"
        if max(lowest, likely) <= limit:
            outlook.prospects.append(f"{shown}: balanced labels would get about {percent(likely)}.")
            continue
        advice = _advice(labelled, secret, rows, limit, max(lowest, likely), is_code)
        if lowest <= limit:
            outlook.prospects.append(f"{shown}, but perhaps only for a poor code. {advice}")
        else:
            outlook.obstacles.append(
                f"{shown.replace(' can ', ' cannot ', 1)}: even a constant template would get "
                f"{percent(lowest)}. {advice}"
            )
    return outlook


def _advice(
    labelled: LabelledSet,
    secret: Secret,
    rows: np.ndarray,
    limit: float,
    likely: float,
    is_code: bool,
) -> str:
    """Each of the ways that could make a useful code pass."""
    certified, have = is_code and labelled.groups is not None, labelled.count_people(rows)
    usual, ways = labelled.counts(secret, np.arange(len(labelled.split))), []
    if needed := _people_for(limit, usual, _USUAL_MISTAKES, certified):
        ways.append(f"about {float(f'{max(needed / have, 1.1):.2g}'):,g} times as many people")
    share = min(math.ceil(100 * (likely - secret.chance) / (1 - secret.chance)) / 100, 1)
    if share < 1:
        columns = labelled.secrets[: len(labelled.private)]
        asked = [secret] if secret.name in labelled.private else columns
        looser = {s.name: round(float(limit_at(s.chance, share)) + 5e-4, 3) for s in asked}
        ways.append(f"a looser limit (`max_leak={looser}`)")
    counts = labelled.counts(secret, rows)
    if counts.size > 4 or counts.min() < have / counts.size / 4:
        ways.append(
            f"fewer classes, or more people in the rarest ({_rarest(labelled, secret, rows)})"
        )
    steadier = _likely_limit(usual * have / usual.sum(), _USUAL_MISTAKES, certified=True) < likely
    if is_code and not certified and steadier:
        ways.append("`group` or `one_row_per_person`, which gives a narrower certificate")
    return f"What would help: {'; or '.join(ways or ['more people'])}."


def _rarest(labelled: LabelledSet, secret: Secret, rows: np.ndarray) -> str:
    """The cell whose few people weigh most."""
    counts = labelled.counts(secret, rows)
    burden = counts.sum(axis=1, keepdims=True) ** 2 / (counts + 0.5)
    place, code = np.unravel_index(burden.argmax(), counts.shape)
    of_class, of_place = np.argmax(secret.codes == code), np.argmax(labelled.combination == place)
    hidden = [secret.name] if secret.name in labelled.private else labelled.private
    columns = [(name, labelled.private[name], of_class) for name in hidden]
    columns += [(name, column, of_place) for name, column in labelled.targets.items()]
    values = {name: column.classes[column.codes[row]] for name, column, row in columns}
    return f"{combination(values)} has {counts[place, code]:.0f}"


def _likely_limit(expected: np.ndarray, mistakes: float, certified: bool) -> float:
    """What a code that leaks nothing, and is wrong so often, would very likely be shown within."""
    code = Tables.of_coin(mistakes, expected.shape)
    return float(np.quantile(code.forecast(expected, certified, np.random.default_rng(0)), _LIKELY))


def _people_for(limit: float, usual: np.ndarray, mistakes: float, certified: bool) -> int | None:
    shares = usual / usual.sum()
    return fewest_people(lambda n: _likely_limit(n * shares, mistakes, certified) <= limit)
