"""From a table's text to classes, people and a split."""

import dataclasses
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import Any, Self

import numpy as np

from jaxpriv._labelled import TEST, TRAIN, VALIDATION, Column, draw_parts
from jaxpriv._progress import note
from jaxpriv.data import _celeba as celeba
from jaxpriv.data._cells import AMBIGUITY, NumberReader, is_number
from jaxpriv.data._names import SPLIT_WORDS
from jaxpriv.data._tables import Table, fold, says_names, says_row_numbers
from jaxpriv.errors import JaxprivError

MAX_CLASSES = 25_000

_SHOWN = 5
_EMPTY = {"", "na", "n/a", "#n/a", "nan", "null", "<na>", "\\n", "#value!", "#ref!", "#div/0!"}
# Among words these may be classes; among numbers they cannot be.
_EMPTY_AMONG_NUMBERS = {"none", "-", "--", "–", "—", "?", "."}
_CODE = re.compile(r"\w\w|[A-Z]{3,5}")
_TRUTH = {"true", "false", "yes", "no"}


def _distinct(cells: np.ndarray) -> tuple[list[str], np.ndarray]:
    """The different cells in order of first use, and each row's index among them."""
    seen: dict[str, int] = {}
    inverse = np.fromiter((seen.setdefault(cell, len(seen)) for cell in cells), np.int64)
    return list(seen), inverse


def _keys(texts: Sequence[str]) -> list[str]:
    """Each spelling in its plain form, and "" for the ways of writing "no value"."""
    keys = [fold(text) for text in texts]
    words = {key for key in keys if key not in _EMPTY and not is_number(key)}
    if words <= _EMPTY_AMONG_NUMBERS | _TRUTH:
        empty = _EMPTY | _EMPTY_AMONG_NUMBERS
    elif all(_CODE.fullmatch(text) for text, key in zip(texts, keys, strict=True) if key in words):
        empty = _EMPTY - {"na"}  # Beside EU or EMEA, this is a place.
    else:
        empty = _EMPTY
    return ["" if key in empty else key for key in keys]


def _is_empty(text: str) -> bool:
    """By this cell alone, where `_keys` looks at the whole column."""
    return fold(text) in _EMPTY | _EMPTY_AMONG_NUMBERS


def read_people(table: Table, name: str, by_cell: bool = False) -> np.ndarray:
    """A number for each row's person, and -1 where the cell is empty. No two ids are merged."""
    texts, inverse = _distinct(table.values(name))
    keys = ["" if _is_empty(text) else fold(text) for text in texts] if by_cell else _keys(texts)
    alike = [re.sub(r"^'?0*(\d+)([.,]0*)?$", r"\1", key) for key in keys]
    people = sorted((key, text) for key, text in zip(alike, texts, strict=True) if key)
    if pairs := [(a[1], b[1]) for a, b in itertools.pairwise(people) if a[0] == b[0]]:
        note(
            f"{len(pairs):,} ids in {name!r} differ from another only in letter case, spaces or "
            "zeros, and count as other people. Write each person in one way.",
            example="The first are {!r} and {!r}.".format(*pairs[0]),
        )
    numbers = {text: number for number, (_, text) in enumerate(people)}
    return np.array([numbers.get(text, -1) for text in texts], np.int32)[inverse]


def title_of(table: Table, request: str) -> str:
    """The request without any bins."""
    name = request.rpartition(":")[0]
    return request if table.find(request) is not None or not name else name


