"""Writing any source as a TFDS dataset, so that every host of a pod reads one format."""

import io
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxpriv._labelled import TRAIN
from jaxpriv._progress import Progress, collect_notes
from jaxpriv.data import _celeba as celeba
from jaxpriv.data._decoding import decode_blocks, report_bad
from jaxpriv.data._labels import SPLIT_NAMES, split_column, stated_split
from jaxpriv.data._names import is_image_name
from jaxpriv.data._pixels import Preparation, Stored, as_image
from jaxpriv.data._sources import Source
from jaxpriv.data._tfds import INFO, NAME_KEY, as_url, import_tfds, remote
from jaxpriv.data.dataset import open_source
from jaxpriv.errors import JaxprivError

_SHARD_ROWS = 20_000


class Prepared(NamedTuple):
    """How many images each split has, the columns of labels, and what was left out."""

    splits: dict[str, int]
    columns: tuple[str, ...]
    notes: tuple[str, ...]


def prepare(
    data: str | Path,
    out: str | Path,
    *,
    labels: Path | None = None,
    skip_bad: bool = False,
    progress: Progress | None = None,
) -> Prepared:
    """Writes images, unchanged, and all their labels as a TFDS dataset of ArrayRecord files.

    Args:
        data: Anything that ``load_dataset`` takes.
        out: A new or empty folder, local or ``gs://``. It holds a dataset only once that is whole.
        labels: A table whose first column names the files.
        skip_bad: Leave out and count unreadable files, instead of stopping with a list of them.
        progress: Called with a task's name, how much is done and the total.
    """
    url, folder = as_url(out), Path(out).expanduser().absolute()
    if url is None:
        in_use = folder.exists() and (folder.is_file() or any(folder.iterdir()))
    else:
        with remote(url) as (storage, root):
            in_use = bool(storage.find(root))
    if in_use:
        raise JaxprivError(f"{url or out} is not empty. Give a new folder, or delete that one.")
    import_tfds()  # Before the wait for the images.
    with collect_notes() as notes:
        source = open_source(data, labels, progress=progress)
        split = stated_split(source.table)
        split = np.full(len(source.table), TRAIN) if split is None else split
        bad: dict[int, str] = {}
        for rows, _, newly_bad in decode_blocks(source.images, Preparation(size=1)):
            bad |= newly_bad
            if progress is not None:
                progress("Checking images", rows.stop, len(source.images))
        report_bad(source.images, bad, skip_bad)
    kept = {row: SPLIT_NAMES[part] for row, part in enumerate(split) if row not in bad}
    if url is None:
        folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=None if url else folder.parent) as scratch:
        draft = Path(scratch, "dataset")
        columns = _write(source, kept, draft, progress)
        if url is None:
            draft.replace(folder)
        else:
            with remote(url) as (storage, root):
                for file in sorted(draft.iterdir(), key=lambda f: f.name == INFO):
                    storage.put_file(str(file), f"{root}/{file.name}")
    parts = list(kept.values())
    return Prepared({n: parts.count(n) for n in SPLIT_NAMES if n in parts}, columns, tuple(notes))


def _write(
    source: Source, split_of: dict[int, str], folder: Path, progress: Progress | None
) -> tuple[str, ...]:
    tfds = import_tfds()
    table = source.table
    stated = split_column(table)
    columns = {
        # Under a parent, a column keeps its name for look-up and cannot collide with the image.
        f"table/{title}" if title in ("image", NAME_KEY) else title: table.values(title)
        for title in table.header
        if title and not (stated and table.find(title) == table.find(stated))
        if not is_image_name(table.values(title)[0])
    }
    features = {name: tfds.features.Text() for name in (NAME_KEY, *columns)}
    features["image"] = tfds.features.Image(shape=source.shape)
    folder.mkdir()
    name = f"{celeba.TFDS_NAME}_images" if source.are_faces else "images"
    identity = tfds.core.DatasetIdentity(name, tfds.core.Version("1.0.0"), str(folder), "")
    info = tfds.core.DatasetInfo(builder=identity, features=tfds.features.FeaturesDict(features))
    writer = tfds.core.SequentialWriter(info, _SHARD_ROWS, file_format="array_record")
    images, done = source.images, itertools.count(1)

    def examples(split: str) -> Iterator[dict[str, Any]]:
        for row in (row for row, part in split_of.items() if part == split):
            image = _encoded(images.fetch(images.keys[row]))
            cells = {name: values[row] for name, values in columns.items()}
            yield cells | {NAME_KEY: images.names[row], "image": image}
            if progress is not None:
                progress("Writing the dataset", next(done), len(split_of))

    splits = sorted(set(split_of.values()))
    writer.initialize_splits(splits)
    writer.add_examples({split: examples(split) for split in splits})
    writer.close_all()
    return tuple(columns)


def _encoded(stored: Stored) -> bytes:
    if isinstance(stored, np.ndarray):
        file = io.BytesIO()
        as_image(stored).save(file, "PNG")
        return file.getvalue()
    return stored if isinstance(stored, bytes) else stored.read_bytes()
