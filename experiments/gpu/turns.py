"""Runs parts as processes, which prepare all at once and then have the machine in turn."""

import contextlib
import json
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

Figure = dict[str, Any]
# What names a figure, and the call that takes it. None ends a part's preparation.
Steps = Iterator[tuple[Figure, Callable[[], Figure | None]] | None]
Part = Callable[[], Steps]


def _serve(part: Part, parent: Connection) -> None:
    os.setsid()  # So that the commands that it starts end with it.
    for step in part():
        if step is None:
            parent.send(None)
            parent.recv()
            continue
        names, take = step
        try:
            found = take()
        except Exception as error:  # No case may cost the others.
            traceback.print_exc()
            found = {"failed": f"{type(error).__name__}: {error}"[:400]}
        if found is not None:
            parent.send(names | found)
    parent.send("done")


def run(parts: dict[str, Part], out: Path, preparation: float, turn: float) -> bool:
    """Appends each figure to `out` as it comes. Returns whether all were taken, and right."""
    context, start, failures = multiprocessing.get_context("spawn"), time.time(), []
    running: dict[Any, Any] = {}
    for name, part in parts.items():
        child, parent = context.Pipe()
        running[child] = context.Process(target=_serve, args=(part, parent), name=name)
        running[child].start()
        parent.close()

    def record(figure: Figure) -> None:
        if "failed" in figure or figure.get("passed") is False:
            failures.append(figure)
        with out.open("a") as file:
            print(json.dumps(figure), file=file)
        shown = (f"{v:.4g}" if isinstance(v, float) else v for v in figure.values())
        print(f"{time.time() - start:3.0f} s", *map("{}={}".format, figure, shown), flush=True)

    def end(child: Any, failure: str | None) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(running[child].pid, signal.SIGKILL)
        running[child].kill()
        running[child].join()
        if failure:
            record({"part": running[child].name, "failed": failure})

    def collect(busy: list[Any], seconds: float) -> list[Any]:
        """Returns the children that then wait for their turn."""
        waiting, deadline = [], time.time() + seconds
        while busy and time.time() < deadline:
            for child in wait(busy, timeout=1):
                try:
                    message = child.recv()
                except EOFError:
                    message = "its process died"
                if isinstance(message, dict):
                    record(message)
                    continue
                busy.remove(child)
                if message is None:
                    waiting.append(child)
                else:
                    end(child, None if message == "done" else message)
        for child in busy:  # It would disturb the others.
            end(child, "out of time")
        return waiting

    ready = collect(list(running), preparation)
    for child in filter(ready.__contains__, running):
        child.send("go")
        collect([child], turn)
    return not failures
