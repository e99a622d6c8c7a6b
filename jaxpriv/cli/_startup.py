"""The options that commands share, how they start, and how they leave a run of several hosts."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import Annotated

import typer
from typer import Option

from jaxpriv.config import MaxLeak, check_max_leak
from jaxpriv.errors import FAULT_OF_OURS, PASSING_FAULT, JaxprivError, TransientError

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


Coordinator = Annotated[
    str | None,
    Option(
        envvar="JAXPRIV_COORDINATOR",
        help="Host 0's ADDRESS:PORT. TPU pods and Slurm need none of these three options.",
    ),
]
Hosts = Annotated[
    int | None, Option(min=1, envvar="JAXPRIV_HOSTS", help="How many hosts run this command.")
]
HostId = Annotated[
    int | None, Option(min=0, envvar="JAXPRIV_HOST_ID", help="This host's number, from 0.")
]

_SECONDS_FOR_OTHERS_TO_LEAVE = 20


def start_jax() -> None:
    from jaxpriv._distributed import process
    from jaxpriv.data._decoding import cache_folder

    process.keep_scratch_memory()
    process.keep_compilations(cache_folder() / "compiled")
    process.mute_background_failures()


@contextlib.contextmanager
def among_hosts(coordinator: str | None, count: int | None, host_id: int | None) -> Iterator[None]:
    """Joins the other hosts, if there are any, and ends with them on a signal or an error."""
    from jaxpriv._distributed import hosts
    from jaxpriv._distributed.hosts import Stopped, explain, on_first_signal, stop_now
    from jaxpriv._distributed.process import join

    join(coordinator, count, host_id, _give_up)
    try:
        with on_first_signal(stop_now), hosts.together():
            yield
    except Stopped as stopped:
        typer.echo(stopped, err=True)
        _leave_soon(128 + stopped.signal_number)
        raise typer.Exit(128 + stopped.signal_number) from None
    except Exception as error:
        known = explain(error)
        if isinstance(known, TransientError) and not isinstance(error, JaxprivError):
            _give_up(known)  # The runtime is broken, and would hang at exit.
        _leave_soon(FAULT_OF_OURS if known is None else known.exit_status)
        raise


def _give_up(error: TransientError) -> None:
    typer.echo(f"Error: {error}", err=True)
    _leave_now(PASSING_FAULT)


def _leave_soon(status: int) -> None:
    """At exit JAX waits minutes for the other hosts, which may be waiting for this one's step."""
    import jax

    if jax.distributed.is_initialized():
        timer = threading.Timer(_SECONDS_FOR_OTHERS_TO_LEAVE, _leave_now, [status])
        timer.daemon = True
        timer.start()


def _leave_now(status: int) -> None:
    sys.stdout.flush()
    os._exit(status)
