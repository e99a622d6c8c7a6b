"""Feature files: a row of numbers for each image, and any names. Nothing is ever unpickled."""

import contextlib
import itertools
import math
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import ml_dtypes
import numpy as np

from jaxpriv._progress import note
from jaxpriv.data._cells import (
    AMBIGUITY,
    NumberReader,
    is_number,
    read_parquet,
    read_rows,
    refuse_web_page,
)
from jaxpriv.data._joining import counts_up
from jaxpriv.data._names import is_image_name
from jaxpriv.data._tables import TOP_ROWS, find_header, plain_title, says_names, says_row_numbers
from jaxpriv.errors import JaxprivError

MAX_FEATURE_COLUMNS = 2**18
MAX_FEATURE_VALUES = 2**31

_NEVER_FEATURES = {"id", "file", "filename", "file name", "image id"}
_FRACTION = re.compile(r"[+-]?\d*[.,]\d+([eE][+-]?\d+)?")
_FEWEST_RUNNING_NUMBERS = 20

# Takes a title, and tells whether the caller has reason to think that the column holds names.
MayName = Callable[[str], bool]


class FeatureFile(NamedTuple):
    """The features, their columns' titles if they have any, and the columns that name the rows."""

    values: np.ndarray
    titles: list[str] | None
    names: dict[str, list[str]]


def check_feature_shape(path: Path, shape: Sequence[int]) -> None:
    """Refuses features past the stated limits."""
    if math.prod(shape[1:]) > MAX_FEATURE_COLUMNS or math.prod(shape) > MAX_FEATURE_VALUES:
        raise JaxprivError(
            f"{path} has {shape[0]:,} rows of {math.prod(shape[1:]):,} values. The limit for "
            f"features is {MAX_FEATURE_COLUMNS:,} columns and {MAX_FEATURE_VALUES:,} values."
        )


def read_text_features(path: Path, may_name: MayName) -> FeatureFile:
    rows = read_rows(path)
    top = list(itertools.islice(rows, TOP_ROWS))
    start, header = _first_values(path, [[cell.strip() for cell in cells] for _, cells in top])
    sample = [cells for _, cells in top[start:]]
    used = {i for cells in (header or [], *sample) for i, cell in enumerate(cells) if cell.strip()}
    left, width = min(used), max(used) + 1  # Empty columns at either side are a margin.
    if header is None:
        titles = [f"column {i + 1}" for i in range(width)]
    else:
        titles = header[: max(i for i, title in enumerate(header) if title) + 1]
        if all("".join(cells[len(titles) :]).strip() for cells in sample):
            # R gives the row names no title at all, and a spreadsheet then adds one at the end.
            is_of_r = len(header) == len(titles) or _FRACTION.fullmatch(
                sample[0][len(titles)].strip()
            )
            titles = ["", *titles] if is_of_r else [*titles, ""]
        width = len(titles)
    first = [cell.strip() for cell in sample[0]] + [""] * width
    texts: dict[int, list[str]] = {
        i: [] for i in range(left, width) if _may_be_names(titles[i], first[i], i == left, may_name)
    }
    numeric = [i for i in range(left, width) if i not in texts]
    reader, lines, values = NumberReader(), [], []

    def numbers(cells: list[str], line: int, columns: Sequence[int]) -> np.ndarray:
        try:
            return np.array(cells, np.float64)
        except ValueError:
            read = [reader.read(cell, line) for cell in cells]
        if None in read:
            column, cell = columns[read.index(None)] + 1, cells[read.index(None)]
            raise JaxprivError(f"{path}, line {line}, column {column} is {cell!r}, not a number.")
        return np.array(read)

    for line, row in itertools.chain(top[start:], rows):
        if len(row) < width or "".join(row[:left] + row[width:]).strip():
            raise JaxprivError(f"{path}, line {line} has {len(row)} values, not {width - left}.")
        for column, cells in texts.items():
            cells.append(row[column].strip())
        lines.append(line)
        values.append(numbers([row[column] for column in numeric], line, numeric))
    names = {i: cells for i, cells in texts.items() if _are_names(titles[i], cells)}
    features, kept = np.stack(values), sorted(set(range(left, width)) - set(names))
    if later := sorted(set(texts) - set(names)):
        by_row = zip(lines, zip(*map(texts.__getitem__, later), strict=True), strict=True)
        more = [numbers(list(cells), line, later) for line, cells in by_row]
        features = np.hstack([features, more])[:, np.argsort(numeric + later)]
    if doubt := reader.ambiguous():
        raise JaxprivError(f"{path}, line {doubt[0]} has {doubt[1]!r}, {AMBIGUITY}")
    found = None if header is None else [titles[i] for i in kept]
    _note_running_numbers(features, [titles[i] for i in kept])
    return FeatureFile(features, found, {titles[i]: cells for i, cells in names.items()})


