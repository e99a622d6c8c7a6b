"""A prepared TFDS dataset as images and a table, with its nested features as columns."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jaxpriv.data import celeba
from jaxpriv.data.cache import digest
from jaxpriv.data.images import ImageSet
from jaxpriv.data.names import SPLIT_WORDS
from jaxpriv.data.preparation import Stored
from jaxpriv.data.sources import Source
from jaxpriv.data.tables import Table
from jaxpriv.data.tfds_files import image_key, leaves, open_records
from jaxpriv.errors import JaxprivError
from jaxpriv.notes import note
from jaxpriv.progress import Progress

NAME_KEY = "file_name"


def tfds_source(folder: Path, progress: Progress | None = None) -> Source:
    """Reads every label of the dataset in a folder. Its images are read on use."""
    try:
        return _read(folder.resolve(), progress)
    except JaxprivError:
        raise
    except Exception as error:  # TFDS, protobuf and ArrayRecord share no class of error.
        raise JaxprivError(f"{folder} is not a whole TFDS dataset: {error}") from error


def _read(folder: Path, progress: Progress | None) -> Source:
    import tensorflow_datasets as tfds
    from tensorflow_datasets.proto import tf_example_pb2

    builder = tfds.builder_from_directory(folder)
    features = leaves(builder.info.features)
    picture = image_key(str(folder), builder.info.features)
    readers = {
        name: _text_reader(feature)
        for name, feature in features.items()
        if isinstance(feature, tfds.features.Tensor) and feature.shape == () and name != "split"
    }
    stored = sorted(name for name, split in builder.info.splits.items() if split.num_examples)
    known = [name for name in stored if name.lower() in SPLIT_WORDS]
    records = {name: open_records(builder, name) for name in known or stored}
    keys = [(split, index) for split in records for index in range(len(records[split]))]

    def parse(key: tuple[str, int]) -> Any:
        return tf_example_pb2.Example.FromString(records[key[0]][key[1]]).features.feature

    cells = np.empty((len(keys), len(readers)), object)
    for row, key in enumerate(keys):
        example = parse(key)
        cells[row] = [sys.intern(read(example[name])) for name, read in readers.items()]
        if progress is not None and (row % 1000 == 0 or row + 1 == len(keys)):
            progress("Reading labels", row + 1, len(keys))
    table = Table(str(folder), tuple(readers), cells, np.arange(1, len(keys) + 1), "record")
    if len(known) > 1:
        table = table.with_column("split", np.array([split for split, _ in keys], object))
    if NAME_KEY in readers:
        names = table.values(NAME_KEY).tolist()
    else:
        names = [f"{split}/{index:09}" for split, index in keys]

    def fetch(key: tuple[str, int]) -> Stored:
        if isinstance(features[picture], tfds.features.Image):
            # The file's own bytes, so that it decodes as it would from a folder.
            return parse(key)[picture].bytes_list.value[0]
        example = builder.info.features.deserialize_example_np(records[key[0]][key[1]])
        return tfds.core.utils.flatten_nest_dict(example)[picture]

    stamp = digest((f.name, f.stat().st_size, f.stat().st_ctime_ns) for f in _shards(folder))
    images = ImageSet(str(folder), names, keys, fetch, lambda _: stamp)
    order = np.array(sorted(range(len(names)), key=names.__getitem__))
    for name in sorted(set(stored) - set(records)):
        note(f"Left out the split {name!r}, of {builder.info.splits[name].num_examples:,} images.")
    are_faces = builder.name.startswith(celeba.TFDS_NAME) or celeba.describes_faces(table)
    return Source(images.take(order), table.take(order), features[picture].shape, are_faces)


def _shards(folder: Path) -> list[Path]:
    return sorted(folder.glob("*-*"))


def _text_reader(feature: Any) -> Callable[[Any], str]:
    """A function from a scalar feature in a record to its cell in the table."""
    import tensorflow_datasets as tfds

    if isinstance(feature, tfds.features.ClassLabel):
        classes = dict(enumerate(feature.names if feature.num_classes else ()))
        classes[-1] = ""  # How TFDS marks a withheld label.
        return lambda field: classes.get(code := field.int64_list.value[0], str(code))
    kind = np.dtype(feature.np_dtype).kind
    if kind == "b":
        return lambda field: str(bool(field.int64_list.value[0]))
    if kind in "iu":
        return lambda field: str(field.int64_list.value[0])
    if kind == "f":
        return lambda field: str(np.float32(field.float_list.value[0]))
    return lambda field: field.bytes_list.value[0].decode(errors="replace")
