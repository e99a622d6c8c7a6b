"""CelebA as the official site, Kaggle and torchvision lay it out."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxpriv.data._cells import File
from jaxpriv.data._joining import rows_by_name
from jaxpriv.data._tables import Table, read_table

ATTRIBUTES = ("list_attr_celeba.txt", "list_attr_celeba.csv")
IMAGES = ("img_align_celeba.zip", "img_align_celeba", "img_align_celeba_png")
TFDS_NAME = "celeb_a"

_IDENTITY = "identity/Identity_No"  # As in TFDS.
_ITS_OWN = ("5_o_Clock_Shadow", "Wearing_Necktie")
_BESIDE_ATTRIBUTES = {
    _IDENTITY: ("identity_CelebA.txt", "identity_CelebA.csv"),
    "partition": ("list_eval_partition.txt", "list_eval_partition.csv"),
}


def find(root: File, names: tuple[str, ...]) -> File | None:
    """The first of the names that a download has, in any of its usual folders."""

    def places() -> Iterator[File]:
        for name in names:
            yield root / name
            yield from (root / folder / name for folder in ("Anno", "Eval", "Img", "celeba"))

    return next((place for place in places() if place.exists() or place.is_dir()), None)


def complete(table: Table, file: File, names: int) -> Table:
    """Adds the identities and the partition that lie beside CelebA's table of attributes.

    ``names`` is the column that names the images.
    """
    if file.name not in ATTRIBUTES:
        return table
    folder: Any = file.parent  # Of the same kind as the file, which the type stubs do not say.
    root = folder.parent if folder.name == "Anno" else folder
    for column, files in _BESIDE_ATTRIBUTES.items():
        if (path := find(root, files)) is not None and table.find(column) is None:
            extra = read_table(path, titles=("file", column))
            rows = rows_by_name(extra, extra.likeliest_files(), table.cells[:, names].tolist())
            table = table.with_column(column, extra.cells[rows, -1])
    return table


def describes_faces(table: Table) -> bool:
    """Whether the table has columns that only CelebA has."""
    return _IDENTITY in table.header or all(table.find(name) is not None for name in _ITS_OWN)


def people_column(table: Table, group: str | None) -> str | None:
    """The column that was asked for or else, if the table has them, CelebA's identities."""
    unnamed = group is None or (group.lower() == "identity" and table.find(group) is None)
    return _IDENTITY if unnamed and _IDENTITY in table.header else group


def images_within(folder: Path) -> Path:
    """Where a download keeps its aligned faces; for any other folder, the folder."""
    found = find(folder, IMAGES)
    return found if isinstance(found, Path) else folder
