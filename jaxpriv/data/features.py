"""Feature files: one row of numbers per image. Nothing is ever unpickled."""

import contextlib
import itertools
import zipfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

import ml_dtypes
import numpy as np

from jaxpriv.data.names import is_image_name
from jaxpriv.data.numbers import AMBIGUITY, NumberReader, is_number
from jaxpriv.data.rows import Row, read_rows, refuse_web_page
from jaxpriv.errors import JaxprivError

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx")
FEATURE_SUFFIXES = (".npy", ".npz", ".safetensors", ".parquet", *_TABLE_SUFFIXES)

_KEY_TITLES = {"", "unnamed: 0", "index", "id", "row", "file", "filename", "file_name", "image_id"}

Keys = dict[str, list[str]]


def read_features(path: str | Path) -> np.ndarray:
    """Finite features of shape ``(n, d)``, as float32, or float64 where float32 would round.

    Further axes are flattened. A column of row numbers or file names is not a feature.
    """
    return read_keyed_features(path)[0]


def read_keyed_features(path: str | Path) -> tuple[np.ndarray, Keys]:
    """The features, and the columns of row numbers or file names beside them, by title."""
    path = Path(path)
    suffix = path.suffix.lower()
    if not path.is_file():
        raise JaxprivError(f"{path} is {'a folder, not a file' if path.is_dir() else 'missing'}.")
    if suffix not in FEATURE_SUFFIXES:
        raise JaxprivError(
            f"{path}: features must be one of {', '.join(FEATURE_SUFFIXES)}. Pickles, such as "
            ".pt and .pkl files, can run code and are never opened: use numpy.save."
        )
    readers = {".npy": _numpy, ".npz": _numpy, ".safetensors": _tensors, ".parquet": _parquet}
    try:
        refuse_web_page(path)
        array, keys = readers.get(suffix, _table)(path)
    except JaxprivError:
        raise
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        pickled = "pickle" in str(error) or "Python objects" in str(error)
        reason = "it is damaged or holds pickled objects, which are never opened"
        raise JaxprivError(f"{path} cannot be read: {reason if pickled else error}.") from error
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
    return features, keys


def _only_array(path: Path, names: Iterable[str]) -> str:
    """The file's one array, or the one that is called features."""
    names = list(names)
    called = [name for name in names if name.lower() in ("features", "embeddings", "templates")]
    if len(fitting := called or names) != 1:
        raise JaxprivError(f"{path} holds the arrays {names}. Save one, or call one 'features'.")
    return fitting[0]


