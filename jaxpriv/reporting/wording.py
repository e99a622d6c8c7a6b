"""The audit's findings in plain sentences, for the report and the terminal."""

from collections.abc import Mapping
from typing import Any

# A gain over the floor counts as a finding when its whole interval lies above these.
_SSIM_MARGIN = 0.01
_LINKING_MARGIN = 0.02
# Images pass only if the interval also ends below this. Unprotected face features gain about 0.035.
_SSIM_PASS = 0.02


def percent(share: float) -> str:
    return f"{share:.1%}"


def span(interval: list[float]) -> str:
    return f"{100 * interval[0]:.1f} to {percent(interval[1])}"


def combination(targets: Mapping[str, str]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in targets.items()) or "all rows"


def contents(bits: int) -> str:
    """What a code's words hold."""
    detail = f"{bits} bit{'s' * (bits > 1)} of detail"
    return f"the predicted labels and {detail}" if bits else "only the predicted labels"


def images_leak(figures: Mapping[str, Any]) -> bool:
    drawn = figures["reconstruction"]
    return drawn is not None and drawn["ssim_gain_interval"][0] > _SSIM_MARGIN


def people_link(figures: Mapping[str, Any]) -> bool:
    linked = figures["reidentification"]
    return linked is not None and linked["auc_gain_interval"][0] > _LINKING_MARGIN


def headline(figures: Mapping[str, Any]) -> tuple[str, str]:
    """The gravest verdict of the audit, and all its findings in one sentence."""

    def named(verdict: str) -> list[str]:
        return [name for name, found in figures["private"].items() if found["verdict"] == verdict]

    leaked, unclear, clean = named("leak"), named("too little data"), named("no leak found")
    if not figures["private"] and not images_leak(figures):
        drawn = figures["reconstruction"]
        passed = drawn is not None and drawn["ssim_gain_interval"][1] < _SSIM_PASS
        (clean if passed else unclear).append("the images")
    given_away = leaked + ["part of the images"] * images_leak(figures)
    given_away += ["which rows belong to one person"] * people_link(figures)
    clauses = [
        opening + _listed(names, joiner)
        for opening, names, joiner in (
            ("these features give away ", given_away, "and"),
            ("the data is not enough to tell whether the features leak ", unclear, "or"),
            ("newly trained attackers found no leak of ", clean, "or"),
        )
        if names
    ]
    sentence = "; ".join(clauses)
    verdict = "leak" if given_away else "too little data" if unclear else "no leak found"
    bounds = [
        f"{percent(found['bound'])} for {name}"
        for name, found in figures["private"].items()
        if found["bound"] is not None
    ]
    if bounds:
        limits = _listed(bounds, "and")
        sentence += f". The certified limit on one template's leak, beyond the targets, is {limits}"
    return verdict, f"{sentence[0].upper()}{sentence[1:]}."


def _listed(names: list[str], joiner: str) -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} {joiner} {names[-1]}"
