"""Labels that a folder of images holds itself: in its folders' names, or in a metadata file."""

import contextlib
from collections.abc import Sequence
from pathlib import PurePosixPath

import numpy as np

from jaxpriv.data import celeba
from jaxpriv.data.images import ImageSet
from jaxpriv.data.names import SPLIT_WORDS
from jaxpriv.data.rows import File
from jaxpriv.data.splits import TRAIN, split_column
from jaxpriv.data.tables import Table, read_table
from jaxpriv.data.titles import fold
from jaxpriv.errors import JaxprivError
from jaxpriv.notes import note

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
                "--labels, or put each image in a folder named for its class. A CelebA download "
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
                "folder beside them, or give a table with --labels."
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
