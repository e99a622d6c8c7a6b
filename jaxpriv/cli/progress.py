"""Progress bars with the time left, on standard error."""

import contextlib
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bars() -> Iterator[Callable[[str, int, int], None]]:
    """Yields the ``progress(task, done, total)`` that library functions take.

    A terminal gets one live bar per task. A log file gets a line at each tenth of a task.
    """
    from rich import console, progress

    stderr = console.Console(stderr=True)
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

    def report(name: str, done: int, total: int) -> None:
        if name not in tasks:
            bars.add_task(name, total=total, completed=done)
            tasks[name] = bars.tasks[-1]
        task = tasks[name]
        passed_a_tenth = 10 * done // max(total, 1) != 10 * task.completed // max(total, 1)
        bars.update(task.id, completed=done, total=total)
        if bars.disable and passed_a_tenth:
            left = f", {task.time_remaining:.0f} s left" if task.time_remaining else ""
            stderr.out(f"{name}: {done}/{total}{left}", highlight=False)

    with bars if stderr.is_terminal else contextlib.nullcontext():
        yield report
