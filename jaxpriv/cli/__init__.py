"""The command line: parse, call, print. Commands import the heavy libraries when they run."""

import sys
import traceback

import typer

from jaxpriv.cli import audit, bench, prepare, sharing, svm, train
from jaxpriv.cli.progress import messages_shown, printable
from jaxpriv.cli.startup import BAD_INPUT, FAULT_OF_OURS, NOT_PASSED
from jaxpriv.errors import JaxprivError, LimitNotMetError

app = typer.Typer(
    help="Share image features that keep a label and hide the rest, and measure whether they do.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (
    train.train,
    sharing.encode,
    sharing.classify,
    sharing.export,
    audit.audit,
    svm.svm,
    prepare.prepare,
    bench.bench,
):
    app.command()(command)


def main() -> None:
    """Runs a command. Only what did not pass exits with 1, which Python gives to any error."""
    try:
        with messages_shown():
            app()
    except LimitNotMetError as error:
        typer.echo(f"Not passed: {printable(str(error))}", err=True)
        sys.exit(NOT_PASSED)
    except (JaxprivError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(BAD_INPUT)
    except MemoryError as error:
        typer.echo(f"Error: Out of memory. Use fewer rows or columns. {error}", err=True)
        sys.exit(BAD_INPUT)
    except Exception:
        traceback.print_exc()
        sys.exit(FAULT_OF_OURS)
