"""The command line: parse, call, print. Commands import the heavy libraries when they run."""

import sys
import traceback

import typer

from jaxpriv.cli import audit, bench, prepare, sharing, svm, train
from jaxpriv.cli.progress import messages_shown, printable
from jaxpriv.errors import FAULT_OF_OURS, NOT_PASSED, JaxprivError, LimitNotMetError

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
    except JaxprivError as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(error.exit_status)
    except Exception as error:
        from jaxpriv.training.faults import explain

        if (known := explain(error)) is None:
            traceback.print_exc()
            sys.exit(FAULT_OF_OURS)
        typer.echo(f"Error: {known}", err=True)
        sys.exit(known.exit_status)
