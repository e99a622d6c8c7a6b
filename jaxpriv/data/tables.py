"""Label tables: finding the header, looking up columns and joining rows to files by name."""

import dataclasses
import difflib
import itertools
import re
import sys
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Self

import numpy as np

from jaxpriv.data.names import is_image_name, match_names
from jaxpriv.data.rows import File, Row, check_extent, read_rows
from jaxpriv.errors import JaxprivError

_FILE_COLUMNS = ("file", "file_name", "filename", "image_id", "image", "path")


def fold(text: str) -> str:
    """The text without what people vary by accident: letter case and spacing."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _column_key(name: str) -> str:
    return re.sub(r"[ _-]+", " ", fold(name))


@dataclasses.dataclass(frozen=True)
class Table:
    """Cells as text, with the line that each row came from."""

    source: str
    header: tuple[str, ...]
    cells: np.ndarray  # Objects, (rows, columns).
    lines: np.ndarray
    unit: str = "line"  # What ``lines`` counts.

    @classmethod
    def of(cls, source: str, columns: Mapping[str, Sequence | np.ndarray]) -> Self:
        """A table of the given columns, which have one length."""
        texts = [[sys.intern(str(value)) for value in column] for column in columns.values()]
        cells = np.array(texts, dtype=object).T
        return cls(source, tuple(columns), cells, np.arange(1, len(cells) + 1), "image")

    def __len__(self) -> int:
        return len(self.cells)

    def take(self, rows: np.ndarray) -> Self:
        """The given rows, in the given order."""
        return dataclasses.replace(self, cells=self.cells[rows], lines=self.lines[rows])

    def with_column(self, name: str, values: np.ndarray) -> Self:
        """The table with one more column."""
        cells = np.column_stack([self.cells, values])
        return dataclasses.replace(self, header=(*self.header, name), cells=cells)

    def place(self, row: int | np.integer) -> str:
        """Where a row stands, for messages."""
        return f"{self.source}, {self.unit} {self.lines[row]}"

    def find(self, name: str) -> int | None:
        """A column's position. Case, spacing and a nested column's parents may be left out."""
        key = _column_key(name)
        for fits in (
            lambda title: title == name,
            lambda title: _column_key(title) == key,
            lambda title: _column_key(title.rpartition("/")[2]) == key,
        ):
            found = [index for index, title in enumerate(self.header) if title and fits(title)]
            if any((self.cells[:, found[0]] != self.cells[:, other]).any() for other in found[1:]):
                titles = " and ".join(f"{self.header[i]!r} (column {i + 1})" for i in found)
                raise JaxprivError(f"{self.source}: {name!r} could be {titles}, which differ.")
            if found:
                return found[0]
        return None

    def values(self, name: str) -> np.ndarray:
        """A column's cells. An unknown name is an error that gives the near matches."""
        if (index := self.find(name)) is not None:
            return self.cells[:, index]
        titles = {_column_key(title.rpartition("/")[2]): title for title in self.header if title}
        near = difflib.get_close_matches(_column_key(name), titles)
        advice = f" Did you mean {' or '.join(repr(titles[n]) for n in near)}?" if near else ""
        shown = ", ".join(list(filter(None, self.header))[:60])
        raise JaxprivError(f"{self.source} has no column {name!r}.{advice} Its columns: {shown}.")

    def file_names(self) -> list[str]:
        """The first column, unless it has no image names and a column called ``file`` has."""
        with_images = [i for i, cell in enumerate(self.cells[0]) if is_image_name(cell)]
        named = [i for i, title in enumerate(self.header) if _names_files(title)]
        certain = [i for i in with_images if i == 0 or i in named]
        # An untitled first column may be the row number that pandas and R write.
        index = [*certain, *([] if self.header[0] else with_images + named), 0][0]
        names = self.cells[:, index].tolist()
        if "" in names:
            raise JaxprivError(f"{self.place(names.index(''))} names no file.")
        return names

    def without_repeats(self, keys: Sequence | np.ndarray) -> np.ndarray:
        """The first row of each key. Rows with one key that disagree are an error."""
        first: dict[object, int] = {}
        for row, key in enumerate(keys):
            earlier = first.setdefault(key, row)
            if earlier == row:
                continue
            names = self.take(np.array([earlier, row])).file_names()
            differ = (self.cells[earlier] != self.cells[row]) & (self.cells[row] != names[1])
            if (differ & (np.array(self.header) != "")).any():
                raise JaxprivError(
                    f"{self.place(row)} and line {self.lines[earlier]} both describe "
                    f"{names[1]!r}, with different values. Keep one of them."
                )
        return np.fromiter(first.values(), np.int64)

    def named(self, names: Sequence[str]) -> Self:
        """The row of each of the given files, in their order."""
        table = self.take(self.without_repeats(self.file_names()))
        rows = match_names(names, table.file_names())
        if len(absent := np.flatnonzero(rows < 0)):
            raise JaxprivError(
                f"{self.source} has no row for {len(absent):,} of {len(names):,} files, such as "
                f"{names[absent[0]]!r}. It names files like {table.file_names()[0]!r}."
            )
        owners: dict[int, str] = {}
        for name, row in zip(names, rows.tolist(), strict=True):
            if owners.setdefault(row, name) != name:
                raise JaxprivError(f"{table.place(row)} could be {owners[row]!r} or {name!r}.")
        return table.take(rows)


