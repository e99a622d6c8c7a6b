"""The files that `encode` writes: templates, and the record of their order that stays at home."""

import csv
import io
import os
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Literal, NamedTuple

import numpy as np

from jaxpriv.errors import JaxprivError


def is_formula(cell: str) -> bool:
    """Whether a spreadsheet might run it."""
    return cell.startswith(("=", "+", "-", "@", "\t", "\r"))


def write_csv(file: IO[bytes], columns: Mapping[str, Sequence[str]]) -> None:
    text = io.StringIO()
    plain = csv.writer(text, lineterminator="\n")
    quoting = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_ALL)
    for row in (list(columns), *zip(*columns.values(), strict=True)):
        # The module quotes only the line ends that it writes itself.
        (quoting if "\r" in "".join(row) else plain).writerow(row)
    file.write(text.getvalue().encode(errors="surrogateescape"))


def read_csv(path: Path) -> list[list[str]]:
    """The header, and then the rows."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        try:
            return [row for row in csv.reader(file) if row] or [[]]
        except csv.Error as error:
            raise JaxprivError(f"{path} is not as jaxpriv wrote it: {error}.") from error


_NAME = "name:"  # Before the title of a feature file's column of names.
# NumPy pads a header to 128 bytes. Any reader takes a longer one, and it marks a secret order.
_SHUFFLED_HEADER_BYTES = 448
_HEADER_START = b"\x93NUMPY\x01\x00" + (_SHUFFLED_HEADER_BYTES - 10).to_bytes(2, "little")
_FEWEST_MARKED_VALUES = 32

# A code's, an eraser's and an obfuscator's.
Form = Literal["words", "marked", "normalised"]


class Order(NamedTuple):
    """What lies behind each template.

    Attributes:
        names: An image's name as ``file``, or the columns that named a feature file's rows.
        rows: The row of that feature file, or None for images.
        is_checked: Whether the record is known to be of these very templates.
    """

    names: dict[str, list[str]]
    rows: np.ndarray | None
    is_checked: bool = True

    @property
    def files(self) -> list[str] | None:
        return self.names["file"] if self.rows is None else None

    def take(self, places: np.ndarray) -> "Order":
        names = {title: [cells[place] for place in places] for title, cells in self.names.items()}
        return Order(names, None if self.rows is None else self.rows[places], self.is_checked)


def order_file(templates: Path) -> Path:
    return templates.with_suffix(".rows.csv")


def checksums(templates: np.ndarray) -> list[str]:
    """Ties each line of a record to its template, whatever the type that holds it."""
    return [str(zlib.crc32(row.data)) for row in np.ascontiguousarray(templates, "<f4")]


def write_templates(file: IO[bytes], templates: np.ndarray, *, shuffled: bool) -> None:
    if not shuffled:
        np.save(file, templates)
        return
    header = repr(np.lib.format.header_data_from_array_1_0(templates)).encode()
    file.write((_HEADER_START + header).ljust(_SHUFFLED_HEADER_BYTES - 1) + b"\n")
    templates.tofile(file)


def write_order(file: IO[bytes], order: Order, templates: np.ndarray) -> None:
    os.fchmod(file.fileno(), 0o600)
    if order.files is not None:  # "./" names the same file, and no spreadsheet runs it.
        columns = {"file": ["./" * is_formula(name) + name for name in order.files]}
    else:
        columns = {"row": list(map(str, np.asarray(order.rows)))}
        for title, cells in order.names.items():
            columns[_NAME + title] = ["'" * (is_formula(c) or c[:1] == "'") + c for c in cells]
    write_csv(file, columns | {"checksum": checksums(templates)})


def are_marked_as_shuffled(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_HEADER_START)) == _HEADER_START


def mark_values(templates: np.ndarray) -> np.ndarray:
    """Sets the last bit of every fraction, as nothing else tells these from any embedding."""
    return (templates.view(np.uint32) | (templates % 1 != 0)).view(np.float32)


def form_of(rows: np.ndarray) -> Form | None:
    """Which kind of templates these look like, if any. A copy's header no longer tells."""
    rows = rows[:1000]
    squares = np.square(rows, dtype=float).mean(axis=1)
    if np.isin(rows, (-1, 0, 1)).all() and 0 < squares.min() == squares.max() < 1:
        return "words"
    fractions = np.unique(rows[rows % 1 != 0]).astype(np.float32)
    if len(fractions) >= _FEWEST_MARKED_VALUES and (fractions.view(np.uint32) & 1).all():
        return "marked"
    return "normalised" if rows.shape[1] > 1 and np.allclose(squares, 1, atol=1e-3) else None


def are_templates(path: Path, width: int, form: Form) -> bool:
    """Whether a file is what `encode` wrote, or has no record and looks like this run's."""
    rows = np.load(path, mmap_mode="r")
    if not isinstance(rows, np.ndarray) or (rows.dtype, rows.ndim) != (np.float32, 2):
        return False
    return (
        are_marked_as_shuffled(path)
        or (rows.shape[1] == width and form_of(rows) == form)
        or bool(read_order(path, rows))
    )


def read_order(path: Path, templates: np.ndarray) -> Order | None:
    """The record beside the templates at ``path``, if there is one."""
    record = order_file(path)
    if not record.exists():
        return None
    header, *lines = read_csv(record)
    if "checksum" in header and path.suffix != ".npy":
        return None  # It is of NAME.npy, which may have been made from this very file.
    if {"file", "row"}.isdisjoint(header) or any(len(line) != len(header) for line in lines):
        raise JaxprivError(f"{record} is not as encode wrote it, with a column 'file' or 'row'.")
    if len(lines) != len(templates):
        listed = f"{len(lines):,} {'files' if 'file' in header else 'rows'}"
        raise JaxprivError(f"{record} lists {listed}, but {path} has {len(templates):,} rows.")
    columns = dict(zip(header, map(list, zip(*lines, strict=True)), strict=True))
    is_checked = "checksum" in columns
    if is_checked and columns["checksum"] != checksums(templates):
        raise JaxprivError(
            f"{record} is the order of other templates than those in {path}. Encoding again keeps "
            f"earlier orders as {path.with_suffix('.rows.1.csv').name} and so on: rename theirs."
        )
    if "file" in columns:
        return Order({"file": columns["file"]}, None, is_checked)
    if set(columns["row"]) != set(map(str, range(len(lines)))):
        raise JaxprivError(f"{record} must number {len(lines):,} rows from 0, each once.")
    names = {
        title.removeprefix(_NAME): [cell.removeprefix("'") for cell in cells]
        for title, cells in columns.items()
        if title.startswith(_NAME)
    }
    return Order(names, np.array(columns["row"], np.int64), is_checked)
