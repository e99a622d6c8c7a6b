"""Progress bars with the time left, on standard error."""

import contextlib
import time
from collections.abc import Iterator

from jaxpriv.progress import Progress

_SECONDS_PER_LINE = 10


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
