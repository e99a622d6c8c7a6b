"""Finds a table's header, and tells what its titles say about the columns."""

import re
import unicodedata
from collections.abc import Sequence

from jaxpriv.data.names import is_image_name
from jaxpriv.data.numbers import is_number

TOP_ROWS = 50  # The header must be among these.

_OF_FILES = {"file", "file name", "filename", "image id", "image", "path"}
_OF_ROW_NUMBERS = {"", "unnamed: 0", "index", "row"}
_OF_NAMES = re.compile(r"(.* )?(id|idx|uid|uuid|key|name|filename|path)s?")


def fold(text: str) -> str:
    """The text without what people vary by accident: letter case and spacing."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def plain_title(title: str) -> str:
    return re.sub(r"[ _-]+", " ", fold(title))


def says_files(title: str) -> bool:
    return plain_title(title) in _OF_FILES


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
