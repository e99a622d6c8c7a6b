"""How a long function tells its caller how far it is."""

from collections.abc import Callable

# Takes a task's name, how much of it is done, and the total.
Progress = Callable[[str, int, int], None]


def quiet(task: str, done: int, total: int) -> None:
    """The `Progress` that shows nothing."""