def _numpy(path: Path) -> tuple[np.ndarray, Keys]:
    with path.open("rb") as file:
        loaded = np.load(file, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded, {}
        array = np.asarray(loaded[only := _only_array(path, loaded.files)])
        return array, _beside(array, set(loaded.files) - {only}, loaded.__getitem__)


def _beside(features: np.ndarray, names: set[str], read: Callable[[str], np.ndarray]) -> Keys:
    """A file's other arrays. Those that are not one value for each row have no cells."""
    keys: Keys = {name: [] for name in sorted(names)}
    for name in keys:
        with contextlib.suppress(ValueError, TypeError):  # Pickled objects are never opened.
            if (array := np.squeeze(read(name))).shape == features.shape[:1]:
                keys[name] = list(map(str, array))
    return keys


def _tensors(path: Path) -> tuple[np.ndarray, Keys]:
    import safetensors

    try:
        with safetensors.safe_open(path, "numpy") as file:
            array = file.get_tensor(only := _only_array(path, file.keys()))
            keys = _beside(array, set(file.keys()) - {only}, file.get_tensor)
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:
        raise ValueError(error) from error
    return array, keys


def _parquet(path: Path) -> tuple[np.ndarray, Keys]:
    import pandas as pd

    frame, blocks = pd.read_parquet(path), []
    keys = {str(frame.index.name or ""): list(map(str, frame.index))}
    if frame.index.name is None and frame.index.equals(pd.RangeIndex(len(frame))):
        keys = {}  # pandas makes this index up, for a file that has none.
    for title, column in frame.items():
        first = column.iloc[0] if len(column) else 0
        if isinstance(first, np.ndarray):
            if len({np.shape(cell) for cell in column}) > 1:
                raise JaxprivError(f"{path}: the rows of {title!r} differ in length.")
            blocks.append(np.stack(column.to_list()))
        elif _is_key(str(title), str(first)):
            keys[str(title)] = [str(cell).strip() for cell in column]
        elif pd.api.types.is_numeric_dtype(column):
            blocks.append(column.to_numpy(getattr(column.dtype, "numpy_dtype", None)))
        else:
            raise JaxprivError(f"{path}: {title!r} holds {first!r}; features must be numbers.")
    return np.column_stack(blocks), keys


def _is_key(title: str, cell: str) -> bool:
    return title.strip().lower() in _KEY_TITLES or is_image_name(cell.strip())


def _table(path: Path) -> tuple[np.ndarray, Keys]:
    rows = read_rows(path)
    top = list(itertools.islice(rows, 50))
    start, header = _first_data_row(path, top)
    sample = [cells for _, cells in top[start:]]
    used = {i for cells in sample for i, cell in enumerate(cells) if cell.strip()}
    if header is None:
        # Empty columns at either side are a margin.
        left, width = min(used), max(used) + 1
        header = ["feature"] * width
    else:
        left, width = 0, max(i for i, title in enumerate(header) if title.strip()) + 1
        if all("".join(cells[width:]).strip() for cells in sample):
            header, width = ["", *header], width + 1  # R gives the row names no title.
    first = sample[0] + [""] * width
    keep = [i for i in range(left, width) if not _is_key(header[i], first[i])]
    keys: dict[int, list[str]] = {i: [] for i in sorted(set(range(left, width)) - set(keep))}
    features, reader = [], NumberReader()
    for line, row in itertools.chain(top[start:], rows):
        if len(row) < width or "".join(row[:left] + row[width:]).strip():
            raise JaxprivError(f"{path}, line {line} has {len(row)} values, not {width - left}.")
        for index, cells in keys.items():
            cells.append(row[index].strip())
        values = [row[index] for index in keep]
        try:
            features.append(np.array(values, np.float64))
        except ValueError:
            numbers = [reader.read(value, line) for value in values]
            if None in numbers:
                index = keep[numbers.index(None)]
                raise JaxprivError(
                    f"{path}, line {line}, column {index + 1} is {row[index]!r}, not a number."
                ) from None
            features.append(np.array(numbers))
    if doubt := reader.ambiguous():
        raise JaxprivError(f"{path}, line {doubt[0]} has {doubt[1]!r}, {AMBIGUITY}")
    return np.stack(features), {header[index].strip(): cells for index, cells in keys.items()}


def _first_data_row(path: Path, top: list[Row]) -> tuple[int, list[str] | None]:
    """Where the numbers start, and the header above them, if there is one."""
    filled = [[cell.strip() for cell in cells if cell.strip()] for _, cells in top]
    widest = max(map(len, filled), default=0)
    header = None
    for index, cells in enumerate(filled):
        numbers = sum(is_number(cell) or cell.lower() in ("nan", "inf", "-inf") for cell in cells)
        if not numbers and len(cells) == 1 < widest - 1:
            continue  # A title.
        # pandas titles its columns 0, 1, 2 and so on. Few whole numbers might do that by chance.
        counts = header is None and cells[-numbers:] == list(map(str, range(numbers)))
        fractions = any(not cell.isdecimal() for row in filled[index + 1 :] for cell in row[-1:])
        is_header = counts and (numbers > 7 or (len(top[index][1]) > 1 and fractions))
        is_title = not is_number(cells[0]) and not is_image_name(cells[0]) and len(cells) < widest
        if numbers >= len(cells) / 2 and not is_header and not is_title:
            return index, header
        header = top[index][1] if is_header or len(cells) >= widest - 1 else None
    raise JaxprivError(f"{path} has no rows of numbers.")
