"""``jaxpriv audit``."""

import enum
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxpriv.cli._startup import MaxLeakOption, parse_max_leak
from jaxpriv.cli._terminal import print_summary, progress_bars
from jaxpriv.errors import JaxprivError


class Decoder(enum.StrEnum):
    QUICK = "quick"
    PAPER = "paper"


def audit(
    features: Annotated[
        Path, typer.Argument(help="A .npy, .npz, .safetensors, .csv or .parquet file.")
    ],
    labels: Annotated[
        Path, typer.Option(help="A table, joined by name if both have names, else by row.")
    ],
    private: Annotated[list[str], typer.Option(help="A column to hide. Repeat for more.")],
    out: Annotated[Path, typer.Option(help="The folder for audit.json and report.html.")],
    target: Annotated[
        list[str] | None, typer.Option(help="A column shared on purpose. Repeat for more.")
    ] = None,
    group: Annotated[str | None, typer.Option(help="The column that tells people apart.")] = None,
    images: Annotated[
        Path | None, typer.Option(help="A folder or zip of the images, to try redrawing them.")
    ] = None,
    originals: Annotated[
        Path | None, typer.Option(help="The features behind FEATURES, to measure what is kept.")
    ] = None,
    max_leak: MaxLeakOption = None,
    size: Annotated[
        int | None, typer.Option(help="The side at which images are redrawn. Default: 64.")
    ] = None,
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Leave out rows whose image cannot be read.")
    ] = False,
    decoder: Annotated[
        Decoder, typer.Option(help="'paper' adds the paper's GAN, which wants an accelerator.")
    ] = Decoder.QUICK,
    vgg: Annotated[
        str | None, typer.Option(help="The GAN's VGG: a safetensors file or a hub repository.")
    ] = None,
    decoder_epochs: Annotated[int | None, typer.Option(help="The GAN's epochs.")] = None,
    report_images: Annotated[bool, typer.Option(help="Show a few images in the report.")] = False,
    seed: Annotated[int, typer.Option(min=0, help="Decides the splits and the attackers.")] = 0,
) -> None:
    """Measure what newly trained attackers get out of a file of features."""
    limits = parse_max_leak(max_leak)
    options: dict[str, Any] = {"vgg": vgg, "epochs": decoder_epochs}
    given = {name: value for name, value in options.items() if value is not None}
    if given and decoder is not Decoder.PAPER:
        raise JaxprivError("--vgg and --decoder-epochs need --decoder paper.")

    from jaxpriv.audit._files import report_output, write_report
    from jaxpriv.audit.gan import GanAttack
    from jaxpriv.audit.sources import audit_files

    report_output(out)
    with progress_bars() as progress:
        result = audit_files(
            features,
            labels,
            private,
            target or (),
            group=group,
            images=images,
            originals=originals,
            max_leak=limits,
            size=size,
            skip_bad=skip_bad,
            gan=GanAttack(**given) if decoder is Decoder.PAPER else None,
            seed=seed,
            progress=progress,
        )
    facts = {"Features": features.name, "Labels": labels.name, "Seed": seed}
    write_report(result, out, facts=facts, show_images=report_images)
    print_summary(result.to_dict())
    typer.echo(f"Report: {out / 'report.html'}")
    result.decision.require()