def read_parquet_features(path: Path, may_name: MayName) -> FeatureFile:
    frame, indexes = read_parquet(path, lambda *shape: check_feature_shape(path, shape))
    blocks, titles, names = [], [], {}
    for place, (title, column) in enumerate((str(t), c) for t, c in frame.items()):
        first = column.iloc[0] if len(column) else 0
        if isinstance(first, list | np.ndarray):
            blocks.append(_stack_lists(path, title, column.to_list()))
            titles += [f"{title}[{i}]" for i in range(blocks[-1].shape[1])]
            continue
        if place < indexes or _may_be_names(title, str(first), place == 0, may_name):
            cells = [str(cell).strip() for cell in column]
            if place < indexes or _are_names(title, cells):
                names[title] = cells
                continue
        if column.dtype.kind not in "biuf":
            raise JaxprivError(f"{path}: {title!r} holds {first!r}; features must be numbers.")
        blocks.append(column.to_numpy(getattr(column.dtype, "numpy_dtype", None)))
        titles.append(title)
    features = np.column_stack(blocks or [np.empty((len(frame), 0))])
    _note_running_numbers(features, titles)
    return FeatureFile(features, titles, names)


def _stack_lists(path: Path, title: str, cells: list) -> np.ndarray:
    if len({np.shape(cell) for cell in cells}) > 1:
        raise JaxprivError(f"{path}: the rows of {title!r} differ in length.")
    return np.stack(cells)


def _is_never_a_feature(title: str, first: str) -> bool:
    return says_row_numbers(title) or plain_title(title) in _NEVER_FEATURES or is_image_name(first)


def _may_be_names(title: str, first: str, is_leftmost: bool, may_name: MayName) -> bool:
    if _is_never_a_feature(title, first):
        return True
    is_text = is_leftmost and any(map(str.isalpha, first))
    return not _FRACTION.fullmatch(first) and (is_text or says_names(title) or may_name(title))


def _are_names(title: str, cells: list[str]) -> bool:
    if _is_never_a_feature(title, cells[0]):
        return True
    is_value = any(_FRACTION.fullmatch(c) or c.lower() in ("", "nan") or c[0] == "[" for c in cells)
    return not is_value and len(set(cells)) == len(cells)


def _note_running_numbers(features: np.ndarray, titles: list[str]) -> None:
    if len(features) < _FEWEST_RUNNING_NUMBERS:
        return
    for column in np.flatnonzero((features[:3] % 1 == 0).all(axis=0)):
        values = features[:, column]
        if np.ptp(values.astype(float)) == len(values) - 1 == len(np.unique(values)) - 1:
            note(
                f"The running numbers in {titles[column]!r} were read as a feature. If they name "
                "the rows, call the column 'id'."
            )


def _first_values(path: Path, top: list[list[str]]) -> tuple[int, list[str] | None]:
    """Where the values start, and the header above them, if there is one."""

    def is_value(cell: str) -> bool:
        return is_number(cell) or cell.lower() in ("nan", "inf", "-inf")

    if not any(is_value(cell) for row in top for cell in row):
        raise JaxprivError(f"{path} has no rows of numbers.")
    start = find_header(top)
    # Above the table, a line of numbers is a row with gaps, and no title.
    start = next((i for i in range(start) if all(map(is_value, filter(None, top[i])))), start)
    row, below = top[start], top[start + 1 :]
    filled = list(filter(None, row))
    numbers = list(filter(is_value, filled))
    is_header = len(numbers) < len(filled) / 2 and not is_image_name(filled[0])
    if numbers and counts_up(numbers) and not is_image_name(filled[0]):
        has_fractions = any(_FRACTION.fullmatch(cell) for cells in below for cell in cells)
        is_long = len(numbers) > 7
        is_titled = len(numbers) < len(filled) and (says_names(row[0]) or has_fractions)
        is_of_pandas = numbers[0] == "0" and len(row) > 1 and (has_fractions or is_long)
        is_header |= is_titled or is_of_pandas or (not row[0] and bool(below and below[0][0]))
        if not is_header and (len(numbers) > 2 or (len(numbers) == 2 and has_fractions)):
            raise JaxprivError(
                f"{path} starts with {', '.join(filled[:4])}, which could be a header or a row. "
                "Give the columns a header with letters in it, such as f1, f2."
            )
    if is_header and not below:
        raise JaxprivError(f"{path} has no rows of numbers.")
    return (start + 1, row) if is_header else (start, None)


FEATURE_SUFFIXES = (".npy", ".npz", ".safetensors", ".parquet", ".csv", ".tsv", ".txt", ".xlsx")


def read_features(path: str | Path) -> np.ndarray:
    """Finite features of shape ``(n, d)``, as float32, or float64 where float32 would round.

    Further axes are flattened. A column of row numbers or names is not a feature.
    """
    return read_feature_file(Path(path)).values


