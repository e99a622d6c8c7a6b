"""Finds the images and the labels behind what the user gave as data."""

import contextlib
import dataclasses
import gzip
import re
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from jaxpriv._labelled import TRAIN
from jaxpriv._progress import note
from jaxpriv.data import _celeba as celeba
from jaxpriv.data._cells import File, refuse_web_page
from jaxpriv.data._images import ImageSet, list_files, note_other_files, open_zip
from jaxpriv.data._labels import split_column
from jaxpriv.data._names import SPLIT_WORDS
from jaxpriv.data._tables import Table, fold, read_table
from jaxpriv.errors import JaxprivError

_METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet")


def class_folders(images: ImageSet) -> Table:
    """``CLASS/...`` or ``SPLIT/CLASS/...``, below any folders that hold everything."""
    folders = [name.split("/")[:-1] for name in images.names]
    depth = 0
    while len({tuple(parts[: depth + 1]) for parts in folders}) == 1 and folders[0][depth:]:
        depth += 1
    columns = {}
    if all(parts[depth].lower() in SPLIT_WORDS for parts in folders if parts[depth:]):
        columns["split"] = depth
    columns["label"] = level = depth + len(columns)
    for name, parts in zip(images.names, folders, strict=True):
        if len(parts) <= level:
            raise JaxprivError(
                f"{images.origin}: {name} is in no folder that names its class. Give a table with "
                "`labels`, or put each image in a folder named for its class. A CelebA download "
                f"needs its {celeba.ATTRIBUTES[0]}."
            )
    _refuse_splits_as_classes(images.origin, {tuple(parts[level:]) for parts in folders})
    values = {title: [parts[place] for parts in folders] for title, place in columns.items()}
    if "split" in values:
        _compare_classes(images.origin, set(zip(values["split"], values["label"], strict=True)))
    return Table.of(images.origin, values)


def _refuse_splits_as_classes(origin: str, folders: set[tuple[str, ...]]) -> None:
    """As where one folder holds several data sets, or a further folder lies beside the splits."""
    for parts in sorted(folders):
        # A lone "train" may be the vehicle, and "valid" a verdict.
        held_out = [part for part in parts if SPLIT_WORDS.get(_last_word(part), TRAIN) != TRAIN]
        if held_out and any(SPLIT_WORDS.get(_last_word(p)) == TRAIN for f in folders for p in f):
            raise JaxprivError(
                f"{origin}: {parts[0]!r} would be a class, but {'/'.join(parts)} looks like a "
                "split. Give one data set, laid out as train/CLASS and test/CLASS with no other "
                "folder beside them, or give a table with `labels`."
            )


def _last_word(folder: str) -> str:
    return fold(folder).replace("-", "_").rpartition("_")[2]


def _compare_classes(origin: str, pairs: set[tuple[str, str]]) -> None:
    trained = {fold(label) for split, label in pairs if SPLIT_WORDS[split.lower()] == TRAIN}
    for split, label in sorted(pairs):
        if trained and fold(label) not in trained:
            raise JaxprivError(
                f"{origin}: {split}/{label} is no class of the training folder. Give the splits "
                "the same classes, or move images without labels away."
            )
    for split in sorted({split for split, _ in pairs}):
        if lacking := trained - {fold(label) for part, label in pairs if part == split}:
            note(f"The folder {split!r} lacks {len(lacking):,} of the {len(trained):,} classes.")


def read_metadata(root: File, wanted: Sequence[str], files: ImageSet) -> Table | None:
    """Hugging Face's tables, one for all or one in each split, unless class folders suffice."""
    places = {"": root} | {
        f"{each.name}/": each for each in root.iterdir() if each.name.lower() in SPLIT_WORDS
    }
    found = {
        prefix: file
        for prefix, place in sorted(places.items())
        for file in (place / name for name in reversed(_METADATA))
        if file.exists()
    }
    if not found:
        return None
    if set(map(fold, wanted)) <= {"label"}:
        with contextlib.suppress(JaxprivError):
            class_folders(files.take([i for i, n in enumerate(files.names) if files.is_image(n)]))
            note("Took the labels from the folders' names, and not from the metadata file.")
            return None
    note("Took the labels from the metadata beside the images.")
    if "" in found:
        return read_table(found[""], wanted)
    tables = [_of_split(read_table(file, wanted), prefix) for prefix, file in found.items()]
    titles = [title for title in tables[0].header if all(title in each.header for each in tables)]
    cells = np.vstack([np.column_stack([each.values(t) for t in titles]) for each in tables])
    lines = np.concatenate([each.lines for each in tables])
    return Table(f"The metadata in {root}", tuple(titles), cells, lines)


def _of_split(table: Table, prefix: str) -> Table:
    """With paths that start above the split's folder, which it also names."""
    names = table.values("file_name")
    names[:] = [str(PurePosixPath(prefix, name)) for name in names]
    if split_column(table) is not None:
        return table
    return table.with_column("split", np.full(len(table), prefix[:-1], object))


