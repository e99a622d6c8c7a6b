"""What a long function tells its caller: how far it is, and what it left out, merged or chose."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from contextvars import ContextVar

# Takes a task's name, how much of it is done, and the total.
Progress = Callable[[str, int, int], None]


def quiet(task: str, done: int, total: int) -> None:
    """The `Progress` that shows nothing."""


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
