"""Feature files: one row of numbers per image. Nothing is ever unpickled."""

import contextlib
import zipfile
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import IO

import ml_dtypes
import numpy as np

from jaxpriv.data.feature_tables import (
    FeatureFile,
    MayName,
    check_feature_shape,
    read_parquet_features,
    read_text_features,
)
from jaxpriv.data.rows import refuse_web_page
from jaxpriv.errors import JaxprivError
from jaxpriv.notes import note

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
