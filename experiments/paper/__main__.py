"""``python -m experiments.paper table1``, from the root of the repository."""

import csv
import enum
import sys
from pathlib import Path
from typing import Annotated, Literal

import jax
import typer
from rich import box, console, table
from typer import Argument, Option

from experiments.paper import datasets, figures, tables
from experiments.paper.study import Study
from jaxpriv import config as settings
from jaxpriv._distributed.hosts import Devices
from jaxpriv._io import check_out_folder
from jaxpriv._labelled import TRAIN
from jaxpriv._training.devices import fit_batch
from jaxpriv.audit.gan import GanAttack
from jaxpriv.cli._startup import start_jax
from jaxpriv.cli._terminal import progress_bars
from jaxpriv.errors import JaxprivError
from jaxpriv.pipeline._audit import check_auditable
from jaxpriv.pipeline._examples import Examples

_PARTS = tables.TABLES | tables.FIGURES
Part = enum.StrEnum("Part", list(_PARTS))

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


@app.command()
def reproduce(
    parts: Annotated[list[Part], Argument(help=", ".join(_PARTS))],
    dataset: Annotated[datasets.Dataset, Option(help="Decides the labels.")] = "celeba",
    data: Annotated[str | None, Option(help="Its download's folder, or its TFDS name.")] = None,
    preset: Annotated[settings.Preset, Option(help="paper is the full recipe.")] = "quick",
    epochs: Annotated[int | None, Option(min=0, help="Of every encoder.")] = None,
    rows: Annotated[int | None, Option(min=1, help="Use only so many images.")] = None,
    seed: Annotated[int, Option(min=0, help="Of the encoders, and the first of the rest.")] = 0,
    seeds: Annotated[int, Option(min=1, help="How often to repeat all that follows them.")] = 3,
    decoder: Annotated[
        Literal["quick", "paper"] | None, Option(help="Default: the one named like the preset.")
    ] = None,
    vgg: Annotated[str, Option(help="The paper decoder's perceptual network.")] = GanAttack.vgg,
    out: Annotated[Path, Option(help="Run again to resume.")] = Path("runs/paper"),
) -> None:
    """Measure tables and figures of the template-sharing paper, and print them beside its own."""
    check_out_folder(out)
    start_jax()
    gan = GanAttack(vgg) if (decoder or preset) == "paper" else None
    if gan is not None and {"table2", "figure6", "figure7"} & set(parts):
        _ = gan.perceptual_weights  # Missing weights stop the sweep now, not after its training.
    config = _configure(settings.preset(preset, "both"), epochs, seed)
    with progress_bars() as progress:
        examples = datasets.load(dataset, data, config.encoder.image_size, progress)
        examples = examples if rows is None else datasets.sample(examples, rows)
        check_auditable(config, examples)
        devices = jax.local_devices()
        config = _suit(config, examples, devices)
        study = Study(examples, config, gan, out, devices, progress)
        for part in parts:
            cells = tables.fill(_PARTS[part], study, range(seed, seed + seeds), dataset == "celeba")
            _write(study, part, cells)


def _configure(config: settings.Config, epochs: int | None, seed: int) -> settings.Config:
    schedule = config.encoder.schedule
    if epochs is not None:
        schedule = schedule.replace(epochs=epochs, min_steps=0)
    encoder = config.encoder.replace(schedule=schedule)
    if encoder.architecture == "tiny":  # The tables compare defences on the wider of the two.
        encoder = encoder.replace(architecture="small")
    return config.replace(encoder=encoder, seed=seed)


def _suit(config: settings.Config, examples: Examples, devices: Devices) -> settings.Config:
    """Fits the batches to the rows, and mirrors faces, as ``jaxpriv train`` does."""
    rows = int((examples.split == TRAIN).sum())
    encoder, defence = (
        stage.replace(schedule=fit_batch(stage.schedule, rows, len(devices)))
        for stage in (config.encoder, config.defence)
    )
    views = encoder.augmentation.replace(flip=examples.are_faces)
    return config.replace(encoder=encoder.replace(augmentation=views), defence=defence)


def _write(study: Study, part: str, cells: list[list[str]]) -> None:
    written = [study.folder / f"{part}.csv"]
    with written[0].open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows(cells)
    if part in tables.FIGURES:
        draw = figures.maps if part == "figure4" else figures.reconstructions
        written.append(study.folder / f"{part}.png")
        draw(study, _PARTS[part].lines, study.config.seed).savefig(written[-1], bbox_inches="tight")
    shown = table.Table(*cells[0], box=box.MARKDOWN)
    for line in cells[1:]:
        shown.add_row(*line)
    lines = [_PARTS[part].title, shown, *(f"Wrote {path}" for path in written), ""]
    console.Console(width=1000, markup=False, highlight=False).print(*lines, sep="\n")


if __name__ == "__main__":
    try:
        app()
    except (JaxprivError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(2)
