"""The command line: parse, call, print. Commands import the heavy libraries when they run."""

import atexit
import gc
import sys
import traceback
import warnings

import typer

from jaxpriv._report.wording import as_options
from jaxpriv.cli._audit import audit
from jaxpriv.cli._bench import bench
from jaxpriv.cli._files import classify, encode, export, prepare
from jaxpriv.cli._svm import svm
from jaxpriv.cli._terminal import messages_shown, printable
from jaxpriv.cli._train import train
from jaxpriv.errors import FAULT_OF_OURS, NOT_PASSED, JaxprivError, LimitNotMetError

app = typer.Typer(
    help="Share image features that keep a label and hide the rest, and measure whether they do.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (train, encode, classify, export, audit, svm, prepare, bench):
    app.command()(command)


def main() -> None:
    """Runs a command. Only what did not pass exits with 1, which Python gives to any error."""
    # Imports and tracing make a million objects, and little garbage to search them for.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # Pillow warns from 89 million pixels, which phones exceed. jaxpriv has a limit of its own.
    warnings.filterwarnings("ignore", "Image size .* could be decompression bomb")
    try:
        with messages_shown():
            app()
    except LimitNotMetError as error:
        typer.echo(f"Not passed: {printable(str(error))}", err=True)
        sys.exit(NOT_PASSED)
    except JaxprivError as error:
        typer.echo(f"Error: {as_options(str(error))}", err=True)
        sys.exit(error.exit_status)
    except Exception as error:
        from jaxpriv._distributed.hosts import explain

        if (known := explain(error)) is None:
            traceback.print_exc()
            sys.exit(FAULT_OF_OURS)
        typer.echo(f"Error: {as_options(str(known))}", err=True)
        sys.exit(known.exit_status)