def read_column(table: Table, request: str, *, may_be_continuous: bool = False) -> Column:
    """The classes of a column, with code -1 where the label is empty.

    ``request`` is a column's name. ``age:18,65`` cuts a numeric column at those values, and
    ``age:4bins`` into four bins of about equal size.
    """
    name = title_of(table, request)
    bins = request[len(name) + 1 :]
    texts, inverse = _distinct(table.values(name))
    keys = _keys(texts)

    def fault(index: int, problem: str) -> JaxprivError:
        place = table.place(np.argmax(inverse == index))
        return JaxprivError(f"{place}: {name!r} is {texts[index]!r}, {problem}")

    filled = [index for index, key in enumerate(keys) if key]
    words = [index for index in filled if not is_number(keys[index])]
    if not filled:
        raise JaxprivError(f"{table.source}: the column {name!r} is empty.")
    if words and bins:
        raise fault(words[0], "which is not a number, so the column cannot be binned.")
    if words:
        plain = {keys[index] for index in filled}
        counts = np.bincount(inverse)
        mostly_numbers = counts[words].sum() < counts[filled].sum() / 20
        mixed_truth = plain <= _TRUTH | {"0", "1", "-1"} and len(plain) > 2
        if mostly_numbers or mixed_truth:
            odd = words[0] if mostly_numbers else min(filled, key=counts.__getitem__)
            raise fault(odd, "unlike the rest of the column. Write all its labels in one way.")
        column = _classes(name, texts, inverse, _word_meanings(texts, keys))
    else:
        reader = NumberReader()
        numbers = np.array([reader.read(key, index) for index, key in enumerate(keys)], float)
        if doubt := reader.ambiguous():
            raise fault(doubt[0], AMBIGUITY)
        if bins:
            return _binned(numbers[inverse], bins, request)
        levels = np.unique(numbers[filled])
        if levels.tolist() == [-1, 0, 1]:
            rarest = min((-1, 0), key=lambda value: (numbers[inverse] == value).sum())
            raise fault(
                int(np.argmax(numbers == rarest)),
                "in a column that mixes -1, 0 and 1. Use -1/1 or 0/1 and leave unknown labels "
                f"empty. If these are three classes, ask for '{name}:0,1'.",
            )
        fractional = (levels != np.round(levels)).any()
        if len(levels) > (10 if fractional else max(20, len(table) / 2)) or (
            fractional and len(levels) > max(2, len(table) / 2)
        ):
            if may_be_continuous:
                return Column.continuous(name, numbers[inverse])
            raise JaxprivError(
                f"{table.source}: {name!r} is continuous ({len(levels):,} values from "
                f"{levels[0]:g} to {levels[-1]:g}), and classes are needed. Ask for '{name}:4bins' "
                f"to get four bins of equal size, or '{name}:{np.median(levels):g}' to cut there."
            )
        meanings = [key and (n, _digits(key)) for key, n in zip(keys, numbers, strict=True)]
        column = _classes(name, texts, inverse, meanings)
    if len(column.classes) > MAX_CLASSES:
        raise JaxprivError(
            f"{table.source}: {name!r} has {len(column.classes):,} classes; "
            f"the limit is {MAX_CLASSES:,}."
        )
    return column


def _read_declared(table: Table, request: str, declared: Sequence[str]) -> Column:
    """Each spelling is a class of its own, for the caller to match with the ``declared`` ones."""
    if title_of(table, request) != request:
        return read_column(table, request)
    (texts, inverse), known = _distinct(table.values(request)), set(map(fold, declared))
    is_empty = np.array([_is_empty(text) and fold(text) not in known for text in texts])
    if is_empty.all():
        raise JaxprivError(f"{table.source}: the column {request!r} is empty.")
    return Column(np.where(is_empty[inverse], -1, inverse).astype(np.int32), tuple(texts))


def _digits(number: str) -> str:
    """What tells 7 from 007 and 1.1 from 1.10, which may be codes, but not 1 from +1 or 1.0."""
    return re.sub(r"\D", "", re.sub(r"[.,]0*$", "", number)) if "e" not in number else ""


def _word_meanings(texts: list[str], keys: list[str]) -> list:
    """Case and spacing are accidents, unless they alone tell labels apart: AA, Aa and aa."""
    spellings = defaultdict(list)
    for text, key in zip(texts, keys, strict=True):
        spellings[key].append(text)
    is_alone = len(set(keys) - {""}) == 1
    apart = {
        key
        for key, found in spellings.items()
        if key not in _TRUTH and (is_alone or (len(key) == 2 and len(found) > 2))
    }
    return [key and (key, text * (key in apart)) for text, key in zip(texts, keys, strict=True)]


