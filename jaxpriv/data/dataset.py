"""Images or features from any source, with their labels."""

import contextlib
import dataclasses
import gc
import hashlib
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxpriv._labelled import Column
from jaxpriv._progress import Progress, collect_notes, note
from jaxpriv.data import _celeba as celeba
from jaxpriv.data import _sources as sources
from jaxpriv.data import _templates as templates
from jaxpriv.data._decoding import Decoded, Hosts, decode_cached
from jaxpriv.data._joining import join_rows, refuse_other_order
from jaxpriv.data._labels import (
    Labels,
    check_split,
    is_test_drawn,
    other_columns,
    select_labels,
    split_rows,
)
from jaxpriv.data._names import is_image_name
from jaxpriv.data._pixels import Preparation
from jaxpriv.data._tables import plain_title, read_table
from jaxpriv.data._tfds import as_url, mirror, named_folder, prepared_folder, tfds_source
from jaxpriv.data.features import FeatureFile, read_feature_file
from jaxpriv.errors import JaxprivError


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Images and what is known about each, in order of name.

    Attributes:
        images: uint8 ``(n, size, size, channels)``, mapped from the cache and read on use.
        names: Each image's file, or its place in a dataset that has no files.
        columns: The labels, under the names by which they were asked for.
        groups: A number for each image's person, if people are known.
        split: 0 for training, 1 for validation and 2 for test.
        preparation: How a further file becomes pixels like these.
        fingerprint: A digest of pixels, labels, people and split, wherever they are stored.
        notes: What was left out or chosen, to be shown to the user.
        test_is_drawn: Whether the source states no test rows.
        are_faces: Whether these are CelebA's images, which a mirror leaves their labels.
        others: The cells of the table's other columns.
    """

    images: np.ndarray
    names: Sequence[str]
    columns: dict[str, Column]
    groups: np.ndarray | None
    split: np.ndarray
    preparation: Preparation
    fingerprint: str
    notes: tuple[str, ...]
    test_is_drawn: bool = False
    are_faces: bool = False
    others: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """A table's many lists would set off full collections, which take a quarter of its reading."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def open_source(
    data: str | Path | None,
    labels: Path | None = None,
    wanted: Sequence[str] = (),
    progress: Progress | None = None,
) -> sources.Source:
    """Lists the images and reads the labels. A local path wins over a name."""
    if data is None and labels is not None:
        raise JaxprivError("`labels` needs what it describes: pass `data` or `features`.")
    name = "digits" if data is None else str(data)
    path = Path(name).expanduser()
    url = as_url(name)
    local = data is not None and url is None and path.exists()
    folder = prepared_folder(path) if local and path.is_dir() else None
    if local and folder is None:
        return sources.local_source(path, labels, wanted)
    if labels is not None:
        raise JaxprivError(
            f"{name} is {'a TFDS dataset' if folder else 'missing'}: "
            "with `labels`, the data must be a folder or zip of images."
        )
    if folder is None and name == "digits":
        return sources.digits()
    folder = folder or (mirror(url, progress) if url else named_folder(name))
    return tfds_source(folder, progress)


def load_dataset(
    data: str | Path | None = None,
    *,
    labels: Path | None = None,
    columns: Sequence[str] = (),
    continuous: Sequence[str] = (),
    group: str | None = None,
    size: int | None = None,
    seed: int = 0,
    skip_bad: bool = False,
    progress: Progress | None = None,
    hosts: Hosts | None = None,
) -> Dataset:
    """Reads, checks, splits and decodes a dataset.

    Args:
        data: A folder or zip of images, a CelebA or MNIST download, or a TFDS name or directory.
            None or ``"digits"`` is scikit-learn's digits.
        labels: A table whose first column names the files.
        columns: The columns to read as classes. ``age:4bins`` and ``age:18,65`` bin a number.
        continuous: Those of them that may be continuous, and are then binned.
        group: The column that tells people apart. CelebA's identities load by themselves.
        size: Pixels a side. By default 64, or less for a dataset of smaller images.
        seed: Draws the parts of the split that the data does not state.
        skip_bad: Leave out and count unreadable files, instead of stopping with a list of them.
        progress: Called with a task's name, how much is done and the total.
        hosts: Those that make this call too, and share the decoding.
    """
    with collect_notes() as notes:
        source = open_source(data, labels, columns, progress)
        preparation = Preparation.suited_to(source.shape, size)
        chosen = select_labels(source.table, columns, group, continuous)
        check_split(chosen)  # Before the wait for decoding.
        decoded = decode_source(source, chosen.rows, preparation, skip_bad, progress, hosts)
        chosen = chosen.take(decoded.rows)
        split = split_rows(chosen, seed)
    return Dataset(
        images=decoded.pixels,
        names=decoded.names,
        columns=chosen.columns,
        groups=chosen.groups,
        split=split,
        preparation=preparation,
        fingerprint=_fingerprint(decoded, chosen, split),
        notes=tuple(notes),
        test_is_drawn=is_test_drawn(chosen.table),
        are_faces=source.are_faces,
        others=other_columns(chosen.table, [*columns, group]),
    )


