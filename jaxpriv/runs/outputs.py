"""The one way to write a command's output, which replaces only an earlier output of its kind."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from jaxpriv.errors import JaxprivError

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
                    f"--out would overwrite {path}, which does not hold {self.kind} and would be "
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
        raise JaxprivError("--out must be a local folder, not a URL. Copy the folder afterwards.")
    if any(place.is_file() for place in (folder, *folder.parents)):
        raise JaxprivError(f"--out must be a folder, but a file is in the way of {folder}.")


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