def _classes(name: str, texts: list[str], inverse: np.ndarray, meanings: Sequence[Any]) -> Column:
    """Texts with one meaning are one class, named by the commonest. "" is no meaning."""
    spellings: dict[Hashable, list[str]] = {each: [] for each in sorted(filter(None, meanings))}
    for index in np.argsort(-np.bincount(inverse), kind="stable"):
        if meanings[index]:
            spellings[meanings[index]].append(texts[index])
    if merged := [found for found in spellings.values() if len(found) > 1]:
        shown = "; ".join(" and ".join(map(repr, found[:4])) for found in merged[:_SHOWN])
        note(f"Merged the spellings of {len(merged):,} classes of {name!r}: {shown}.")
    classes = tuple(found[0] for found in spellings.values())
    if "na" in map(fold, classes):
        note(f"'NA' is a class of {name!r}, as its other labels are codes too.")
    codes = {meaning: code for code, meaning in enumerate(spellings)}
    return Column(np.array([codes.get(each, -1) for each in meanings], np.int32)[inverse], classes)


def _binned(values: np.ndarray, bins: str, request: str) -> Column:
    count = re.fullmatch(r"(\d{1,3}) ?bins", fold(bins))
    if count and int(count[1]) > 1:
        return Column.binned(values, int(count[1]))
    if all(is_number(edge) for edge in bins.split(",")):
        return Column.binned(values, np.array([*map(NumberReader().read, bins.split(","))], float))
    raise JaxprivError(f"{request!r}: write bins as in 'age:4bins' or 'age:18,40,65'.")


@dataclasses.dataclass(frozen=True)
class Labels:
    """Labels of the ``rows`` of some array. Every other field has one entry per kept row."""

    rows: np.ndarray
    columns: dict[str, Column]
    groups: np.ndarray | None
    table: Table

    def take(self, keep: np.ndarray) -> Self:
        """The given rows, and only the classes that they have, of which there must be two."""
        columns = {}
        for name, column in self.columns.items():
            used, codes = np.unique(column.codes[keep], return_inverse=True)
            classes = tuple(column.classes[code] for code in used)
            if len(classes) < 2:
                found = f"only the label {classes[0]!r}" if classes else "no label"
                raise JaxprivError(
                    f"{self.table.source}: {name!r} has {found} on the {len(keep):,} usable rows; "
                    "at least two classes are needed."
                )
            columns[name] = dataclasses.replace(
                column.take(keep), codes=codes.astype(np.int32), classes=classes
            )
        groups = None if self.groups is None else self.groups[keep]
        return dataclasses.replace(
            self, rows=self.rows[keep], columns=columns, groups=groups, table=self.table.take(keep)
        )


def select_labels(
    table: Table,
    columns: Sequence[str],
    group: str | None,
    continuous: Collection[str] = (),
    declared: Sequence[str] | None = None,
) -> Labels:
    """Reads the columns as classes, and leaves out and counts the rows where one is empty.

    Those that may be ``continuous`` are binned if they are. With ``declared`` classes, no cell
    changes how another is read, which differential privacy needs.
    """
    found = {
        name: _read_declared(table, name, declared)
        if declared
        else read_column(table, name, may_be_continuous=name in continuous)
        for name in columns
    }
    group = celeba.people_column(table, group)
    groups = None if group is None else read_people(table, group, bool(declared))
    codes = [(name, column.codes) for name, column in found.items()]
    keep = np.ones(len(table), bool)
    for name, values in codes + ([] if group is None or groups is None else [(group, groups)]):
        if (empty := values < 0).any():
            written = sorted(set(table.values(title_of(table, name))[empty]) - {""})
            marked = f", or have {' or '.join(map(repr, written))} there" * bool(written)
            note(
                f"Left out {empty.sum():,} of {len(table):,} rows that have no value for "
                f"{name!r}{marked}.",
                example=f"The first is {table.place(np.argmax(empty))}.",
            )
            keep &= ~empty
    return Labels(np.arange(len(table)), found, groups, table).take(np.flatnonzero(keep))


SPLIT_NAMES = ("train", "validation", "test")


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


def other_columns(table: Table, used: Collection[str | None]) -> dict[str, np.ndarray]:
    """The cells of the columns that play no part, for the audit to see what is kept of them."""
    taken = {table.find(title_of(table, name)) for name in (*used, split_column(table)) if name}
    return {
        title: cells
        for place, (title, cells) in enumerate(zip(table.header, table.cells.T, strict=True))
        if place not in taken and not (says_names(title) or says_row_numbers(title))
        if title != celeba.people_column(table, None)
    }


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
