"""``jaxpriv prepare``: a local download or folder as a TFDS dataset."""

from pathlib import Path
from typing import Annotated

import typer

from jaxpriv.cli.progress import progress_bars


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
