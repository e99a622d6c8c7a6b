"""Which rows train, validate and test, with no person in two of them."""

import numpy as np

from jaxpriv.data.labels import Labels
from jaxpriv.data.names import SPLIT_WORDS
from jaxpriv.data.tables import Table
from jaxpriv.data.titles import fold
from jaxpriv.errors import JaxprivError
from jaxpriv.notes import note

TRAIN, VALIDATION, TEST = 0, 1, 2
SPLIT_NAMES = ("train", "validation", "test")
_HELD_OUT_SHARE = 0.15


def split_column(table: Table) -> str | None:
    """The column that states the split: ``split``, or CelebA's ``partition``."""
    return next((name for name in ("split", "partition") if table.find(name) is not None), None)


def stated_split(table: Table) -> np.ndarray | None:
    """The split that the table gives each row, if it gives one."""
    if (name := split_column(table)) is None:
        return None
    cells = table.values(name)
    keys = {cell: fold(cell).removesuffix(".0") for cell in set(cells)}
    words = dict(SPLIT_WORDS)
    # Of two numbers, nothing says which is the test set; CelebA's partition does.
    if name == "partition" or set(keys.values()) >= {"0", "1", "2"}:
        words |= {"0": TRAIN, "1": VALIDATION, "2": TEST}
    split = np.array([words.get(keys[cell], -1) for cell in cells], np.int8)
    if (split < 0).any():
        row = np.argmax(split < 0)
        raise JaxprivError(
            f"{table.place(row)}: {name!r} is {cells[row]!r}. Write train, validation or test, "
            "or rename the column to have the rows split at random."
        )
    return split


def is_test_drawn(table: Table) -> bool:
    """Whether the table holds no rows out itself."""
    split = stated_split(table)
    return split is None or bool((split == TRAIN).all())


def check_split(labels: Labels) -> np.ndarray:
    """The stated split, or all rows as training rows, if the rest can be drawn from that."""
    table, people = labels.table, _people(labels)
    split = stated_split(table)
    if split is None:
        split = np.full(len(table), TRAIN, np.int8)
    _refuse_shared_people(table, people, split)
    if not (count := len(np.unique(people[split == TRAIN]))):
        raise JaxprivError(f"{table.source} marks no usable row as train.")
    if count + len(set(split.tolist()) - {TRAIN}) < len(SPLIT_NAMES):
        raise JaxprivError(
            f"{table.source} has too few {'rows' if labels.groups is None else 'people'} "
            f"({count}) to split into train, validation and test."
        )
    return split


def split_rows(labels: Labels, seed: int) -> np.ndarray:
    """Each row's split. What is not stated is drawn from the training rows, person by person."""
    split = check_split(labels)
    if (split == VALIDATION).any() and not (split == TEST).any():
        split[split == VALIDATION] = TEST
        note("No row is marked as test, so the validation rows are the test rows.")
    lacking = [part for part in (TEST, VALIDATION) if not (split == part).any()]
    split = draw_parts(split, _people(labels), lacking, seed)
    if lacking:
        drawn = " and ".join(f"{(split == part).sum():,} {SPLIT_NAMES[part]}" for part in lacking)
        note(f"Drew {drawn} rows at random, by {'row' if labels.groups is None else 'person'}.")
    return split


def _people(labels: Labels) -> np.ndarray:
    return np.arange(len(labels.table)) if labels.groups is None else labels.groups


def draw_parts(split: np.ndarray, people: np.ndarray, parts: list[int], seed: int) -> np.ndarray:
    """The split, with a random share of its training people moved into each of ``parts``."""
    order = np.random.default_rng(seed).permutation(np.unique(people[split == TRAIN]))
    count, split = max(1, round(_HELD_OUT_SHARE * len(order))), split.copy()
    for index, part in enumerate(parts):
        split[np.isin(people, order[index * count : (index + 1) * count])] = part
    return split


def _refuse_shared_people(table: Table, people: np.ndarray, split: np.ndarray) -> None:
    _, first, person = np.unique(people, return_index=True, return_inverse=True)
    if len(crossing := np.flatnonzero(split != split[first[person]])):
        row, earlier = crossing[0], first[person[crossing[0]]]
        raise JaxprivError(
            f"People in more than one split: {len(np.unique(person[crossing])):,}. For one, "
            f"{table.place(earlier)} ({SPLIT_NAMES[split[earlier]]}) and {table.unit} "
            f"{table.lines[row]} ({SPLIT_NAMES[split[row]]}) are the same person. Keep each person "
            "in one split, or remove the split column to have the rows split by person."
        )
