"""The commands that turn files into files: ``encode``, ``classify``, ``export`` and ``prepare``."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from jaxpriv.cli._startup import start_jax
from jaxpriv.cli._terminal import progress_bars

_Run = Annotated[Path, typer.Argument(help="A finished run folder.")]


def encode(
    run: _Run,
    inputs: Annotated[
        list[Path], typer.Argument(help="A folder, a zip, image files, or one feature file.")
    ],
    out: Annotated[Path, typer.Option(help="The .npy file of templates.")],
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Leave out images that cannot be read.")
    ] = False,
    keep_order: Annotated[
        bool, typer.Option("--keep-order", help="Do not shuffle. Order can give secrets away.")
    ] = False,
) -> None:
    """Turn images or features into templates, the only thing to share."""
    start_jax()
    from jaxpriv import pipeline

    with progress_bars() as progress:
        encoded = pipeline.encode(
            run, inputs, out, skip_bad=skip_bad, keep_order=keep_order, progress=progress
        )
    rows, width = encoded.templates.shape
    typer.echo(f"Wrote {rows:,} templates of {width} values to {out}.")
    order = "in the order of the inputs" if keep_order else "in a secret order"
    typer.echo(f"They are {order}. Keep {out.with_suffix('.rows.csv')} to yourself.")


def classify(
    run: _Run,
    templates: Annotated[Path, typer.Argument(help="What encode wrote.")],
    out: Annotated[Path, typer.Option(help="The .csv file of predictions.")],
) -> None:
    """Predict the targets from templates."""
    start_jax()
    from jaxpriv import pipeline

    first, *_ = pipeline.classify(run, templates, out).values()
    typer.echo(f"Wrote {len(first):,} rows of predictions to {out}.")


def export(
    run: _Run,
    out: Annotated[Path, typer.Option(help="The folder for client/ and server/.")],
    format: Annotated[
        Literal["jax", "onnx"], typer.Option(help="What runs them. ONNX also runs in a browser.")
    ] = "jax",
) -> None:
    """Write a client and a server that need nothing of jaxpriv."""
    start_jax()
    from jaxpriv import pipeline

    pipeline.export(run, out, format)
    typer.echo(f"Wrote {out / 'client'} and {out / 'server'}. Run the part.py in each.")


def prepare(
    data: Annotated[
        str,
        typer.Argument(
            help="A CelebA or MNIST download, a folder or zip of images, or a TFDS name."
        ),
    ],
    out: Annotated[str, typer.Option(help="A new folder for the dataset, local or gs://.")],
    labels: Annotated[
        Path | None, typer.Option(help="A table whose first column names the files.")
    ] = None,
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Leave out and count unreadable images.")
    ] = False,
) -> None:
    """Write images and their labels as a TFDS dataset, which `train --data` reads."""
    from jaxpriv.data.prepare import prepare as write_dataset

    with progress_bars() as progress:
        prepared = write_dataset(data, out, labels=labels, skip_bad=skip_bad, progress=progress)
    splits = ", ".join(f"{count:,} {name}" for name, count in prepared.splits.items())
    typer.echo(f"Wrote {out} ({splits}).\nColumns: {', '.join(prepared.columns)}")
