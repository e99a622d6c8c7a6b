"""The command line: parse, call, print. Commands import the heavy libraries when they run."""

import sys

import typer

from jaxpriv.cli import audit, bench, prepare, sharing, svm, train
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
    """Runs a command. Bad input ends in one message and exit status 2, a missed limit in 1."""
    try:
        app()
    except (JaxprivError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(1 if isinstance(error, LimitNotMetError) else 2)
