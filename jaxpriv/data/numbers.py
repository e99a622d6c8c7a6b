"""Numbers as spreadsheets in different countries write them."""

import re
import unicodedata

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
