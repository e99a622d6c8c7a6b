"""The one join: which row of a label table describes which image, template or row of features."""

import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxpriv._progress import note
from jaxpriv.data._cells import is_number
from jaxpriv.data._names import Difference, Fit, NameIndex, is_image_name
from jaxpriv.data._tables import Table, plain_title, says_images, says_names, says_row_numbers
from jaxpriv.errors import JaxprivError

# Any two lists of plain numbers overlap, so they rank behind every match of real names.
_SAME_TITLE, _NUMBERS, _RUNNING_NUMBERS, _ROW_NUMBERS = range(len(Difference), len(Difference) + 4)
_NEAR_TIE = 0.9
_FEWEST_TELLING_VALUES = 20
_PLAIN_NUMBER = re.compile(r"(0|[1-9]\d*)(\.0)?")


@dataclasses.dataclass(frozen=True, eq=False)
class Match:
    """How a column of the table fits a list of names, whose own title is ``title``."""

    table: Table
    column: int
    title: str | None
    index: NameIndex
    fits: dict[str, Fit]  # Of the cells that fit a name.

    @functools.cached_property
    def cells(self) -> list[str]:
        return self.table.cells[:, self.column].tolist()

    @property
    def own_title(self) -> str:
        return self.table.header[self.column]

    @property
    def heading(self) -> str:
        title = self.own_title
        return f"column {title!r}" if title else f"untitled column {self.column + 1}"

    @functools.cached_property
    def rank(self) -> int:
        """Lower is surer."""
        difference = int(np.median([fit.difference for fit in self.fits.values()]))
        ours = (
            self.index.names[place] for fit in self.fits.values() for place in fit.places or [0]
        )
        are_numbers = any(all(map(_PLAIN_NUMBER.fullmatch, side)) for side in (self.fits, ours))
        if difference < Difference.LEADING_ZEROS and not are_numbers:
            return difference
        sides = [(self.own_title, self.cells), (self.title, self.index.names)]
        if any(_is_numbering(*side) for side in sides) or all(counts_up(c) for _, c in sides):
            return _ROW_NUMBERS
        if self.title is not None and plain_title(self.title) == plain_title(self.own_title):
            return _SAME_TITLE
        if counts_up(self.index.names):
            return _RUNNING_NUMBERS if says_names(self.own_title) else _ROW_NUMBERS
        return _NUMBERS

    @functools.cached_property
    def places(self) -> np.ndarray:
        """Each row's place among the names, or -1. A name goes to the cells that fit it best."""
        best: dict[int, tuple[int, int]] = {}
        for difference, depth, places in self.fits.values():
            for place in places[:1]:
                best[place] = min(best.get(place, (difference, -depth)), (difference, -depth))
        won = {
            cell: places[0]
            for cell, (difference, depth, places) in self.fits.items()
            if places and best[places[0]] == (difference, -depth)
        }
        return np.array([won.get(cell, -1) for cell in self.cells], np.int64)

    def refuse_ambiguity(self) -> None:
        for cell, fit in self.fits.items():
            if len(fit.places) > 1:
                one, other = (self.index.names[place] for place in fit.places[:2])
                raise JaxprivError(
                    f"{self.table.place(self.cells.index(cell))} could be {one!r} or {other!r}. "
                    "Name the file in full, with its folder and suffix."
                )


def counts_up(cells: Sequence[str]) -> bool:
    """Whether these are 0, 1, 2 and so on, or the same from 1."""
    first = int(cells[0] == "1")
    return all(cell == str(number) for number, cell in enumerate(cells, first))


def _is_numbering(title: str | None, cells: Sequence[str]) -> bool:
    """Whether this is a data frame's index, which may date from before or after a shuffle."""
    is_so_titled = title is not None and says_row_numbers(title)
    return is_so_titled and counts_up(sorted(cells, key=lambda cell: (len(cell), cell)))


