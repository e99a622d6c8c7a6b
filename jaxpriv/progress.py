"""How a long function tells its caller how far it is, and what it meets on the way."""

import logging
from collections.abc import Callable

# For the terminal alone. Files' names and paths go here, since notes go into reports.
log = logging.getLogger("jaxpriv")

# Takes a task's name, how much of it is done, and the total.
Progress = Callable[[str, int, int], None]


def quiet(task: str, done: int, total: int) -> None:
    """The `Progress` that shows nothing."""