def decode_source(
    source: sources.Source,
    rows: np.ndarray,
    preparation: Preparation,
    skip_bad: bool,
    progress: Progress | None,
    hosts: Hosts | None = None,
) -> Decoded:
    """The pixels of some of its rows."""
    images = source.images.take(rows)
    if source.pixels is None or source.shape != preparation.shape:
        return decode_cached(images, preparation, skip_bad=skip_bad, progress=progress, hosts=hosts)
    pixels = source.pixels[rows]
    return Decoded(pixels, list(images.names), np.arange(len(rows)), zlib.crc32(pixels.data))


def _fingerprint(decoded: Decoded, labels: Labels, split: np.ndarray) -> str:
    digest = hashlib.sha256(repr((decoded.pixels.shape, decoded.checksum)).encode())
    codes = [column.codes for column in labels.columns.values()]
    for array in (split, *codes, *([] if labels.groups is None else [labels.groups])):
        digest.update(array.astype("<i4").tobytes())
    return digest.hexdigest()[:16]


class LabelledFeatures(NamedTuple):
    """All the features, and the labels of their usable rows.

    Attributes:
        images: The image behind each row, if the features say.
        in_step: True if each row is known to have its own labels. None if that is the user's word,
            and False if these may be templates that `encode` shuffled.
    """

    file: FeatureFile
    labels: Labels
    images: list[str] | None
    in_step: bool | None


def read_labelled_features(
    features: Path,
    labels: Path,
    columns: Sequence[str],
    group: str | None,
    continuous: Sequence[str] = (),
    declared: Sequence[str] | None = None,
) -> LabelledFeatures:
    """Joins them directly, or through the record that `encode` left beside templates."""
    table = read_table(labels, columns)
    table = celeba.complete(table, labels, table.likeliest_files())
    titles = set(map(plain_title, table.header))
    file = read_feature_file(features, lambda title: plain_title(title) in titles)
    order = templates.read_order(features, file.values)
    are_shuffled = templates.are_marked_as_shuffled(features)
    if order is None and are_shuffled:
        raise JaxprivError(
            f"{features} holds templates in a secret order, so no table describes them row by "
            f"row. Put the {templates.order_file(features).name} that encode wrote beside them."
        )
    count, wanted = len(file.values), [*columns, *filter(None, [group])]
    if order is None:
        names, is_checked = file.names, False
        rows, by_name = join_rows(table, count, names, wanted)
        if not by_name and file.titles:
            refuse_other_order(table, file.values, file.titles)
    else:
        note("The templates' record says which image or row of features lies behind each.")
        names, is_checked = order.names, order.is_checked
        behind = np.arange(count) if order.rows is None else order.rows
        rows, by_name = join_rows(table, count, order.take(np.argsort(behind)).names, wanted)
        rows, by_name = rows[behind], by_name and is_checked
    in_step = True if by_name else None
    if not (by_name or is_checked) and (are_shuffled or templates.form_of(file.values)):
        in_step = False
    images = next((cells for cells in names.values() if is_image_name(cells[0])), None)
    return LabelledFeatures(
        file, select_labels(table.take(rows), columns, group, continuous, declared), images, in_step
    )
