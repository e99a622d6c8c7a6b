"""The one channel for what was left out, merged or chosen."""

import contextlib
import logging
from collections.abc import Iterator
from contextvars import ContextVar

log = logging.getLogger("jaxpriv")

_collecting: ContextVar[tuple[list[str], ...]] = ContextVar("notes", default=())


def note(text: str, *, example: str = "") -> None:
    """Says it at once, and keeps it for the result.

    Args:
        text: Counts and columns' titles. It goes into reports, which people pass on.
        example: Files' names, paths and people, for the terminal alone.
    """
    log.log(logging.WARNING if example else logging.INFO, "%s", f"{text} {example}".strip())
    for notes in _collecting.get():
        notes.append(text)


@contextlib.contextmanager
def collect_notes() -> Iterator[list[str]]:
    """Yields the list that this block's notes go into."""
    notes: list[str] = []
    token = _collecting.set((*_collecting.get(), notes))
    try:
        yield notes
    finally:
        _collecting.reset(token)
