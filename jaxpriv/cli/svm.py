"""``jaxpriv svm``."""

import enum
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxpriv.cli.progress import progress_bars
from jaxpriv.errors import JaxprivError
from jaxpriv.reporting import svm_wording
from jaxpriv.runs.outputs import Output

_BENCHMARK_EPSILONS = 0.1, math.log(2), 1.0, 3.0, 10.0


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
    import joblib

    from jaxpriv.reporting.svm_page import render_svm_report
    from jaxpriv.svm.mechanism import check_guarantee
    from jaxpriv.svm.sources import load_task
    from jaxpriv.svm.sweep import run_sweep

    for each in epsilon or [1.0]:
        check_guarantee(each, delta)
        if each == math.inf:
            raise JaxprivError("--epsilon inf would not be private. Give a finite value.")
    output = _output(out)
    with progress_bars() as progress:
        task = load_task(
            data,
            labels=labels,
            target=target,
            classes=None if classes is None else _listed(classes),
            public_test=public_test,
            skip_bad=skip_bad,
            progress=progress,
        )
        paper = paper or (Paper.IMAGE if task.benchmark else Paper.OFF)
        if paper is not Paper.OFF and not len(task.test_labels):
            raise JaxprivError("--paper only adds scores, so it needs --public-test.")
        out.mkdir(parents=True, exist_ok=True)  # If this fails, no ε is spent yet.
        sweep = run_sweep(
            task,
            sorted(set(epsilon or (_BENCHMARK_EPSILONS if task.benchmark else [1.0]))),
            delta=delta,
            kernel=kernel.value,
            paper=None if paper is Paper.OFF else paper.value,
            progress=progress,
        )
    output.write(
        json.dumps(sweep.figures, indent=2, allow_nan=False).encode(),
        lambda file: joblib.dump(sweep.models, file),
        render_svm_report(sweep.figures, sweep.noised).encode(),
    )
    _print_summary(sweep.figures)
    typer.echo(f"Report: {out / 'report.html'}\nModels: {out / 'models.joblib'}")


def _listed(classes: str) -> list[str]:
    return [name.strip() for name in classes.split(",") if name.strip()]


def _output(out: Path) -> Output:
    """Only a benchmark's results are replaced: others cost privacy to make again."""
    return Output(
        "a public benchmark's results (each run on the same images spends more epsilon)",
        tuple(out / name for name in ("svm.json", "models.joblib", "report.html")),
        lambda _: bool(json.loads((out / "svm.json").read_bytes())["benchmark"]),
    )


def _print_summary(figures: Mapping[str, Any]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(*svm_wording.COLUMNS, box=None, pad_edge=False)
    for fit in figures["fits"]:
        table.add_row(*svm_wording.cells(fit))
    console = Console(highlight=False, markup=False)
    console.print(table)
    for sentence in (svm_wording.spending(figures), *svm_wording.cautions(figures)):
        console.print(sentence, soft_wrap=True)