def read_table(file: File, wanted: Sequence[str] = (), *, titles: Sequence[str] = ()) -> Table:
    """Reads a CSV, TSV, CelebA text file, xlsx workbook or parquet file.

    Args:
        file: The table.
        wanted: Columns that the caller will ask for. They tell the header from a title above it.
        titles: The header of a table that starts with an image's name, and so has none.
    """
    rows: Iterator[Row] = (
        (line, list(map(sys.intern, map(str.strip, cells)))) for line, cells in read_rows(file)
    )
    top = list(itertools.islice(rows, 50))
    if not top:
        raise JaxprivError(f"{file} is empty.")
    start = _find_header([cells for _, cells in top], wanted)
    line, header = top[start]
    # CelebA's text files begin with their number of rows.
    promised = top[0][1][0] if start == 1 and len(top[0][1]) == 1 else ""
    if not is_image_name(header[0]):
        start += 1
    elif titles:
        header = list(titles)
    else:
        raise JaxprivError(f"{file}, line {line}: a header that names the columns must come first.")
    body = [row for row in itertools.chain(top[start:], rows) if row[1] != header]
    if not body:
        raise JaxprivError(f"{file} has a header and no rows.")
    first = body[0][1]
    is_celeba = promised.isdecimal() and is_image_name(first[0])
    if len(first) == len(header) + 1 and first[-1] and is_image_name(first[0]):
        header = ["", *header] if not _names_files(header[0]) else header
    if is_celeba and header[0] in ("", "image_id") and int(promised) != len(body):
        raise JaxprivError(f"{file}, line 1 promises {promised} rows, but {len(body)} follow.")
    check_extent(file, len(body), len(body) * len(header))
    cells = np.full((len(body), len(header)), "", dtype=object)
    for index, (line, row) in enumerate(body):
        if any(row[len(header) :]) or (is_celeba and len(row) < len(header)):
            raise JaxprivError(
                f"{file}, line {line} has {len(row)} values for {len(header)} columns: "
                f"{' | '.join(row)[:120]}"
            )
        cells[index, : len(row)] = row[: len(header)]
    used = (cells != "").any(axis=0) | (np.array(header) != "")
    lines = np.array([line for line, _ in body])
    return Table(str(file), tuple(itertools.compress(header, used)), cells[:, used], lines)


def _names_files(title: str) -> bool:
    return _column_key(title) in map(_column_key, _FILE_COLUMNS)


def _find_header(top: list[list[str]], wanted: Sequence[str]) -> int:
    """The first row that is about as full as the table's and, if one does, has a wanted name."""
    filled = [sum(map(bool, row)) for row in top]
    keys = {_column_key(part) for name in wanted for part in (name, name.rpartition(":")[0])} - {""}
    named = [index for index, row in enumerate(top) if keys & set(map(_column_key, row))]
    named = [index for index in named if filled[index] > 1 or max(filled) <= 2]
    # A wanted name such as "male" may also be a label, in several rows or beside a file's name.
    if len({tuple(top[index]) for index in named}) == 1 and not is_image_name(top[named[0]][0]):
        return named[0]
    if top[0][0].isdecimal() and len(top[0]) == 1 and max(filled) > 1:
        return 1
    start = next(index for index, count in enumerate(filled) if count > max(filled) / 2)
    # Above one column of labels, pandas leaves half the header empty.
    return start - 1 if start and is_image_name(top[start][0]) and not top[start - 1][0] else start
