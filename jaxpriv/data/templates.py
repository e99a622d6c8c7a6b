"""A file of templates, and the record of their order that stays at home."""

import csv
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxpriv.errors import JaxprivError

# NumPy pads a header to 128 bytes. Any reader takes a longer one, and it marks a secret order.
_SHUFFLED_HEADER_BYTES = 448
_HEADER_START = b"\x93NUMPY\x01\x00" + (_SHUFFLED_HEADER_BYTES - 10).to_bytes(2, "little")


class Order(NamedTuple):
    """What lies behind each template: an image's name, or else a feature array's row number.

    Attributes:
        is_checked: Whether the record is known to be of these very templates.
    """

    files: list[str] | None
    rows: np.ndarray | None
    is_checked: bool = True

    def take(self, places: np.ndarray) -> "Order":
        files = self.files and [self.files[place] for place in places]
        return Order(files, None if self.rows is None else self.rows[places], self.is_checked)


def order_file(templates: Path) -> Path:
    return templates.with_suffix(".rows.csv")


def checksums(templates: np.ndarray) -> list[str]:
    """Ties each line of a record to its template, whatever the type that holds it."""
    return [str(zlib.crc32(row.data)) for row in np.ascontiguousarray(templates, "<f4")]


def save_templates(path: Path, templates: np.ndarray, *, shuffled: bool) -> None:
    if not shuffled:
        np.save(path, templates)
        return
    header = repr(np.lib.format.header_data_from_array_1_0(templates)).encode()
    with path.open("wb") as file:
        file.write((_HEADER_START + header).ljust(_SHUFFLED_HEADER_BYTES - 1) + b"\n")
        templates.tofile(file)


def are_marked_as_shuffled(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_HEADER_START)) == _HEADER_START


def look_like_templates(rows: np.ndarray) -> bool:
    """Whether these are a code's words or an obfuscator's vectors, which may have lost the mark."""
    rows = rows[:1000]
    squares = np.square(rows, dtype=float).mean(axis=1)
    are_words = np.isin(rows, (-1, 0, 1)).all() and 0 < squares.min() == squares.max() < 1
    return bool(are_words or (rows.shape[1] > 1 and np.allclose(squares, 1, atol=1e-3)))


def are_templates(path: Path) -> bool:
    """Whether a file is what `encode` wrote, in this version or an earlier one."""
    try:
        rows = np.load(path, mmap_mode="r")
        if not isinstance(rows, np.ndarray) or (rows.dtype, rows.ndim) != (np.float32, 2):
            return False
        return (
            are_marked_as_shuffled(path)
            or look_like_templates(rows)
            or bool(read_order(path, rows))
        )
    except (ValueError, EOFError):
        return False


def read_order(path: Path, templates: np.ndarray) -> Order | None:
    """The record beside the templates at ``path``, if there is one."""
    record = order_file(path)
    if not record.exists():
        return None
    with record.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        header, *lines = [line for line in csv.reader(file) if line] or [[]]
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
        return Order(columns["file"], None, is_checked)
    if set(columns["row"]) != set(map(str, range(len(lines)))):
        raise JaxprivError(f"{record} must number {len(lines):,} rows from 0, each once.")
    return Order(None, np.array(columns["row"], np.int64), is_checked)
