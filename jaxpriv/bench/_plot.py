"""The picture of a benchmark."""

from collections.abc import Sequence
from typing import IO

import pandas as pd
from matplotlib.figure import Figure

from jaxpriv.bench._timing import LossSpeed


def plot_speeds(speeds: Sequence[LossSpeed], device: str, file: IO[bytes], kind: str) -> None:
    """Draws time against rows: a panel for each loss, a line for each back end and dtype."""
    table = pd.DataFrame(list(speeds)).dropna(subset="median_seconds")
    panels = table.groupby("loss", sort=False)
    columns = min(len(panels), 4)
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(3.6 * columns + 2, 3.2 * rows), layout="constrained")
    figure.suptitle(f"Value and gradient on {device}")
    colours = {name: f"C{k}" for k, name in enumerate(table["backend"].unique())}
    dashes = {"float32": "-", "bfloat16": "--", "float16": ":"}
    lines = {}
    for index, (loss, panel) in enumerate(panels, start=1):
        axes = figure.add_subplot(rows, columns, index, title=loss, xlabel="rows", ylabel="ms")
        for (backend, dtype), line in panel.groupby(["backend", "dtype"]):
            line = line.sort_values("n")
            style = {"color": colours[backend], "linestyle": dashes[dtype], "marker": "o"}
            (lines[f"{backend}, {dtype}"],) = axes.loglog(
                line["n"], 1e3 * line["median_seconds"], **style
            )
        sizes = panel["n"].unique()
        axes.set_xticks(sizes, [f"{n:,}" for n in sizes])
        axes.set_xticks([], minor=True)
    figure.legend(lines.values(), lines.keys(), loc="outside right center")
    figure.savefig(file, format=kind, dpi=120, metadata={"Creator": "jaxpriv bench"})
