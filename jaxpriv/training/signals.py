"""Ctrl-C and SIGTERM."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any


class Stopped(KeyboardInterrupt):
    """A run was asked to stop, and can go on from what it has saved."""

    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(message)
        self.signal_number = signal_number


@contextlib.contextmanager
def on_first_signal(react: Callable[[int], None]) -> Iterator[None]:
    """Hands the first SIGINT or SIGTERM to ``react``. A second one acts as it did before."""
    can_handle = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if can_handle else ()

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def handle(number: int, frame: Any) -> None:
        restore()
        react(number)

    usual = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        restore()


def stop_now(number: int) -> None:
    """Unwinds the program, which frees its locks and tells the other hosts."""
    raise Stopped(number, "Stopped. Run the same command to go on.")
