"""Finds a prepared TFDS dataset, and reads it as images and a table."""

import contextlib
import difflib
import importlib.util
import re
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from jaxpriv._progress import Progress, note
from jaxpriv.data import _celeba as celeba
from jaxpriv.data._decoding import cache_folder, digest
from jaxpriv.data._images import ImageSet
from jaxpriv.data._names import SPLIT_WORDS
from jaxpriv.data._pixels import Stored
from jaxpriv.data._sources import Source
from jaxpriv.data._tables import Table
from jaxpriv.errors import JaxprivError

INFO = "dataset_info.json"
_NAME = re.compile(r"([a-z]\w*)(/[\w.-]+)?(:[\d*]+\.[\d*]+\.[\d*]+)?")


def as_url(place: str | Path) -> str | None:
    """The place as a URL, if it is one. ``Path`` turns ``gs://a`` into ``gs:/a``."""
    match = re.fullmatch(r"([a-z][a-z0-9]+):/+(.*)", str(place))
    return None if match is None else f"{match[1]}://{match[2]}"


@contextlib.contextmanager
def remote(url: str) -> Iterator[tuple[Any, str]]:
    """A URL's file system and its path there. Failures become errors that name the URL."""
    import fsspec

    try:
        yield fsspec.url_to_fs(url)
    except JaxprivError:
        raise
    except Exception as error:  # Each storage client has errors of its own.
        raise JaxprivError(f"{url} cannot be used: {error!r}") from error


def _newest(place: str, folders: Sequence[str]) -> str | None:
    """Of the folders that hold a prepared dataset, the one with the highest version."""
    if len({folder.rpartition("/")[0] for folder in folders}) > 1:
        raise JaxprivError(f"{place} holds several datasets. Give one of: {', '.join(folders)}.")
    return max(folders, key=lambda name: [*map(int, re.findall(r"\d+", name))], default=None)


_LAYOUTS = (INFO, f"[0-9]*.*.*[0-9]/{INFO}", f"*/[0-9]*.*.*[0-9]/{INFO}")


def import_tfds() -> Any:
    if importlib.util.find_spec("tensorflow_datasets") is None:
        raise JaxprivError("A TFDS dataset needs jaxpriv's tfds extra: pip install '.[tfds]'.")
    return importlib.import_module("tensorflow_datasets")


def prepared_folder(path: Path) -> Path | None:
    """The prepared dataset that a folder is, or holds as ``VERSION`` or ``CONFIG/VERSION``."""
    for layout in _LAYOUTS:
        # Other tools write a dataset_info.json too.
        found = [file.parent for file in path.glob(layout) if _is_tfds(file)]
        if folder := _newest(str(path), sorted(folder.as_posix() for folder in found)):
            return Path(folder)
    return None


def _is_tfds(info: Path) -> bool:
    return info.with_name("features.json").exists() or b"shardLengths" in info.read_bytes()


def mirror(url: str, progress: Progress | None) -> Path:
    """Copies a remote dataset into the cache, once: a request per image would be far too slow."""
    with remote(url) as (storage, root):
        listings = (storage.glob(f"{root}/{layout}") for layout in _LAYOUTS)
        found: list[str] = next(filter(None, listings), [])
        folder = _newest(url, [name.rpartition("/")[0] for name in found])
        if folder is None:
            raise JaxprivError(f"{url} has no {INFO}. Make a dataset with `jaxpriv prepare`.")
        files = [info for info in storage.ls(folder, detail=True) if info["type"] == "file"]
        versions = ((info["name"], info["size"], info.get("generation")) for info in files)
        copy = cache_folder() / "tfds" / digest([url, *versions])
        copy.mkdir(mode=0o700, parents=True, exist_ok=True)
        with filelock.FileLock(copy / "lock"):
            for done, info in enumerate(files, start=1):
                if not (file := copy / info["name"].rpartition("/")[2]).exists():
                    storage.get_file(info["name"], str(copy / "draft"))
                    (copy / "draft").replace(file)
                if progress is not None:
                    progress("Copying the dataset", done, len(files))
    return copy


