"""Re-identification: can two rows of one person be told from the rows of two people?"""

import numpy as np

from jaxpriv._stats.leak import mean_interval
from jaxpriv._stats.splits import Rows, first_rows, split_by_person
from jaxpriv.audit._attackers import Views
from jaxpriv.audit._results import Linking
from jaxpriv.audit._threads import single_threaded

MIN_LINKED_PEOPLE = 30
_LINE_UP = 100
_LEARNT_WIDTHS = (4, 32, 128)
_TRUST_IN_TARGETS = (0, 1, 100)  # A person's sex agrees in every photo, their smile does not.


@single_threaded()
def link_people(
    views: Views, rows: Rows, combination: np.ndarray, rng: np.random.Generator
) -> Linking | None:
    """Cross-fits a likeness between rows. None if too few people have two different records.

    The floor calls two rows alike when their targets agree. The attacker knows the targets too.
    """
    records = rng.permutation(first_rows(rows.record))
    records = records[np.argsort(rows.person[records], kind="stable")]
    pairs = np.stack([records[:-1], records[1:]], axis=1)
    pairs = pairs[rows.person[pairs[:, 0]] == rows.person[pairs[:, 1]]]
    person = np.unique(rows.person[pairs[:, 0]], return_inverse=True)[1]
    if len(np.unique(person)) < MIN_LINKED_PEOPLE:
        return None
    splits = split_by_person(person, np.zeros_like(person), rng)
    one_each = np.zeros(len(pairs), bool)
    one_each[first_rows(person)] = True
    size = min(_LINE_UP, *(int(one_each[split.test].sum()) for split in splits))
    scores, floors = [], []
    for split in splits:
        validation, test = (rng.permutation(pairs[part[one_each[part]]]) for part in split[1:])
        spaces = [views.raw, views.whitened, *_learnt_spaces(views.whitened, pairs[split.train])]
        trial, line_ups = _line_ups(validation, _LINE_UP), _line_ups(test, size)
        tried = (_rank(each)[0].mean() for each in _likenesses(spaces, combination, trial))
        best = int(np.argmax(list(tried)))
        scores.append(_rank(_likenesses(spaces, combination, line_ups)[best]))
        floors.append(_rank(_same_targets(combination, line_ups)))
    (auc, top1), (auc_floor, top1_floor) = np.hstack(scores), np.hstack(floors)
    return Linking(
        auc=float(auc.mean()),
        auc_floor=float(auc_floor.mean()),
        auc_gain_interval=mean_interval(auc - auc_floor, np.arange(len(auc))),
        top1=float(top1.mean()),
        top1_floor=float(top1_floor.mean()),
        line_up=size,
        people=len(auc),
    )


def _learnt_spaces(whitened: np.ndarray, pairs: np.ndarray) -> list[np.ndarray]:
    """Projections on the directions in which two rows of one person agree most."""
    agreement = whitened[pairs[:, 0]].T @ whitened[pairs[:, 1]]
    strength, axes = np.linalg.eigh((agreement + agreement.T) / (2 * len(pairs)))
    scaled = (axes * np.sqrt(np.maximum(strength, 0)))[:, ::-1]
    projected = whitened @ scaled[:, : _LEARNT_WIDTHS[-1]]
    return [projected[:, :width] for width in _LEARNT_WIDTHS]


def _line_ups(pairs: np.ndarray, size: int) -> np.ndarray:
    """Equal groups of pairs, shape (groups, size, 2). The people left over sit out."""
    size = min(size, len(pairs))
    return pairs[: len(pairs) // size * size].reshape(-1, size, 2)


def _same_targets(combination: np.ndarray, line_ups: np.ndarray) -> np.ndarray:
    targets = combination[line_ups]
    return targets[:, :, None, 0] == targets[:, None, :, 1]


def _likenesses(
    spaces: list[np.ndarray], combination: np.ndarray, line_ups: np.ndarray
) -> list[np.ndarray]:
    """Every way to score the line-ups: by cosine or distance in a space, and by the targets."""
    agree = _same_targets(combination, line_ups)
    ways = []
    for space in spaces:
        first, second = (space[line_ups[..., side]].astype(np.float64) for side in range(2))
        length, products = np.linalg.norm(second, axis=2)[:, None], first @ second.mT
        for likeness in (products / (length + 1e-12), 2 * products - length**2):
            rounded = likeness.astype(np.float32).astype(np.float64)  # So that equal rows tie.
            step = rounded.std(axis=2, keepdims=True) + 1e-6
            ways += [rounded + trust * step * agree for trust in _TRUST_IN_TARGETS]
    return ways


def _rank(likeness: np.ndarray) -> np.ndarray:
    """Per person: the share of strangers that the true match beats, and whether it beats all."""
    own = np.diagonal(likeness, axis1=1, axis2=2)[..., None]
    above, level = (likeness > own).sum(axis=2), (likeness == own).sum(axis=2)
    auc = 1 - (above + (level - 1) / 2) / max(likeness.shape[2] - 1, 1)
    return np.stack([auc.ravel(), ((above == 0) / level).ravel()])