def read_feature_file(path: Path, may_name: MayName = lambda title: False) -> FeatureFile:
    """What `read_features` gives, with the titles and the columns that name the rows."""
    suffix = path.suffix.lower()
    if not path.is_file():
        raise JaxprivError(f"{path} is {'a folder, not a file' if path.is_dir() else 'missing'}.")
    if suffix not in FEATURE_SUFFIXES:
        raise JaxprivError(
            f"{path}: features must be one of {', '.join(FEATURE_SUFFIXES)}. Pickles, such as "
            ".pt and .pkl files, can run code and are never opened: use numpy.save."
        )
    try:
        refuse_web_page(path)
        if suffix in (".npy", ".npz", ".safetensors"):
            array, titles, names = _tensors(path) if suffix == ".safetensors" else _numpy(path)
        else:
            read = read_parquet_features if suffix == ".parquet" else read_text_features
            array, titles, names = read(path, may_name)
    except JaxprivError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        pickled = "pickle" in str(error) or "Python objects" in str(error)
        reason = "it is damaged or holds pickled objects, which are never opened"
        raise JaxprivError(f"{path} cannot be read: {reason if pickled else error}.") from error
    check_feature_shape(path, array.shape)
    if array.dtype.str[1:] == "V2" and not array.dtype.names:  # NumPy saves bfloat16 so.
        array = array.view(ml_dtypes.bfloat16).astype(np.float32)
    if array.dtype.kind not in "biuf" or array.ndim == 0 or array.size == 0:
        raise JaxprivError(
            f"{path} holds {array.dtype} of shape {array.shape}, not rows of numbers."
        )
    dtype = np.float32 if np.can_cast(array.dtype, np.float32) else np.float64
    features = np.ascontiguousarray(array.reshape(len(array), -1), dtype)
    if len(faulty := np.flatnonzero(~np.isfinite(features).all(axis=1))):
        row = faulty[0]
        column = np.argmin(np.isfinite(features[row]))
        raise JaxprivError(
            f"{path}: row {row}, column {column} (counting from 0) is {features[row, column]}. "
            f"Rows with NaN or infinite values: {len(faulty):,}."
        )
    for title in names:
        note(f"The column {title!r} of the feature file names the rows, and is no feature.")
    is_unique = titles is not None and len(set(titles)) == len(titles)
    return FeatureFile(features, titles if is_unique else None, names)


def in_trained_order(path: Path, found: FeatureFile, trained: Sequence[str] | None) -> np.ndarray:
    """The columns that a run was ``trained`` on, by title where both have titles."""
    if found.titles is None:
        return found.values
    places = {title: place for place, title in enumerate(found.titles)}
    places = {title.casefold(): place for title, place in places.items()} | places
    columns = [places.get(title, places.get(title.casefold(), -1)) for title in trained or ()]
    if max(columns, default=-1) < 0:
        note("Took the columns by position, since the run knows none of their titles.")
        return found.values
    if -1 in columns or len(set(columns)) < len(columns):
        lacking = [title for title in trained or () if title not in found.titles]
        raise JaxprivError(
            f"{path} lacks {len(lacking):,} of the run's columns, such as {lacking[0]!r}."
        )
    if unused := [found.titles[i] for i in sorted(set(places.values()) - set(columns))]:
        text = f"Left out {len(unused):,} columns that the run was not trained on."
        note(text, example=f"The first is {unused[0]!r}.")
    if columns != sorted(columns):
        note("Put the columns in the order that the run was trained on, by their titles.")
    return found.values if columns == list(range(len(found.titles))) else found.values[:, columns]


def _only_array(path: Path, names: Iterable[str]) -> str:
    """The file's one array, or the one that is called features."""
    names = list(names)
    called = [name for name in names if name.lower() in ("features", "embeddings", "templates")]
    if len(fitting := called or names) != 1:
        raise JaxprivError(f"{path} holds the arrays {names}. Save one, or call one 'features'.")
    return fitting[0]


def _numpy(path: Path) -> FeatureFile:
    with path.open("rb") as file:
        _check_header(path, file)
        loaded = np.load(file, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return FeatureFile(loaded, None, {})
        only = _only_array(path, loaded.files)
        with loaded.zip.open(loaded.zip.namelist()[loaded.files.index(only)]) as member:
            _check_header(path, member)
        array = np.asarray(loaded[only])
        return _with_others(array, set(loaded.files) - {only}, loaded.__getitem__)


def _check_header(path: Path, file: IO[bytes]) -> None:
    """Refuses too large an array before it is read."""
    if file.read(8) == np.lib.format.magic(1, 0):
        check_feature_shape(path, np.lib.format.read_array_header_1_0(file)[0])
    file.seek(0)


def _tensors(path: Path) -> FeatureFile:
    import safetensors

    try:
        with safetensors.safe_open(path, "numpy") as file:
            only = _only_array(path, file.keys())
            check_feature_shape(path, file.get_slice(only).get_shape())
            return _with_others(file.get_tensor(only), set(file.keys()) - {only}, file.get_tensor)
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:
        raise ValueError(error) from error


def _with_others(features: np.ndarray, others: set[str], read: Callable) -> FeatureFile:
    """A file's other arrays count as names, if they have one value for each row."""
    names = {}
    for title in sorted(others):
        with contextlib.suppress(ValueError, TypeError):  # Pickled objects are never opened.
            if (array := np.squeeze(read(title))).shape == features.shape[:1]:
                names[title] = array.astype(str).tolist()
        if title not in names:
            note(f"The feature file's array {title!r} was neither read nor attacked.")
    return FeatureFile(features, None, names)
