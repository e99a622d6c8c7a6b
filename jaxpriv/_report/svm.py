"""The results of ``jaxpriv svm``, as sentences and as a page."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from jaxpriv._report.page import fill_template
from jaxpriv._report.wording import percent


def columns(figures: Mapping[str, Any]) -> tuple[str, ...]:
    true_epsilon = f"True ε per {figures['unit']}"
    return "Method", "Kernel", "ε asked", true_epsilon, "δ", "Accuracy", "Balanced"


def amount(epsilon: float) -> str:
    return f"{epsilon:,.0f}" if epsilon >= 100 else f"{epsilon:.3g}"


def cells(fit: Mapping[str, Any]) -> tuple[str, ...]:
    """One row under `columns`."""
    scores = fit["accuracy"], fit["balanced_accuracy"]
    shown = ("not scored", "") if None in scores else map(percent, scores)
    epsilons = amount(fit["epsilon"]), amount(fit["image_epsilon"])
    return fit["method"], fit["kernel"], *epsilons, f"{fit['delta']:g}", *shown


def spending(figures: Mapping[str, Any]) -> str:
    spent = figures["spent"]
    sentence = (
        f"The whole sweep spent ε = {amount(spent['epsilon'])} at δ = {spent['delta']:g}, for one "
        f"{figures['unit']} {spent['neighbours']}."
    )
    if figures["paper_rows"]:
        sentence += (
            f" The PrivateSVC fits alone spent ε = {amount(spent['private_svc_epsilon'])}, for one "
            "image added or removed."
        )
    return sentence


def cautions(figures: Mapping[str, Any]) -> Iterator[str]:
    if not figures["spent"]["labels_protected"]:
        yield (
            "Noise per pixel is far weaker than its ε suggests, and does not protect the labels "
            "at all."
        )
    item = figures["item"]
    if figures["unit"] != "person":
        yield (
            f"ε covers one {item} and not one person: someone who is in k {item}s is covered by "
            "about k times ε, and a larger δ. To cover people, name their column with --group."
        )
    if not figures["test_rows"]:
        yield (
            f"Nothing was scored, since a score gives its test {item}s away. If your test split "
            "may be public, pass --public-test."
        )
    elif not figures["benchmark"]:
        yield f"The test {item}s were declared public. No ε covers them."


_MAX_CONFUSED_CLASSES = 20


def render_svm_report(figures: Mapping[str, Any], noised: Sequence[Mapping[str, Any]]) -> str:
    """One self-contained page, from the contents of svm.json and the images to show."""
    return fill_template(
        "svm.html",
        **figures,
        columns=columns(figures),
        amount=amount,
        cells=cells,
        spending=spending(figures),
        cautions=list(cautions(figures)),
        plot=_plot(figures) if figures["test_rows"] else None,
        max_confused=_MAX_CONFUSED_CLASSES,
        noised=noised,
    )


def _plot(figures: Mapping[str, Any]) -> str:
    """Accuracy against the true ε, as an embedded SVG."""
    figure = Figure(figsize=(8, 4), layout="constrained")
    across = f"true ε per {figures['unit']}"
    axes = figure.add_subplot(xlabel=across, ylabel="test accuracy, %", ylim=(0, 102))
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
