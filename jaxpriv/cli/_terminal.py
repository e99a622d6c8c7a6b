"""What commands print: progress, messages and the closing table."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

from jaxpriv._progress import Progress, log
from jaxpriv._report.wording import as_options, combination, contents, headline, percent, span

_SECONDS_PER_LINE = 10


def printable(text: str) -> str:
    """It names options, and names from the user's files carry no terminal codes."""
    return "".join(c if c.isprintable() else " " for c in as_options(text))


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


_STYLES = {"leak": "bold red", "too little data": "bold yellow", "no leak found": "bold green"}


def print_summary(figures: Mapping[str, Any]) -> None:
    """Prints the closing table, from the contents of audit.json."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    def plain(text: str, style: str = "") -> Text:
        """Names from the user's files carry no markup and no terminal codes."""
        return Text(printable(text), style)

    table = Table("", "Result", "Beside", box=None, pad_edge=False)
    for row in _rows(figures):
        table.add_row(*(plain(cell, _STYLES.get(cell, "")) for cell in row))
    console = Console()
    console.print(table)
    warnings = (
        f"{name}: {warning}"
        for name, found in figures["private"].items()
        for warning in found["warnings"]
    )
    for note in (*figures["notes"], *warnings):
        console.print(plain(note), soft_wrap=True)
    verdict, sentence = headline(figures)
    console.print(plain(sentence, _STYLES[verdict]), soft_wrap=True)


def _rows(figures: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    for name, score in figures["target"].items():
        majority = percent(score["majority_share"])
        yield f"Accuracy of {name}", percent(score["accuracy"]), f"majority {majority}"
        for secret, by_class in score["by_private_class"].items():
            low, high = (pick(by_class, key=by_class.get) for pick in (min, max))
            highest = f"{percent(by_class[high])} where {secret} = {high}"
            yield f"  where {secret} = {low}", percent(by_class[low]), highest
    joint = {"all together": figures["joint"]} if figures["joint"] else {}
    for name, found in (*figures["private"].items(), *joint.items()):
        yield from _rows_of_secret(name, found, bool(figures["target"]))
    if code := figures["code"]:
        yield "Code", f"{code['words']:,} words", contents(code["bits"], code["constant_share"])
    if erasure := figures["erasure"]:
        yield "Erased vector", f"{erasure['size']} values", f"noise {erasure['noise']:g}"
    if (utility := figures["utility"]) and utility["neighbour_recall"] is not None:
        yield "Nearest neighbours found", percent(utility["neighbour_recall"]), ""
    if utility and utility["kept"] is not None:
        yield "Gain kept", percent(utility["kept"]), f"on {len(utility['columns'])} other columns"
    if drawn := figures["reconstruction"]:
        yield "Reconstruction SSIM", f"{drawn['ssim']:.3f}", f"floor {drawn['ssim_floor']:.3f}"
    if linked := figures["reidentification"]:
        yield "Linking people, AUC", f"{linked['auc']:.3f}", f"floor {linked['auc_floor']:.3f}"


def _rows_of_secret(
    name: str, found: Mapping[str, Any], has_targets: bool
) -> Iterator[tuple[str, str, str]]:
    worst = found["worst_combination"]
    leak = f"{percent(found['leak'])} ({span(found['interval'])})" if worst else "not measured"
    yield f"Leak of {name}", leak, f"chance {percent(found['chance'])}"
    yield "  verdict", found["verdict"], ""
    if found["limit"] is not None:
        yield "  limit", percent(found["limit"]), ""
    if found["bound"] is not None:
        yield "  certified at most", percent(found["bound"]), "95% confidence"
    if found["training_leak"] is not None:
        yield "  on the training rows", percent(found["training_leak"]), "at most"
    if has_targets:
        alone = percent(found["targets_alone"])
        yield "  total, with targets", percent(found["total"]), f"targets alone {alone}"
    if has_targets and worst:
        yield "  worst combination", percent(worst["leak"]), combination(worst["targets"])
    for kind in ("class", "threshold"):
        if question := found[f"worst_{kind}"]:
            yield f"  worst {kind}", percent(question["leak"]), f"{question['asks']} or not"
    untested = f"{percent(found['untested_share'])} of rows" if found["untested"] else "nothing"
    yield "  too small to test", untested, ""
