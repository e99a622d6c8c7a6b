"""Where files lie, local or in a bucket, and the one way to write them."""

import contextlib
import importlib.util
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from jaxpriv.errors import JaxprivError, TransientError

Content = bytes | Callable[[IO[bytes]], object]


@dataclass(frozen=True)
class Output:
    """Local files that are written together. Making one refuses at once what it would lose.

    Attributes:
        kind: What they are, for messages.
        is_earlier: Tells whether an existing file is an earlier output of this kind.
    """

    kind: str
    paths: tuple[Path, ...]
    is_earlier: Callable[[Path], bool]

    def __post_init__(self) -> None:
        self.check()

    def check(self) -> None:
        for path in self.paths:
            check_out_folder(path.parent)
            if path.exists() and not self._may_replace(path):
                raise JaxprivError(
                    f"`out` would overwrite {path}, which does not hold {self.kind} and would be "
                    "lost. Remove it, or choose another name."
                )

    def write(self, *contents: Content) -> None:
        """One content for each path."""
        self.check()  # The work may have taken long.
        replace_files(dict(zip(self.paths, contents, strict=True)))

    def _may_replace(self, path: Path) -> bool:
        try:
            return path.is_file() and (not path.stat().st_size or self.is_earlier(path))
        except (OSError, ValueError, KeyError, TypeError, EOFError):
            return False


def check_out_folder(folder: Path) -> None:
    """Refuses, before any work, a place where no local folder can or should be made."""
    if len(folder.parts) > 1 and folder.parts[0].endswith(":") and len(folder.parts[0]) > 2:
        raise JaxprivError("`out` must be a local folder, not a URL. Copy the folder afterwards.")
    if any(place.is_file() for place in (folder, *folder.parents)):
        raise JaxprivError(f"`out` must be a folder, but a file is in the way of {folder}.")


def replace_files(contents: Mapping[Path, Content], *, secret: bool = False) -> None:
    """Puts local files in place once all are whole. Only their owner may read ``secret`` ones."""
    with contextlib.ExitStack() as drafts:
        for path, content in reversed(list(contents.items())):
            drafts.enter_context(_draft(path, content, secret))


@contextlib.contextmanager
def _draft(path: Path, content: Content, secret: bool) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    draft.unlink(missing_ok=True)
    try:
        draft.touch(0o600 if secret else 0o666, exist_ok=False)
        with draft.open("wb") as file:
            file.write(content) if isinstance(content, bytes) else content(file)
            file.flush()
            os.fsync(file.fileno())
        yield
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


_REFUSAL = re.compile(
    r"Forbidden|PERMISSION_DENIED|UNAUTHENTICATED|INVALID_ARGUMENT|DATA_LOSS"
    r"|[Cc]redentials|, 40[013]$"
)


def locate(place: str | Path) -> Path:
    """A local path as it is, and a ``gs://`` address as a path with the same methods."""
    # `Path` has turned gs://bucket into gs:/bucket, a local folder that would go with its VM.
    url = re.fullmatch(r"(\w{2,}):/+(.*)", str(place))
    if url is None:
        return Path(place)
    if url[1] != "gs" or "/" not in url[2].strip("/"):
        raise JaxprivError(
            f"A run lies in a local folder or at gs://BUCKET/FOLDER; got {url[1]}://{url[2]}."
        )
    if importlib.util.find_spec("gcsfs") is None:
        raise JaxprivError("A run at gs:// needs gcsfs. Install it, or jaxpriv's tpu extra.")
    import fsspec
    from etils import epath

    # gcsfs would keep its listings for ever, and miss what TensorStore or another host writes.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    return cast(Path, epath.Path(f"gs://{url[2]}"))


def in_bucket(place: Path) -> bool:
    return str(place).startswith("gs://")


@contextlib.contextmanager
def reaching(place: Path) -> Iterator[None]:
    """Names a bucket when its clients fail, which each does in ways of its own."""
    try:
        yield
    except JaxprivError:
        raise
    except Exception as error:
        if not in_bucket(place):
            raise
        raise kind_of_fault(place, error)(f"{place} cannot be used: {first_line(error)}") from error


def kind_of_fault(place: Path, error: Exception, *, exists: bool = False) -> type[JaxprivError]:
    """A bucket's fault is taken to pass, unless it is a refusal.

    Args:
        exists: The bucket has answered before, so "not found" is of a step that was made twice.
    """
    text = re.sub(r"gs://\S+|b/\S+", "", str(error))
    is_absent = isinstance(error, FileNotFoundError) or "NOT_FOUND" in text
    lasts = not in_bucket(place) or _REFUSAL.search(text) or (is_absent and not exists)
    return JaxprivError if lasts else TransientError


def first_line(error: BaseException) -> str:
    """As much of a library's error as a user needs."""
    line = str(error).strip().partition("\n")[0]
    code = re.search(r"os_error_code='(\d+)'", line)  # TensorStore puts it after long paths.
    return os.strerror(int(code[1])) if code else line[:300] or type(error).__name__


def write_whole(path: Path, content: bytes, *, secret: bool = False) -> None:
    """Replaces a file at one stroke. Only its owner may read a local one that is ``secret``."""
    if in_bucket(path):
        with reaching(path):
            path.write_bytes(content)
    else:
        replace_files({path: content}, secret=secret)


def remove(path: Path) -> None:
    """Removes a file or a folder, if it is there."""
    if not path.is_dir():
        path.unlink(missing_ok=True)
    elif in_bucket(path):
        path.rmtree()  # type: ignore[attr-defined]
    else:
        shutil.rmtree(path)


def upload(local: Path, folder: Path) -> None:
    """Copies the files under a local folder to the same places under a bucket's."""
    for file in sorted(filter(Path.is_file, local.rglob("*"))):
        write_whole(folder / file.relative_to(local).as_posix(), file.read_bytes())


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A local folder to write into: ``folder`` itself, or one that is then uploaded to it."""
    if not in_bucket(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as local:
        yield Path(local)
        upload(Path(local), folder)
