"""``--max-leak``, as ``train`` and ``audit`` take it."""

from typing import Annotated

import typer

from jaxpriv.config import MaxLeak, check_max_leak
from jaxpriv.errors import JaxprivError

MaxLeakOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="[COLUMN=]X",
        help="Exit 1 unless the leak is shown to be at most X, for all private columns or for one. "
        "Repeat for more. A certified run's default is 0.6 for two classes.",
    ),
]


def parse_max_leak(options: list[str] | None) -> MaxLeak:
    limits: dict[str | None, float] = {}
    for option in options or ():
        name, _, number = option.rpartition("=")
        if (name or None) in limits:
            raise JaxprivError(f"--max-leak is given twice for {name or 'all columns'}.")
        try:
            limits[name or None] = float(number)
        except ValueError:
            raise JaxprivError(
                f"--max-leak takes a leak between 0 and 1, as in 0.55 or age=0.4; got {option!r}."
            ) from None
    return check_max_leak(limits[None] if list(limits) == [None] else limits)
