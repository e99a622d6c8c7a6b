"""A private SVM sweep in plain words, for the report and the terminal."""

from collections.abc import Iterator, Mapping
from typing import Any

from jaxpriv.reporting.wording import percent

COLUMNS = "Method", "Kernel", "ε asked", "True ε per image", "δ", "Accuracy"


def amount(epsilon: float) -> str:
    return f"{epsilon:,.0f}" if epsilon >= 100 else f"{epsilon:.3g}"


def cells(fit: Mapping[str, Any]) -> tuple[str, ...]:
    """One row under `COLUMNS`."""
    accuracy = "not scored" if fit["accuracy"] is None else percent(fit["accuracy"])
    epsilons = amount(fit["epsilon"]), amount(fit["image_epsilon"])
    return fit["method"], fit["kernel"], *epsilons, f"{fit['delta']:g}", accuracy


def spending(figures: Mapping[str, Any]) -> str:
    spent = figures["spent"]
    sentence = (
        f"The whole sweep spent ε = {amount(spent['epsilon'])} at δ = {spent['delta']:g}, for one "
        f"image {spent['neighbours']}."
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
    yield (
        "ε covers one image and not one person: someone who is in k images is covered by about k "
        "times ε, and a larger δ."
    )
    if not figures["test_rows"]:
        yield (
            "Nothing was scored, since a score gives its test images away. If your test split may "
            "be public, pass --public-test."
        )
    elif not figures["benchmark"]:
        yield "The test images were declared public. No ε covers them."
