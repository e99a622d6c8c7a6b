"""The report of a private SVM sweep."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from jaxpriv.reporting import svm_wording
from jaxpriv.reporting.page import fill_template

_MAX_CONFUSED_CLASSES = 20


def render_svm_report(figures: Mapping[str, Any], noised: Sequence[Mapping[str, Any]]) -> str:
    """One self-contained page, from the contents of svm.json and the images to show."""
    return fill_template(
        "svm.html",
        **figures,
        words=svm_wording,
        spending=svm_wording.spending(figures),
        cautions=list(svm_wording.cautions(figures)),
        plot=_plot(figures) if figures["test_rows"] else None,
        max_confused=_MAX_CONFUSED_CLASSES,
        noised=noised,
    )


def _plot(figures: Mapping[str, Any]) -> str:
    """Accuracy against the true ε of an image, as an embedded SVG."""
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="true ε per image", ylabel="test accuracy, %", ylim=(0, 102))
    lines: dict[str, list[tuple[float, float]]] = {}
    for fit in figures["fits"]:
        point = fit["image_epsilon"], 100 * fit["accuracy"]
        lines.setdefault(f"{fit['method']}, {fit['kernel']}", []).append(point)
    for name, points in lines.items():
        axes.semilogx(*zip(*points, strict=True), marker="o", label=name)
    axes.axhline(100 / len(figures["classes"]), color="grey", linestyle=":", label="chance")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
