"""``jaxpriv svm``."""

import enum
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxpriv.cli._terminal import progress_bars
from jaxpriv.errors import JaxprivError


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
    features: Annotated[
        Path | None,
        typer.Option(help="Embeddings, or a table of numbers, which may hold the labels too."),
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
    class_weight: Annotated[
        list[str] | None,
        typer.Option(metavar="balanced|CLASS=X", help="Weigh the classes. Repeat for more."),
    ] = None,
    bounds: Annotated[
        str | None,
        typer.Option(metavar="LOW,HIGH", help="Public limits of --features. Default: -1e9,1e9."),
    ] = None,
    labels: Annotated[
        Path | None, typer.Option(help="A table that describes the images or the features' rows.")
    ] = None,
    target: Annotated[str | None, typer.Option(help="The labels' column. Default: label.")] = None,
    group: Annotated[
        str | None,
        typer.Option(help="The column that tells people apart. Epsilon then covers a person."),
    ] = None,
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
    """Train differentially private SVMs, and report accuracy against epsilon."""
    from jaxpriv.svm.sweep import train_on_features, train_on_images

    if features and (data or skip_bad or paper not in (None, Paper.OFF)):
        raise JaxprivError("`features` cannot go with `data`, `paper` or `skip_bad`.")
    if bounds and not features:
        raise JaxprivError("`bounds` is only for `features`: those of images are known.")
    with progress_bars() as progress:
        options: dict[str, Any] = {
            "classes": None if classes is None else _listed(classes),
            "epsilon": epsilon or (),
            "delta": delta,
            "kernel": kernel.value,
            "class_weight": _weights(class_weight) if class_weight else None,
            "labels": labels,
            "target": target,
            "group": group,
            "public_test": public_test,
            "progress": progress,
        }
        if features:
            limits = _bounds(bounds) if bounds else None
            sweep = train_on_features(features, out, bounds=limits, **options)
        else:
            method = paper and paper.value
            sweep = train_on_images(data, out, paper=method, skip_bad=skip_bad, **options)
    _print_summary(sweep.figures)
    typer.echo(f"Report: {out / 'report.html'}\nModels: {out / 'models.joblib'}")


def _listed(classes: str) -> list[str]:
    return [name.strip() for name in classes.split(",") if name.strip()]


def _bounds(text: str) -> tuple[float, float]:
    try:
        low, high = map(float, text.split(","))
    except ValueError:
        raise JaxprivError(f"`bounds` is LOW,HIGH, as in 0,100; got {text!r}.") from None
    return low, high


def _weights(texts: list[str]) -> dict[str, float] | str:
    if texts == ["balanced"]:
        return "balanced"
    try:
        return {name.strip(): float(x) for name, x in (text.rsplit("=", 1) for text in texts)}
    except ValueError:
        raise JaxprivError(
            f"`class_weight` is either balanced, or CLASS=X for each class; got {' '.join(texts)}."
        ) from None


def _print_summary(figures: Mapping[str, Any]) -> None:
    from rich.console import Console
    from rich.table import Table

    from jaxpriv._report.svm import cautions, cells, columns, spending

    table = Table(*columns(figures), box=None, pad_edge=False)
    for fit in figures["fits"]:
        table.add_row(*cells(fit))
    console = Console(highlight=False, markup=False)
    console.print(table)
    for sentence in (spending(figures), *cautions(figures)):
        console.print(sentence, soft_wrap=True)
