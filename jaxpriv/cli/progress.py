"""Progress bars with the time left, and the library's messages, on standard error."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator

from jaxpriv.notes import log
from jaxpriv.progress import Progress

_SECONDS_PER_LINE = 10


def printable(text: str) -> str:
    """Names from the user's files carry no terminal codes."""
    return "".join(c if c.isprintable() else " " for c in text)


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, since live bars replace the stream.
        print(printable(record.getMessage()), file=sys.stderr)


@contextlib.contextmanager
def messages_shown() -> Iterator[None]:
    printer, level, propagates = _Printer(), log.level, log.propagate
    log.addHandler(printer)
    log.setLevel(logging.INFO)
    log.propagate = False  # A library may have given the root logger a handler too.
    try:
        yield
    finally:
        log.removeHandler(printer)
        log.setLevel(level)
        log.propagate = propagates


@contextlib.contextmanager
def progress_bars(*, shown: bool = True) -> Iterator[Progress]:
    """Yields the ``progress(task, done, total)`` that library functions take.

    A terminal gets one live bar per task. A log file gets a line now and then.
    """
    from rich import console, progress

    stderr = console.Console(stderr=True, quiet=not shown)
    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=stderr,
        refresh_per_second=2,
        speed_estimate_period=120,
        disable=not stderr.is_terminal,
    )
    tasks: dict[str, progress.Task] = {}
    printed_at = time.monotonic()

    def report(name: str, done: int, total: int) -> None:
        nonlocal printed_at
        if name not in tasks:
            bars.add_task(name, total=total, completed=done)
            tasks[name] = bars.tasks[-1]
        task = tasks[name]
        is_due = done == total or time.monotonic() - printed_at >= _SECONDS_PER_LINE
        bars.update(task.id, completed=done, total=total)
        if bars.disable and is_due:
            printed_at = time.monotonic()
            left = f", {task.time_remaining:.0f} s left" if task.time_remaining else ""
            stderr.out(f"{name}: {done}/{total}{left}", highlight=False)

    with bars if stderr.is_terminal else contextlib.nullcontext():
        yield report
