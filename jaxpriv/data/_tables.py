"""Tables as text: their header, and what its titles say about the columns."""

import dataclasses
import difflib
import itertools
import re
import sys
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Self

import numpy as np

from jaxpriv._progress import note
from jaxpriv.data._cells import File, Row, check_extent, is_number, read_rows
from jaxpriv.data._names import is_image_name
from jaxpriv.errors import JaxprivError

TOP_ROWS = 50  # The header must be among these.

_OF_FILES = {"file", "file name", "filename", "image id", "image", "path"}
_OF_ROW_NUMBERS = {"", "unnamed: 0", "index", "row"}
_OF_NAMES = re.compile(r"(.* )?(id|idx|uid|uuid|key|name|filename|path|filepath)s?")
_OF_IMAGES = re.compile(r"(image|img|photo)s?( (id|name|file|filename|path))?")


def fold(text: str) -> str:
    """The text without what people vary by accident: letter case and spacing."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def plain_title(title: str) -> str:
    return re.sub(r"[ _-]+", " ", fold(title))


def says_files(title: str) -> bool:
    return plain_title(title) in _OF_FILES


def says_images(title: str) -> bool:
    return says_files(title) or bool(_OF_IMAGES.fullmatch(plain_title(title)))


def says_row_numbers(title: str) -> bool:
    """Whether it is what pandas and R put above their own numbering."""
    return plain_title(title) in _OF_ROW_NUMBERS


def says_names(title: str) -> bool:
    """Whether it is like ``file``, ``id``, ``sample_id`` or ``ImageID``."""
    words = plain_title(re.sub(r"(?<=[a-z])(?=[A-Z])|\.", " ", title))
    return says_files(title) or bool(_OF_NAMES.fullmatch(words))


def find_header(top: Sequence[Sequence[str]], wanted: Sequence[str] = ()) -> int:
    """Where the table starts below any titles: at its header, or at its first row if it has none.

    That is the one row with a ``wanted`` title, or else the first about as full as the rest.
    """
    filled = [sum(map(bool, row)) for row in top]
    keys = {plain_title(part) for name in wanted for part in (name, name.rpartition(":")[0])} - {""}
    named = [index for index, row in enumerate(top) if keys and keys & set(map(plain_title, row))]
    named = [index for index in named if filled[index] > 1 or max(filled) <= 2]
    # A wanted name such as "male" may also be a label, in several rows or beside a file's name.
    if len({tuple(top[index]) for index in named}) == 1 and not is_image_name(top[named[0]][0]):
        return named[0]
    if top[0][0].isdecimal() and len(top[0]) == 1 and max(filled) > 1:
        return 1  # CelebA's text files begin with their number of rows.
    start = next(index for index, count in enumerate(filled) if count > max(filled) / 2)
    first = top[start][0]
    if start and not top[start - 1][0] and (is_image_name(first) or first.isdecimal()):
        return start - 1  # Above one column and its index, pandas leaves half the header empty.
    for below, row in enumerate(top[start + 1 :], start + 1):
        has_values = any(is_number(cell) or is_image_name(cell) for cell in row)
        if has_values or filled[below] <= filled[start] or not top[start][0]:
            break
        start = below
    return start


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
        key = plain_title(name)
        for fits in (
            lambda title: title == name,
            lambda title: plain_title(title) == key,
            lambda title: plain_title(title.rpartition("/")[2]) == key,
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
        titles = {plain_title(title.rpartition("/")[2]): title for title in self.header if title}
        near = difflib.get_close_matches(plain_title(name), titles)
        advice = f" Did you mean {' or '.join(repr(titles[n]) for n in near)}?" if near else ""
        shown = ", ".join(list(filter(None, self.header))[:60])
        raise JaxprivError(f"{self.source} has no column {name!r}.{advice} Its columns: {shown}.")

    def likeliest_files(self) -> int:
        """The first column of images' names, or else the first, where no files can settle it."""
        return next((i for i, cell in enumerate(self.cells[0]) if is_image_name(cell)), 0)

    def without_repeats(self, keys: Sequence, names: int) -> np.ndarray:
        """The first row of each key. Rows with one key may differ only in the column ``names``."""
        compared = [i for i, title in enumerate(self.header) if title and i != names]
        first: dict[object, int] = {}
        for row, key in enumerate(keys):
            earlier = first.setdefault(key, row)
            if earlier != row and (self.cells[earlier] != self.cells[row])[compared].any():
                raise JaxprivError(
                    f"{self.place(row)} and line {self.lines[earlier]} both describe "
                    f"{self.cells[row, names]!r}, with different values. Keep one of them."
                )
        return np.fromiter(first.values(), np.int64)


def read_table(file: File, wanted: Sequence[str] = (), *, titles: Sequence[str] = ()) -> Table:
    """Reads a CSV, TSV, CelebA text, xlsx, JSON Lines or parquet file.

    Args:
        file: The table.
        wanted: Columns that the caller will ask for. They tell the header from a title above it.
        titles: The header of a table that starts with an image's name, and so has none.
    """
    rows: Iterator[Row] = (
        (line, list(map(sys.intern, map(str.strip, cells)))) for line, cells in read_rows(file)
    )
    top = list(itertools.islice(rows, TOP_ROWS))
    if not top:
        raise JaxprivError(f"{file} is empty.")
    start = find_header([cells for _, cells in top], wanted)
    line, header = top[start]
    # CelebA's text files begin with their number of rows.
    promised = top[0][1][0] if start == 1 and len(top[0][1]) == 1 else ""
    if not is_image_name(header[0]):
        start += 1
    elif titles:
        header = list(titles)
    else:
        raise JaxprivError(f"{file}, line {line}: a header that names the columns must come first.")
    below = [*top[start:], *rows]
    body = [row for row in below if row[1] != header]
    if not body:
        raise JaxprivError(f"{file} has a header and no rows.")
    first = body[0][1]
    is_celeba = promised.isdecimal() and is_image_name(first[0])
    if len(first) == len(header) + 1 and first[-1] and is_image_name(first[0]):
        header = ["", *header] if not says_files(header[0]) else header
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
    if start > 1 and not is_celeba:
        note(f"Took line {top[start - 1][0]} of the table as its header, below titles.")
    if len(body) < len(below):
        note(f"Left out {len(below) - len(body):,} rows of the table that repeat its header.")
    used = (cells != "").any(axis=0) | (np.array(header) != "")
    lines = np.array([line for line, _ in body])
    return Table(str(file), tuple(itertools.compress(header, used)), cells[:, used], lines)
