"""``jaxpriv bench``."""

import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from jaxpriv._io import Output
from jaxpriv.cli._startup import Coordinator, HostId, Hosts, among_hosts
from jaxpriv.cli._terminal import progress_bars
from jaxpriv.errors import JaxprivError

if TYPE_CHECKING:
    from jaxpriv.bench.suite import Benchmark


def bench(
    json_file: Annotated[Path | None, Option("--json", help="Write every figure here.")] = None,
    plot: Annotated[Path | None, Option(help="Draw the times here, as .png, .svg or .pdf.")] = None,
    loss: Annotated[list[str] | None, Option(help="A loss to time. Default: all ten.")] = None,
    size: Annotated[list[int] | None, Option(help="A number of rows. Repeat for more.")] = None,
    dtype: Annotated[list[str] | None, Option(help="float32, bfloat16 or float16.")] = None,
    width: Annotated[int, Option(help="Values in a row.")] = 128,
    steps: Annotated[bool, Option(help="Time the train steps and their input too.")] = True,
    check: Annotated[
        bool, Option("--check", help="Compare each back end with float64. Exit 1 if one is wrong.")
    ] = False,
    coordinator: Coordinator = None,
    hosts: Hosts = None,
    host_id: HostId = None,
) -> None:
    """Time the losses' value and gradient, beside the dense formulas, and the train steps."""
    for path in (json_file, plot):
        if path is not None and (path.is_dir() or not path.parent.is_dir()):
            raise JaxprivError(f"{path} is not a file in an existing folder.")
    if plot is not None and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise JaxprivError(f"--plot must end in .png, .svg or .pdf; got {plot}.")
    figures = json_file and Output("an earlier benchmark", (json_file,), _are_figures)
    picture = plot and Output(
        "an earlier plot", (plot,), lambda path: b"jaxpriv bench" in path.read_bytes()
    )
    with among_hosts(coordinator, hosts, host_id):
        from jaxpriv._distributed.hosts import is_leader
        from jaxpriv._distributed.process import keep_scratch_memory
        from jaxpriv.bench.suite import benchmark

        keep_scratch_memory()  # As training does. A compilation cache would hide the compile times.
        with progress_bars(shown=is_leader()) as progress:
            result = benchmark(
                loss or (),
                size or (),
                dtype or (),
                width=width,
                check=check,
                steps=steps,
                progress=progress,
            )
    if not is_leader():
        return
    _print(result)
    if figures:
        figures.write(json.dumps(dataclasses.asdict(result), indent=2).encode())
    if picture and plot:
        from jaxpriv.bench._plot import plot_speeds

        picture.write(lambda file: plot_speeds(result.losses, result.device, file, plot.suffix[1:]))
    if check:
        typer.echo(_verdict(result))
        raise typer.Exit(int(not all(each.passed for each in result.checks)))


def _are_figures(path: Path) -> bool:
    return {"jax_version", "losses"} <= set(json.loads(path.read_bytes()))


def _print(result: "Benchmark") -> None:
    rates = ", ".join(f"{v / 1e9:,.0f} GFLOP/s in {k}" for k, v in result.product_rates.items())
    typer.echo(f"{result.device}, jax {result.jax_version}. Matrix products: {rates}.")
    _table(
        "loss|rows|width|dtype|back end|compile s|ms|spread|pairs/s|of product rate|"
        "peak MB|× dense",
        (
            f"{s.loss}|{s.n}|{s.d}|{s.dtype}|{s.backend}|"
            f"{_number(s.compile_seconds, '.1f')}|"
            f"{_number(s.median_seconds, '.3f', 1e3)}|{_number(s.spread_seconds, '.3f', 1e3)}|"
            f"{_number(s.pairs_per_second, '.2e')}|{_number(s.product_share, '.0%')}|"
            f"{_number(s.peak_bytes, ',.0f', 1e-6)}|{_number(result.speedup(s, 'dense'), '.2f')}"
            for s in result.losses
        ),
    )
    typer.echo(
        "ms: the median for a value and its gradient. spread: the range of the middle half.\n"
        "of product rate: the least time that its matrix products could take, over its own.\n"
        "peak MB: as the compiler plans it. × dense: how many times as fast as the plain formula."
    )
    for reason in dict.fromkeys(f"{s.backend}: {s.skipped}" for s in result.losses if s.skipped):
        typer.echo(f"Not run with {reason}")
    _table(
        f"loss on {result.devices} devices of {result.hosts} host(s)|rows|dtype|ms|spread|pairs/s",
        (
            f"{s.loss}|{s.n}|{s.dtype}|{_number(s.median_seconds, '.3f', 1e3)}|"
            f"{_number(s.spread_seconds, '.3f', 1e3)}|{_number(s.pairs_per_second, '.2e')}"
            for s in result.split_losses
        ),
    )
    _table(
        "step|batch|first call s|ms|spread|rows/s",
        (
            f"{s.name}|{s.batch_size}|{s.first_call_seconds:.1f}|{1e3 * s.median_seconds:.2f}|"
            f"{1e3 * s.spread_seconds:.2f}|{s.rows_per_second:,.0f}"
            for s in result.steps
        ),
    )
    _table(
        "loss|rows|dtype|back end|value error|gradient error|against float64",
        (
            f"{c.loss}|{'clusters' if c.hard else 'Gaussian'}|{c.dtype}|{c.backend}|"
            f"{_number(c.value_error, '.0e')}|"
            f"{_number(c.gradient_error, '.0e')}|"
            f"{'right' if c.passed else (c.failure or 'WRONG').replace('|', ' ')}"
            for c in result.checks
        ),
    )


def _number(value: float | None, form: str, scale: float = 1) -> str:
    return "-" if value is None else format(value * scale, form)


def _table(header: str, lines: Iterable[str]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    first, *rest = header.split("|")
    table = Table(first, *(Column(name, justify="right") for name in rest), box=None)
    for line in lines:
        table.add_row(*line.split("|"))
    if table.row_count:
        Console(width=160).print("", table)


def _verdict(result: "Benchmark") -> str:
    if wrong := sorted({each.backend for each in result.checks if not each.passed}):
        return f"Wrong on this hardware: {', '.join(wrong)}. Do not use it here."
    fused = (result.speedup(s, "xla") for s in result.losses if s.backend == "pallas")
    gains = [gain for gain in fused if gain]
    if not gains:
        return "The XLA back end is right on this hardware. No fused kernel ran."
    advice = "`jaxpriv train --backend pallas` turns it on"
    return (
        f"The fused kernel is right on this hardware, and {min(gains):.1f} to {max(gains):.1f} "
        f"times as fast as XLA. Where it gains, {advice}."
    )
