"""``jaxpriv svm``."""

import enum
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxpriv.cli._terminal import progress_bars


class Kernel(enum.StrEnum):
    LINEAR = "linear"
    RBF = "rbf"


class Paper(enum.StrEnum):
    IMAGE = "image"
    PIXEL = "pixel"
    OFF = "off"


def svm(
    data: Annotated[
        str | None,
        typer.Option(help="A folder or zip of images, an MNIST download or a TFDS name."),
    ] = None,
    classes: Annotated[
        str | None,
        typer.Option(help="Every possible label, as in cat,dog. Your own data needs it."),
    ] = None,
    epsilon: Annotated[
        list[float] | None,
        typer.Option(help="Repeat for more. Default: 1, or 0.1 to 10 on a public benchmark."),
    ] = None,
    out: Annotated[Path, typer.Option(help="The folder for the report and the models.")] = Path(
        "svm"
    ),
    delta: Annotated[float, typer.Option(help="0 gives pure epsilon.")] = 1e-5,
    kernel: Annotated[Kernel, typer.Option(help="Of the private SVM.")] = Kernel.LINEAR,
    labels: Annotated[
        Path | None, typer.Option(help="A table whose first column names the images.")
    ] = None,
    target: Annotated[str | None, typer.Option(help="The labels' column. Default: label.")] = None,
    public_test: Annotated[
        bool,
        typer.Option("--public-test", help="Declare the test split public, so that it is scored."),
    ] = False,
    paper: Annotated[
        Paper | None,
        typer.Option(
            help="Also run the paper's Algorithm 1, with epsilon per image or, as the paper has "
            "it, per pixel. Default: image on a public benchmark, otherwise off."
        ),
    ] = None,
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Leave out images that cannot be read.")
    ] = False,
) -> None:
    """Train differentially private SVMs on images, and report accuracy against epsilon."""
    from jaxpriv.svm.sweep import train_on_images

    with progress_bars() as progress:
        sweep = train_on_images(
            data,
            out,
            classes=None if classes is None else _listed(classes),
            epsilon=epsilon or (),
            delta=delta,
            kernel=kernel.value,
            labels=labels,
            target=target,
            public_test=public_test,
            paper=paper and paper.value,
            skip_bad=skip_bad,
            progress=progress,
        )
    _print_summary(sweep.figures)
    typer.echo(f"Report: {out / 'report.html'}\nModels: {out / 'models.joblib'}")


def _listed(classes: str) -> list[str]:
    return [name.strip() for name in classes.split(",") if name.strip()]


def _print_summary(figures: Mapping[str, Any]) -> None:
    from rich.console import Console
    from rich.table import Table

    from jaxpriv._report.svm import COLUMNS, cautions, cells, spending

    table = Table(*COLUMNS, box=None, pad_edge=False)
    for fit in figures["fits"]:
        table.add_row(*cells(fit))
    console = Console(highlight=False, markup=False)
    console.print(table)
    for sentence in (spending(figures), *cautions(figures)):
        console.print(sentence, soft_wrap=True)