def named_folder(name: str) -> Path:
    """Where TFDS keeps the dataset of this name. One that is not there yet is prepared."""
    if (match := _NAME.fullmatch(name)) is None:
        raise JaxprivError(f"{name} is missing.")
    tfds = import_tfds()
    with contextlib.suppress(tfds.core.registered.DatasetNotFoundError):
        return Path(tfds.core.read_only_builder.builder_from_files(name).data_dir)
    known = tfds.list_builders(with_community_datasets=False)
    if match[1] not in known:
        near = difflib.get_close_matches(match[1], [*known, "digits"], cutoff=0.75)
        advice = f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
        raise JaxprivError(f"{name} is missing: no folder or TFDS dataset has that name.{advice}")
    built_in = tfds.builder_cls(match[1]).__module__.startswith("tensorflow_datasets.")
    if built_in and importlib.util.find_spec("tensorflow") is None:
        raise JaxprivError(
            f"{name} is not a folder, and the TFDS dataset of that name is not prepared in "
            f"{tfds.core.constants.DATA_DIR}. Preparing it needs TensorFlow, once: "
            "install the tensorflow extra. If you have downloaded it, give its folder instead."
        )
    try:
        builder = tfds.builder(name, file_format="array_record")
        image_key(name, builder.info.features)  # Before a download that would be of no use.
        config = tfds.download.DownloadConfig(try_download_gcs=False)
        builder.download_and_prepare(download_config=config)
    except JaxprivError:
        raise
    except Exception as error:  # A dataset's own code may raise anything.
        raise JaxprivError(
            f"TFDS could not prepare {name}: {error}\n"
            "If the download failed, fetch the files in a browser and give their folder instead."
        ) from error
    return Path(builder.data_dir)


def leaves(features: Any, prefix: str = "") -> dict[str, Any]:
    """Nested features by the names that they have in a record, as in ``attributes/Male``."""
    tfds = import_tfds()
    if not isinstance(features, tfds.features.FeaturesDict):
        return {prefix.removesuffix("/"): features}
    nested = (leaves(feature, f"{prefix}{name}/") for name, feature in features.items())
    return {name: feature for found in nested for name, feature in found.items()}


def image_key(origin: str, features: Any) -> str:
    """The feature that holds the image: the only one that could, or the one called ``image``."""
    tfds = import_tfds()
    images = [
        name
        for name, feature in leaves(features).items()
        if isinstance(feature, tfds.features.Image | tfds.features.Tensor)
        and len(feature.shape) == 3
        and feature.np_dtype in (np.uint8, np.uint16)
    ]
    if "image" not in images and len(images) != 1:
        raise JaxprivError(
            f"{origin} needs one 8-bit or 16-bit image feature, or one called 'image'. "
            f"Its features: {', '.join(leaves(features))}."
        )
    return "image" if "image" in images else images[0]


class _TFRecords(Sequence[bytes]):
    """Records framed as a length, its checksum, the data and its checksum."""

    def __init__(self, files: Sequence[str]) -> None:
        self._places = []
        for name in files:
            with Path(name).open("rb") as file:
                while len(head := file.read(12)) == 12:
                    (length,) = struct.unpack("<Q4x", head)
                    self._places.append((name, file.tell(), length))
                    file.seek(length + 4, 1)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: Any) -> Any:
        name, start, length = self._places[index]
        with Path(name).open("rb") as file:
            file.seek(start)
            return file.read(length)


def open_records(builder: Any, split: str) -> Sequence[bytes]:
    """A split's serialised examples. TFDS itself reads TFRecord files only with TensorFlow."""
    tfds = import_tfds()
    info = builder.info.splits[split]
    if builder.info.file_format in (None, tfds.core.FileFormat.TFRECORD):
        records = _TFRecords([str(path) for path in info.filepaths])
    else:
        raw = tfds.decode.DeserializeMethod.RAW_BYTES
        records = builder.as_data_source(split=split, deserialize_method=raw)
    if len(records) != info.num_examples:
        raise ValueError(f"{split} has {len(records):,} of its {info.num_examples:,} records")
    return records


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
    tfds = import_tfds()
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
    tfds = import_tfds()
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
