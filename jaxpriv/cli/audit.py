"""``jaxpriv audit``, and the closing table that ``train`` shares with it."""

import enum
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxpriv.cli.progress import progress_bars
from jaxpriv.config import check_max_leak
from jaxpriv.errors import JaxprivError
from jaxpriv.reporting.wording import combination, contents, headline, percent, span

_STYLES = {"leak": "bold red", "too little data": "bold yellow", "no leak found": "bold green"}


class Decoder(enum.StrEnum):
    QUICK = "quick"
    PAPER = "paper"


def audit(
    features: Annotated[
        Path, typer.Argument(help="A .npy, .npz, .safetensors, .csv or .parquet file.")
    ],
    labels: Annotated[Path, typer.Option(help="A table whose row i describes row i of FEATURES.")],
    private: Annotated[list[str], typer.Option(help="A column to hide. Repeat for more.")],
    out: Annotated[Path, typer.Option(help="The folder for audit.json and report.html.")],
    target: Annotated[
        list[str] | None, typer.Option(help="A column shared on purpose. Repeat for more.")
    ] = None,
    group: Annotated[str | None, typer.Option(help="The column that tells people apart.")] = None,
    images: Annotated[
        Path | None, typer.Option(help="A folder or zip of the images, to try redrawing them.")
    ] = None,
    max_leak: Annotated[
        float | None,
        typer.Option(help="Exit 1 unless every leak's interval ends at or below this."),
    ] = None,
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
    report_images: Annotated[bool, typer.Option(help="Show a few images in the report.")] = True,
    seed: Annotated[int, typer.Option(min=0, help="Decides the splits and the attackers.")] = 0,
) -> None:
    """Measure what newly trained attackers get out of a file of features."""
    from jaxpriv.runs.folder import check_out_folder

    if max_leak is not None:
        check_max_leak(max_leak)
    check_out_folder(out)
    if (out / "run.json").exists():
        raise JaxprivError(
            f"{out} is a run folder, whose own audit would be lost. Use another --out."
        )
    options: dict[str, Any] = {"vgg": vgg, "epochs": decoder_epochs}
    given = {name: value for name, value in options.items() if value is not None}
    if given and decoder is not Decoder.PAPER:
        raise JaxprivError("--vgg and --decoder-epochs need --decoder paper.")

    from jaxpriv.audit import write_report
    from jaxpriv.audit.gan import GanAttack
    from jaxpriv.audit.sources import audit_files

    with progress_bars() as progress:
        result = audit_files(
            features,
            labels,
            private,
            target or (),
            group=group,
            images=images,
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
    if max_leak is None:
        return
    unmet = {name: found for name, found in result.private.items() if found.interval[1] > max_leak}
    for name, found in unmet.items():
        state = "is exceeded" if found.interval[0] > max_leak else "is not shown to be met"
        end = percent(found.interval[1])
        typer.echo(f"--max-leak {max_leak:g} {state}: {name!r} may leak up to {end}.", err=True)
    if unmet:
        raise typer.Exit(1)


def print_summary(figures: Mapping[str, Any]) -> None:
    """Prints the closing table, from the contents of audit.json."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    def plain(text: str, style: str = "") -> Text:
        """Names from the user's files carry no markup and no terminal codes."""
        return Text("".join(c if c.isprintable() else " " for c in text), style)

    table = Table("", "Result", "Beside", box=None, pad_edge=False)
    for row in _rows(figures):
        table.add_row(*(plain(cell, _STYLES.get(cell, "")) for cell in row))
    console = Console()
    console.print(table)
    warnings = (
        f"{name}: {warning}"
        for name, found in figures["private"].items()
        for warning in found["warnings"]
    )
    for note in (*figures["notes"], *warnings):
        console.print(plain(note), soft_wrap=True)
    verdict, sentence = headline(figures)
    console.print(plain(sentence, _STYLES[verdict]), soft_wrap=True)


def _rows(figures: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    for name, score in figures["target"].items():
        majority = percent(score["majority_share"])
        yield f"Accuracy of {name}", percent(score["accuracy"]), f"majority {majority}"
    for name, found in figures["private"].items():
        worst = found["worst_combination"]
        leak = f"{percent(found['leak'])} ({span(found['interval'])})" if worst else "not measured"
        yield f"Leak of {name}", leak, f"chance {percent(found['chance'])}"
        yield "  verdict", found["verdict"], ""
        if found["bound"] is not None:
            yield "  certified at most", percent(found["bound"]), "95% confidence"
        if figures["target"]:
            alone = percent(found["targets_alone"])
            yield "  total, with targets", percent(found["total"]), f"targets alone {alone}"
        if figures["target"] and worst:
            yield "  worst combination", percent(worst["leak"]), combination(worst["targets"])
        untested = f"{percent(found['untested_share'])} of rows" if found["untested"] else "nothing"
        yield "  too small to test", untested, ""
    if code := figures["code"]:
        if code["joint"] and code["joint"]["bound"] is not None:
            chance = f"chance {percent(code['joint']['chance'])}"
            yield "All together, certified", percent(code["joint"]["bound"]), chance
        yield "Code", f"{code['words']:,} words", contents(code["bits"])
    if drawn := figures["reconstruction"]:
        yield "Reconstruction SSIM", f"{drawn['ssim']:.3f}", f"floor {drawn['ssim_floor']:.3f}"
    if linked := figures["reidentification"]:
        yield "Linking people, AUC", f"{linked['auc']:.3f}", f"floor {linked['auc_floor']:.3f}"
