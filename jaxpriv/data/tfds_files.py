"""Finding a TFDS dataset's files, and reading their records in any order without TensorFlow."""

import contextlib
import difflib
import importlib.util
import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from jaxpriv.data.cache import cache_folder, digest
from jaxpriv.errors import JaxprivError
from jaxpriv.progress import Progress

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
    import tensorflow_datasets as tfds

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
    import tensorflow_datasets as tfds

    if not isinstance(features, tfds.features.FeaturesDict):
        return {prefix.removesuffix("/"): features}
    nested = (leaves(feature, f"{prefix}{name}/") for name, feature in features.items())
    return {name: feature for found in nested for name, feature in found.items()}


def image_key(origin: str, features: Any) -> str:
    """The feature that holds the image: the only one that could, or the one called ``image``."""
    import tensorflow_datasets as tfds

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
    import tensorflow_datasets as tfds

    info = builder.info.splits[split]
    if builder.info.file_format in (None, tfds.core.FileFormat.TFRECORD):
        records = _TFRecords([str(path) for path in info.filepaths])
    else:
        raw = tfds.decode.DeserializeMethod.RAW_BYTES
        records = builder.as_data_source(split=split, deserialize_method=raw)
    if len(records) != info.num_examples:
        raise ValueError(f"{split} has {len(records):,} of its {info.num_examples:,} records")
    return records