@dataclasses.dataclass(frozen=True)
class Source:
    """Images in order of name, and the table whose row ``i`` describes image ``i``."""

    images: ImageSet
    table: Table
    shape: tuple[int | None, ...] = (None, None, 3)
    are_faces: bool = False  # CelebA's, which a mirror leaves their labels.
    pixels: np.ndarray | None = None  # Of a source that is stored as an array.


def digits() -> Source:
    """scikit-learn's 1,797 digits, with their 17 grey levels spread over 0 to 255."""
    from sklearn.datasets import load_digits

    data = load_digits()
    digit = data.target
    columns = {"digit": digit, "odd": digit % 2, "five_or_more": (digit >= 5).astype(int)}
    return _of_array("digits", np.round(data.images * (255 / 16)).astype(np.uint8), columns)


def local_source(path: Path, labels: Path | None, wanted: Sequence[str]) -> Source:
    """A CelebA or MNIST download, images with a table, or folders named by class."""
    if labels is None and path.is_dir() and (source := _idx_download(path)) is not None:
        return source
    if path.is_file() and path.suffix.lower() != ".zip":
        raise JaxprivError(f"{path} is neither a folder nor a zip of images.")
    root = path if path.is_dir() else zipfile.Path(open_zip(path))
    attributes = celeba.find(root, celeba.ATTRIBUTES)
    if attributes is None and path.name in celeba.IMAGES:
        download = path.parent.parent if path.parent.name in ("Img", path.name) else path.parent
        attributes = celeba.find(download, celeba.ATTRIBUTES)
    files = list_files(path)
    are_faces = attributes is not None or path.name in celeba.IMAGES
    file = Path(labels) if labels else attributes
    table = read_metadata(root, wanted, files) if file is None else read_table(file, wanted)
    if table is None:
        images = files.without_other_files()
        return Source(images, class_folders(images), are_faces=are_faces)
    listed, column = files.listed_in(table, wanted)
    for beside in filter(None, (file, attributes)):
        table = celeba.complete(table, beside, column)
    rows = np.array(
        sorted(table.without_repeats(listed.names, column), key=listed.names.__getitem__)
    )
    if repeated := len(table) - len(rows):
        note(f"Left out {repeated:,} rows of the table that repeat an earlier one.")
    unlisted = sorted(set(files.names) - set(listed.names))
    if images_left := list(filter(files.is_image, unlisted)):
        text = f"Left out {len(images_left):,} images that have no row in the table."
        note(text, example=f"The first is {images_left[0]!r}.")
    note_other_files([name for name in unlisted if not files.is_image(name)])
    are_faces |= celeba.describes_faces(table)
    return Source(listed.take(rows), table.take(rows), are_faces=are_faces)


def _of_array(origin: str, pixels: np.ndarray, columns: dict[str, np.ndarray]) -> Source:
    pixels = pixels[..., None]
    rows, stamp = range(len(pixels)), str(zlib.crc32(pixels.data))
    names = [f"{row:0{len(str(len(rows)))}}" for row in rows]
    images = ImageSet(origin, names, rows, pixels.__getitem__, lambda _: stamp)
    return Source(images, Table.of(origin, columns), pixels.shape[1:], pixels=pixels)


def _idx_download(folder: Path) -> Source | None:
    """MNIST's four files, and those of its look-alikes, packed or not."""
    pattern = re.compile(r"(train|t10k|test)-(images|labels)[-.]idx\d-ubyte(\.gz)?$")
    found = [
        (match, file)
        for place in (folder / "raw", folder)
        for file in sorted(place.glob("*idx?-ubyte*"))
        if (match := pattern.search(file.name)) and file.is_file()
    ]
    if not found:
        return None
    if len(sets := sorted({f"{file.name[: match.start()]}*" for match, file in found})) > 1:
        raise JaxprivError(
            f"{folder} holds several data sets: {', '.join(sets)}. Put one in a folder of its own."
        )
    files = {("train" if match[1] == "train" else "test", match[2]): file for match, file in found}
    pixels, labels, split = [], [], []
    for part in ("train", "test"):
        for kind in ("images", "labels"):
            if (part, kind) not in files:
                raise JaxprivError(f"{folder} has IDX files, but not the {part} {kind}.")
        pixels.append(_read_idx(files[part, "images"], axes=3))
        labels.append(_read_idx(files[part, "labels"], axes=1))
        if len(pixels[-1]) != len(labels[-1]) or pixels[-1].shape[1:] != pixels[0].shape[1:]:
            raise JaxprivError(
                f"{folder}: the {part} images, of shape {pixels[-1].shape}, do not belong with the "
                f"{len(labels[-1]):,} {part} labels or with the other images."
            )
        split += [part] * len(labels[-1])
    columns = {"label": np.concatenate(labels), "split": np.array(split)}
    return _of_array(str(folder.resolve()), np.concatenate(pixels), columns)


def _read_idx(path: Path, axes: int) -> np.ndarray:
    refuse_web_page(path)
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            if file.read(4) != bytes([0, 0, 8, axes]):
                raise ValueError("it does not start as such a file does")
            shape = np.frombuffer(file.read(4 * axes), ">u4").tolist()
            return np.frombuffer(file.read(), np.uint8).reshape(shape)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise JaxprivError(f"{path} is not a whole IDX file of bytes: {error}.") from error
