"""The whole audit, on plain arrays."""

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from jaxpriv._progress import Progress, quiet
from jaxpriv._stats.limits import resolve_limits
from jaxpriv._stats.splits import FOLDS, Rows, relate_rows, sample_people
from jaxpriv.audit import _attribute as attribute
from jaxpriv.audit import _inputs as inputs
from jaxpriv.audit._attackers import all_attackers, make_views
from jaxpriv.audit._attribute import attack_names
from jaxpriv.audit._linking import MIN_LINKED_PEOPLE, link_people
from jaxpriv.audit._reconstruction import MIN_DRAWN_PEOPLE, reconstruct
from jaxpriv.audit._results import OUT_OF_STEP, Audit, Exhibits, TargetScore
from jaxpriv.audit._utility import measure_utility
from jaxpriv.config import MaxLeak, check_max_leak
from jaxpriv.errors import JaxprivError

if TYPE_CHECKING:
    from jaxpriv.audit.gan import GanAttack

_MAP_POINTS = 500
_MAP_COLUMNS = 32


def audit(
    features: ArrayLike,
    private: Mapping[str, ArrayLike],
    targets: Mapping[str, ArrayLike] | None = None,
    *,
    groups: ArrayLike | None = None,
    images: ArrayLike | None = None,
    max_leak: float | Mapping[str, float] | MaxLeak = None,
    numbers: Mapping[str, ArrayLike] | None = None,
    name_columns: Mapping[str, Sequence[str]] | None = None,
    in_step: bool | None = None,
    originals: ArrayLike | None = None,
    others: Mapping[str, ArrayLike] | None = None,
    gan: "GanAttack | None" = None,
    seed: int = 0,
    target_accuracy: Mapping[str, float] | None = None,
    progress: Progress | None = None,
) -> Audit:
    """Trains new attackers on frozen features and measures what they get out of them.

    Args:
        features: One row per record, from people whom the encoder never saw.
        private: The attributes to hide, by name, each with one value of any type per row. A
            continuous one is measured by its ranges. It may be empty if there are images.
        targets: The labels shared on purpose. The leak counts only what lies beyond them.
        groups: Each row's person. Splits and intervals then go by person, and linking is tested.
        images: The uint8 images behind the rows, (n, h, w, 1 or 3), for the reconstruction attack.
        max_leak: A limit for all private columns, or for some by name. With one, the result says
            whether it ``passed``, and the ``reasons`` if not.
        numbers: The values behind private columns that are bins, to find their worst threshold.
        name_columns: Texts that are shared beside the features, such as ids. Each is attacked too.
        in_step: True if the rows are known to be in their labels' order, and False if they may
            well not be. Features that give a column away show that they are.
        originals: The features that these were made from, to measure how much they keep.
        others: Further columns, of classes or numbers, to see how well they can still be read.
        gan: Adds the paper's generator and discriminator to the quick decoder.
        seed: Decides the splits and the attackers' draws.
        target_accuracy: Accuracies to report for these targets instead of a new classifier's.
        progress: Called with a task's name, the steps done and the steps in all.

    Raises:
        JaxprivError: If a value is missing, row counts differ, or there is nothing to hide.

    Examples:
        >>> x = np.random.default_rng(0).uniform(-1, 1, (1000, 2))
        >>> audit(x, {"xor": x[:, 0] * x[:, 1] > 0}).private["xor"].verdict
        'leak'
    """
    x = inputs.check_features(features)
    columns = {**private, **({} if targets is None else targets)}
    inputs.check_indexes({**columns, "the features": features, "the groups": groups})
    sources = None if originals is None else inputs.check_features(originals)
    for name, values in {"originals": x if sources is None else sources, **(others or {})}.items():
        if (count := len(np.atleast_1d(values))) != len(x):
            raise JaxprivError(f"The features have {len(x)} rows, but {name!r} has {count}.")
    private_columns, target_columns = inputs.check_columns(
        private, {} if targets is None else targets, len(x)
    )
    people = None if groups is None else inputs.number_values("groups", groups, len(x)).codes
    pixels = None if images is None else inputs.check_images(images, len(x))
    if not private_columns and pixels is None:
        raise JaxprivError(
            "There is nothing to attack: give at least one private attribute or images."
        )
    if gan is not None:
        if pixels is None:
            raise JaxprivError("The paper's decoder needs the images.")
        _ = gan.perceptual_weights  # Missing weights stop the audit now, not after its attacks.
    if seed < 0:
        raise JaxprivError(f"The seed must not be negative, got {seed}.")

    chance_levels = {name: 1 / len(each.classes) for name, each in private_columns.items()}
    limit = check_max_leak(max_leak)
    if limit is not None and not private_columns:
        raise JaxprivError("A limit on the leak needs a private attribute.")
    limits = None if limit is None else resolve_limits(limit, chance_levels)
    behind_bins = {n: c.numbers for n, c in private_columns.items() if c.numbers is not None}
    behind_bins |= inputs.check_numbers(numbers or {}, private_columns, len(x))

    def stream(*key: int) -> np.random.Generator:
        """Separate draws for each attack, so that adding one leaves the others' figures alone."""
        return np.random.default_rng([seed, *key])

    scores = {
        name: TargetScore(float(target_accuracy[name]), attribute.majority_share(each))
        for name, each in target_columns.items()
        if target_accuracy and name in target_accuracy
    }
    to_read = [name for name in target_columns if name not in scores]
    inputs.check_size(private_columns, {name: target_columns[name] for name in to_read}, x.shape[1])
    has_joint = limits is not None and len(private_columns) > 1
    fits = len(to_read) + len(behind_bins) + has_joint
    steps = len(private_columns) * attribute.ATTRIBUTE_STEPS + fits * FOLDS + 1
    done = itertools.count()
    report = progress or quiet

    def tick() -> None:
        report("Audit", next(done), steps)

    tick()
    labels = {**private_columns, **target_columns}
    rows = relate_rows(x, attribute.combine_labels(labels, len(x)), people)
    views = make_views(x)
    combination = attribute.combine_labels(target_columns, len(x))
    attack = attribute.Attack(x, views, rows, target_columns, all_attackers, tick)
    leaks = {
        name: attack.on(secret, stream(0), numbers=behind_bins.get(name))
        for name, secret in private_columns.items()
    }
    joint = attack.on_all(private_columns, stream(0)) if has_joint else None
    shown_in_step = any(found.verdict == "leak" for found in [*leaks.values(), joint] if found)
    for name in to_read:
        right, is_read = attack.read_target(target_columns[name], stream(1))
        scores[name] = attribute.score_target(right, target_columns[name], private_columns)
        shown_in_step |= is_read
    if in_step or shown_in_step:
        in_step = True
    elif any(len(target_columns[name].classes) > 1 for name in to_read):
        in_step = False
    from_names = {
        title: attack_names(names, private_columns, target_columns, rows.person, stream(5))
        for title, names in (name_columns or {}).items()
    }

    notes = _describe_rows(rows, people is not None) + [OUT_OF_STEP] * (in_step is False)
    notes += [
        f"The names in the column {title!r} were attacked by themselves." for title in from_names
    ]
    linking = None if people is None else link_people(views, rows, combination, stream(2))
    if people is not None and linking is None:
        notes.append(f"Linking needs {MIN_LINKED_PEOPLE} people with two different rows each.")
    reconstruction, pictures = None, None
    if pixels is not None and rows.person.max() + 1 < MIN_DRAWN_PEOPLE:
        notes.append(f"Reconstruction needs the images of {MIN_DRAWN_PEOPLE} people.")
    elif pixels is not None:
        reconstruction, pictures = reconstruct(
            views, pixels, rows.person, combination, stream(3), gan, progress
        )
    cell = attribute.combine_labels(labels, len(x))
    utility = measure_utility(x, sources, others or {}, cell, rows.person, stream(6))
    report("Audit", steps, steps)

    shown = sample_people(rows.person, _MAP_POINTS, stream(4))
    return Audit(
        target={name: scores[name] for name in target_columns},
        private=leaks,
        joint=joint,
        name_columns=from_names,
        in_step=in_step,
        reconstruction=reconstruction,
        reidentification=linking,
        utility=utility,
        data={
            "rows": len(x),
            "columns": x.shape[1],
            "distinct_rows": int(rows.value.max()) + 1,
            "people": None if people is None else int(people.max()) + 1,
            "seed": int(seed),
        },
        notes=notes,
        exhibits=Exhibits(
            views.leading(_MAP_COLUMNS)[shown],
            {name: np.array(each.classes)[each.codes[shown]] for name, each in labels.items()},
            pictures,
        ),
    ).judged(limits)


def _describe_rows(rows: Rows, people_known: bool) -> list[str]:
    """What the reader must know about how the rows were split."""
    values, records = rows.value.max() + 1, rows.record.max() + 1
    notes = []
    if not people_known:
        notes.append(
            "No group was given, so each row counts as another person. If people have several "
            "rows, the leak can be overstated and its interval too narrow."
        )
    if records < len(rows.record):
        notes.append(
            f"{len(rows.record) - records:,} rows are copies of another row, and stayed on its "
            "side of every split. If equal rows come from different people, give the group."
        )
    if values < records:
        notes.append(
            f"The rows take {values:,} distinct values. Their repeats were read as words of a "
            "finite code, which an attacker can look up, and not as copies of one record."
        )
    return notes
