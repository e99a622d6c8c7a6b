"""The CSV files that jaxpriv writes, in a format that needs no guessing to be read again."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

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
