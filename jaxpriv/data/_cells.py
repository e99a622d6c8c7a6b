"""A table's cells, from text, a workbook, JSON Lines or parquet, and the numbers in them."""

import csv
import functools
import io
import itertools
import json
import re
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import charset_normalizer

from jaxpriv.errors import JaxprivError

_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([,. '’])\d{3}(?:\1\d{3})*([.,]\d+)?")
_PLAIN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")

AMBIGUITY = "where the mark could separate thousands or decimals. Write 1234 or 1.234 throughout."


class NumberReader:
    """Reads the numbers of one column or file, and remembers those that could mean two things.

    ``1,234`` is a fraction only beside a number like ``0,5``, and ``1.234`` is one unless it is
    beside such a number.
    """

    def __init__(self) -> None:
        self._decimal_comma = False
        self._doubtful: dict[str, tuple[int, str]] = {}

    def read(self, cell: str, place: int = 0) -> float | None:
        """The cell's value, or None if it is not a number."""
        text = unicodedata.normalize("NFKC", cell).strip().removeprefix("'").replace("−", "-")
        grouped = _GROUPED.fullmatch(text)
        if grouped and grouped[1] in ".," and not grouped[2] and text.count(grouped[1]) == 1:
            self._doubtful.setdefault(grouped[1], (place, cell))
            return float(text.replace(",", "."))
        if grouped and grouped[1] != (grouped[2] or "-")[0]:
            text = text.replace(grouped[1], "")
        if not _PLAIN.fullmatch(text):
            return None
        self._decimal_comma |= "," in text
        return float(text.replace(",", "."))

    def ambiguous(self) -> tuple[int, str] | None:
        """The place and text of the first number whose meaning the others leave open."""
        return self._doubtful.get("." if self._decimal_comma else ",")


def is_number(cell: str) -> bool:
    """Whether the cell is a finite number."""
    return NumberReader().read(cell) is not None


if TYPE_CHECKING:
    import pandas as pd

MAX_TABLE_BYTES = 2**30
MAX_TABLE_ROWS = 10_000_000
MAX_TABLE_CELLS = 100_000_000

File = Path | zipfile.Path
Row = tuple[int, list[str]]

# In order of preference: a comma is the likeliest to be part of a value.
_SEPARATORS = "\t;|,"
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")


def refuse_web_page(file: File) -> None:
    """Stops at the quota or sign-in page that a failed download leaves under a file's name."""
    with file.open("rb") as stream:
        start = stream.read(256).lower()
    if re.match(rb"\W*<(!doctype html|html|head|body)", start):
        raise JaxprivError(
            f"{file} is a web page, not data: the download ended at a quota or sign-in page. "
            "Download the file in a browser and put it in the same place."
        )


def read_rows(file: File) -> Iterator[Row]:
    """Yields the line number and the cells of every row that is not empty."""
    if not file.is_file():
        raise JaxprivError(f"{file} is {'a folder, not a table' if file.is_dir() else 'missing'}.")
    suffix = file.suffix.lower()
    if suffix in (".xls", ".ods", ".numbers"):
        raise JaxprivError(f"{file}: {suffix} is not supported. Save it as .xlsx or .csv.")
    reader = {".xlsx": _workbook_rows, ".xlsm": _workbook_rows, ".parquet": _parquet_rows}
    reader |= dict.fromkeys((".jsonl", ".ndjson"), _json_rows)
    cells = 0
    try:
        refuse_web_page(file)
        for line, row in reader.get(suffix, _text_rows)(file, _read_bytes(file)):
            cells += len(row)
            check_extent(file, line, cells)
            if any(map(str.strip, row)):
                yield line, row
    except JaxprivError:
        raise
    except (OSError, ValueError, KeyError, SyntaxError, zipfile.BadZipFile) as error:
        raise JaxprivError(f"{file} cannot be read as a table: {error}") from error


def _read_bytes(file: File) -> bytes:
    size = file.stat().st_size if isinstance(file, Path) else file.root.getinfo(file.at).file_size
    _check_bytes(file, size)
    return file.read_bytes()


def _check_bytes(file: File, size: int) -> None:
    if size > MAX_TABLE_BYTES:
        raise JaxprivError(f"{file} holds {size:,} bytes; a table may hold {MAX_TABLE_BYTES:,}.")


def check_extent(file: File, rows: int, cells: int) -> None:
    """Refuses a table with too many rows or cells."""
    if rows > MAX_TABLE_ROWS:
        raise JaxprivError(f"{file} has more rows than the {MAX_TABLE_ROWS:,} a table may have.")
    if cells > MAX_TABLE_CELLS:
        raise JaxprivError(f"{file} has more cells than the {MAX_TABLE_CELLS:,} a table may have.")


def _text_rows(file: File, content: bytes) -> Iterator[Row]:
    decoded = charset_normalizer.from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"])
    if (match := decoded.best()) is None or "\0" in (text := str(match)):
        raise JaxprivError(f"{file} is not text that can be read. Save it as UTF-8 CSV.")
    del content, decoded, match

    def lines() -> Iterator[str]:
        return (line[0] for line in _LINE.finditer(text))

    sample = list(itertools.islice(filter(str.strip, lines()), 200))
    # In a CSV file, spaces belong to the one column's labels, unless numpy.savetxt wrote it.
    savetxt = all(
        re.fullmatch(r"\S+e[+-]\d+", cell) for line in sample[-1:] for cell in line.split()
    )
    separator = _find_separator(
        sample, spaces=savetxt or file.suffix.lower() not in (".csv", ".tsv")
    )
    # Counting is far quicker than parsing, so a table past the limits is refused at once.
    check_extent(file, text.count("\n"), 0 if separator == " " else text.count(separator))
    # Without this, tabs and a final space would count as values in aligned columns.
    source = (line.replace("\t", " ").strip() for line in lines()) if separator == " " else lines()
    source, again = itertools.tee(source)
    parse = functools.partial(csv.reader, delimiter=separator, skipinitialspace=True)
    reader, start = parse(source), 1
    try:
        for row in reader:
            spanned = list(itertools.islice(again, reader.line_num + 1 - start))
            if len(spanned) > 1:  # A stray quotation mark would swallow the rows below it.
                next(parse(spanned, strict=True))
            if not (start == 1 and row and re.fullmatch(r"sep=.?", row[0].strip())):
                yield start, row
            start = reader.line_num + 1
    except csv.Error as error:
        message = f"{file}, line {start}: a quotation mark is not closed, or a cell is too long."
        raise JaxprivError(message) from error


def _find_separator(sample: list[str], *, spaces: bool) -> str:
    def agreement(separator: str) -> int:
        rows = (next(csv.reader([line[:100_000]], delimiter=separator)) for line in sample)
        widths = Counter(len(row) for row in rows if len(row) > 1)
        return widths.total() + max(widths.values(), default=0)

    best = max(_SEPARATORS, key=agreement)
    if agreement(best) >= len(sample):
        return best
    return " " if spaces else best if agreement(best) else ","


def _as_text(values: Iterable[object]) -> list[str]:
    return ["" if value is None else str(value) for value in values]


def _workbook_rows(file: File, content: bytes) -> Iterator[Row]:
    import openpyxl

    with zipfile.ZipFile(io.BytesIO(content)) as parts:
        _check_bytes(file, sum(part.file_size for part in parts.infolist()))
    book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
    tables = []
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # Some writers store a wrong extent, which would hide rows.
        top = sheet.iter_rows(max_row=200, values_only=True)
        filled = [count for row in top if (count := sum(cell is not None for cell in row))]
        if sheet.sheet_state == "visible" and filled:
            tables.append((sheet, len(filled) > 1 and max(filled) > 1))
    # Beside a sheet of several rows and columns, a lesser one is a cover or notes.
    sheets = [sheet for sheet, wide in tables if wide] or [sheet for sheet, _ in tables]
    if len(sheets) > 1:
        titles = ", ".join(repr(sheet.title) for sheet in sheets)
        raise JaxprivError(f"{file} has tables on the sheets {titles}. Save one by itself.")
    for sheet in sheets:
        yield from enumerate(map(_as_text, sheet.iter_rows(values_only=True)), start=1)


def _json_rows(file: File, content: bytes) -> Iterator[Row]:
    """JSON Lines, with a column for every key. Numbers stay as they were written."""
    check_extent(file, content.count(b"\n"), 0)
    records = {}
    for line, text in enumerate(content.splitlines(), start=1):
        try:
            if text.strip():
                records[line] = {**json.loads(text, parse_int=str, parse_float=str)}
        except (ValueError, TypeError) as error:
            raise JaxprivError(f"{file}, line {line} is not a JSON object: {error}") from error
    titles = list(dict.fromkeys(itertools.chain.from_iterable(records.values())))
    yield 0, titles
    for line, record in records.items():
        values = map(record.get, titles)
        yield line, _as_text(json.dumps(v) if isinstance(v, bool) else v for v in values)


def read_parquet(file: File, check: Callable[[int, int], None]) -> tuple["pd.DataFrame", int]:
    """The columns, and how many of the first were pandas' index. ``check`` gets the shape."""
    import pandas as pd
    import pyarrow.parquet

    with file.open("rb") as stream:
        facts = pyarrow.parquet.read_metadata(stream)
        check(facts.num_rows, facts.num_columns)
        frame = pd.read_parquet(stream, dtype_backend="numpy_nullable")
    if frame.index.names == [None] and frame.index.equals(pd.RangeIndex(len(frame))):
        return frame, 0  # pandas makes this index up, for a file that has none.
    titles = ["" if title is None else title for title in frame.index.names]
    return frame.reset_index(names=titles, allow_duplicates=True), len(titles)


def _parquet_rows(file: File, content: bytes) -> Iterator[Row]:
    frame, _ = read_parquet(file, lambda rows, columns: check_extent(file, rows, rows * columns))
    yield 0, _as_text(frame.columns)
    rows = frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None)
    yield from enumerate(map(_as_text, rows), start=1)