def _matches(
    table: Table, title: str | None, index: NameIndex, wanted: Sequence[str]
) -> Iterator[Match]:
    """Every column that could be the best. A label is no name, unless both sides call it so."""
    labels = {
        table.find(part) for name in wanted for part in (name, name.rpartition(":")[0] or name)
    }
    labels -= {0 if title is None else table.find(title)}
    first, most = table.cells[0], 0
    for column in sorted(
        set(range(len(first))) - labels,
        key=lambda i: (not is_image_name(first[i]), not says_names(table.header[i]), i),
    ):
        cells = list(dict.fromkeys(table.cells[:, column].tolist()))
        # A column with half as many fits as the best would show some in this sample.
        if 2 * len(cells) < most or not any(map(index.find, cells[:: most // 128 + 1])):
            continue
        fits = {cell: fit for cell in cells if cell and (fit := index.find(cell))}
        most = max(most, len(fits))
        if fits:
            yield Match(table, column, title, index, fits)


def _best(matches: Sequence[Match]) -> Match | None:
    """The surest of the columns that match many names. A tie that disagrees is an error."""
    most = max((len(each.fits) for each in matches), default=0)
    many = [each for each in matches if 2 * len(each.fits) >= most]
    if not many:
        return None
    best = min(many, key=lambda each: (each.rank, -len(each.fits), each.column))
    for other in many:
        if other is best or len(other.fits) < _NEAR_TIE * len(best.fits):
            continue
        if (
            other.index is best.index
            and not np.isin(other.places, best.places[best.places >= 0]).any()
        ):
            # Other files, such as masks. The images are those of `image`, or of the first column.
            ours = [each for each in (best, other) if each.rank < _SAME_TITLE]
            called = [e for e in ours if e.column == 0 or says_images(e.own_title)]
            if called:
                best = min(called, key=lambda each: (not says_images(each.own_title), each.column))
                continue
        both = (best.places >= 0) & (other.places >= 0)
        has_better_title = says_images(other.own_title) and not says_names(best.own_title)
        is_rival = other.rank == best.rank or (has_better_title and best.rank < _SAME_TITLE)
        if is_rival and (not both.any() or (best.places != other.places)[both].any()):
            raise JaxprivError(
                f"{best.table.source}: {_describe(best)} and {_describe(other)} both name the "
                "rows, and they disagree. Remove the one that does not, or write the names in full."
            )
    return best


def _describe(match: Match) -> str:
    against = "" if match.title is None else f" (against the features' {match.title!r})"
    return f"its {match.heading}{against}"


def match_files(
    table: Table, names: Sequence[str], folder: Path | None, origin: str, wanted: Sequence[str] = ()
) -> Match:
    """The column that names these files, whose paths start at ``folder`` if that is known."""
    match = _best(list(_matches(table, None, NameIndex(names, folder), wanted)))
    if match is None or (match.places < 0).all():
        listed = table.cells[0, table.likeliest_files() if match is None else match.column]
        advice = (
            "A column of the table must name the files."
            if match is None
            else "The table puts them in another folder: correct its paths, or rename the folder."
        )
        raise JaxprivError(
            f"None of the {len(table):,} listed files, such as {listed!r}, is in {origin}, whose "
            f"images have names like {names[0]!r}. {advice}"
        )
    other = table.cells[0, table.likeliest_files()]
    if counts_up(match.cells) and is_image_name(other):
        raise JaxprivError(
            f"{table.source} lists files such as {other!r}, but most are not in {origin}, whose "
            f"images have names like {names[0]!r}. If the running numbers in its {match.heading} "
            "name the images, remove the column of files."
        )
    if "" in match.cells:
        raise JaxprivError(f"{table.place(match.cells.index(''))} names no file.")
    match.refuse_ambiguity()
    return match


def rows_by_name(table: Table, column: int, names: Sequence[str]) -> np.ndarray:
    """The row for each of these names, where it is known which column has them."""
    index = NameIndex(names)
    fits = {cell: fit for cell in table.cells[:, column] if (fit := index.find(cell))}
    return _rows(Match(table, column, None, index, fits))


def _rows(match: Match) -> np.ndarray:
    table, names = match.table, match.index.names
    match.refuse_ambiguity()
    firsts = np.array([match.index.exact[name] for name in names])
    if np.array_equal(firsts, match.places):  # In step, even if a name stands for several rows.
        return np.arange(len(table))
    listed = np.flatnonzero(match.places >= 0)
    listed = listed[table.take(listed).without_repeats(match.places[listed].tolist(), match.column)]
    row_of = np.full(len(names), -1)
    row_of[match.places[listed]] = listed
    if len(absent := np.flatnonzero(row_of[firsts] < 0)):
        raise JaxprivError(
            f"{table.source} has no row for {len(absent):,} of {len(names):,} names, such as "
            f"{names[absent[0]]!r}. Its {match.heading} has names like {match.cells[0]!r}."
        )
    return row_of[firsts]


class Join(NamedTuple):
    """The table's row for each row of an array, and whether names vouch for that."""

    rows: np.ndarray
    by_name: bool


def join_rows(
    table: Table, count: int, names: Mapping[str, Sequence[str]], wanted: Sequence[str] = ()
) -> Join:
    """Joins ``count`` rows by their columns of ``names``, or by position where a side has none."""
    matches = [
        match
        for title, cells in names.items()
        if says_names(title) or is_image_name(cells[0]) or len(set(cells)) == count
        for match in _matches(table, title, NameIndex(cells), wanted)
        if _is_no_accident(match)
    ]
    match = _best(matches)
    if match is not None and match.rank != _ROW_NUMBERS:
        rows = _rows(match)
        note(f"Joined by name: the table's {match.heading} to the features' {match.title!r}.")
        if unused := len(table) - len(np.unique(rows)):
            note(f"Left out {unused:,} rows of the table that repeat another or have no features.")
        return Join(rows, True)
    if match is None:
        _refuse_other_names(table, names, wanted)
    if count != len(table):
        raise JaxprivError(
            f"{table.source} has {len(table):,} rows of labels, but there are {count:,} rows of "
            "features. Give both a column of names, or the same rows in the same order."
        )
    if match is not None and len(moved := np.flatnonzero(match.places != np.arange(count))):
        raise JaxprivError(
            f"{table.place(moved[0])} has {match.cells[moved[0]]!r} in its {match.heading}, but "
            f"that row of the features has {match.index.names[moved[0]]!r}. If these name the "
            "rows, call both columns 'id'. If the rows are in step, remove the row numbers."
        )
    note("Joined by position: row i of the table describes row i of the features.")
    return Join(np.arange(count), False)


def _is_no_accident(match: Match) -> bool:
    """Numbers must cover all rows or nearly, unless both titles say that they are names."""
    if match.rank < _SAME_TITLE:
        return True
    title, names = match.own_title, match.index.names
    sides = (title, match.cells[0]), (match.title or "", names[0])
    are_names = all(says_names(title) or is_image_name(first) for title, first in sides)
    if match.rank != _ROW_NUMBERS and (are_names or match.rank == _SAME_TITLE):
        return not says_row_numbers(title) or len(match.fits) >= len(set(names))
    return len(match.fits) >= len(names) * (_NEAR_TIE if match.rank == _NUMBERS else 1)


def _refuse_other_names(
    table: Table, names: Mapping[str, Sequence[str]], wanted: Sequence[str]
) -> None:
    def are_names(title: str, cells: Sequence[str], may_lead: bool) -> bool:
        are_words = may_lead and not is_number(cells[0])
        seem_so = is_image_name(cells[0]) or (
            (says_names(title) or are_words) and title not in wanted
        )
        return seem_so and len(set(cells)) == len(cells) and not counts_up(cells)

    ours = next((each for each in names.items() if are_names(*each, True)), None)
    for column, title in enumerate(table.header) if ours else ():
        if ours and are_names(title, cells := table.cells[:, column].tolist(), column == 0):
            raise JaxprivError(
                f"{table.source} names its rows like {cells[0]!r} (column {title!r}), and the "
                f"features theirs like {ours[1][0]!r} (column {ours[0]!r}). No name is in both. If "
                "the rows are in step as they stand, remove one of these columns."
            )


def refuse_other_order(table: Table, features: np.ndarray, titles: Sequence[str]) -> None:
    """Ids that passed for a feature can still show that the rows are not in step."""
    lowest, highest = features.min(axis=0), features.max(axis=0)
    for title, cells in zip(table.header, table.cells.T, strict=True):
        try:
            theirs = cells.astype(float).astype(features.dtype)
        except ValueError:
            continue
        if len(np.unique(theirs)) < _FEWEST_TELLING_VALUES or says_row_numbers(title):
            continue
        for column in np.flatnonzero((lowest == theirs.min()) & (highest == theirs.max())).tolist():
            ours = features[:, column]
            is_alike = says_names(titles[column]) or (column == 0 and (ours % 1 == 0).all())
            if is_alike and (ours != theirs).any() and (np.sort(ours) == np.sort(theirs)).all():
                raise JaxprivError(
                    f"{table.source} has the values of the feature {titles[column]!r} in its "
                    f"column {title!r}, in another order. If they name the rows, call both 'id'."
                )
