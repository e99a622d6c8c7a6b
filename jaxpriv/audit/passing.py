"""The one place that decides whether a run or an audit passes. docs/audit.md has the rules."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxpriv.errors import LimitNotMetError
from jaxpriv.reporting.wording import Figures, combination, percent, span
from jaxpriv.stats.limits import Limits, joint_name

OUT_OF_STEP = (
    "Nothing shows that the rows are in the order of their labels: the features tell next to "
    "nothing of any column. In different orders they would seem to leak nothing. Name the rows in "
    "both files, or give a --target that the features hold."
)


class Decision(NamedTuple):
    """``passed`` is None if there was no limit. Otherwise it is whether there are no reasons."""

    passed: bool | None
    reasons: Sequence[str] = ()

    def require(self, opening: str = "") -> None:
        if self.passed is False:
            raise LimitNotMetError(opening + " ".join(self.reasons))


def decide(figures: Figures, limits: Limits | None) -> Decision:
    """Judges the contents of an audit.json, of which any part may be missing."""
    if limits is None:
        return Decision(None, [])
    reasons = list(figures.get("obstacles") or _reasons(figures, limits))
    return Decision(not reasons, reasons)


def _reasons(figures: Figures, limits: Limits) -> Iterator[str]:
    code = figures.get("code") or {}
    audited, certified = figures.get("private", {}), code.get("private", {})
    for name, limit in limits.columns.items():
        yield from _of_secret(name, limit, audited.get(name), certified.get(name))
    if len(limits.columns) > 1:
        name, found, bound = joint_name(limits.columns), figures.get("joint"), code.get("joint")
        limit = limits.joint((bound or found or {"chance": 0})["chance"])
        yield from _of_secret(name, limit, found, bound)
    for title, leaks in figures.get("name_columns", {}).items():
        for name, found in leaks.items():
            if found["verdict"] == "leak" and found["interval"][1] > limits.columns[name]:
                yield (
                    f"The column {title!r} of the feature file gives {name} away, at "
                    f"{percent(found['leak'])}. Remove it, or name the rows at random."
                )
    if figures.get("in_step") is False:
        yield OUT_OF_STEP


def _of_secret(
    name: str, limit: float, found: Figures | None, certified: Figures | None
) -> Iterator[str]:
    if limit >= 1:
        pass  # No leak is greater.
    elif certified:
        yield from _by_certificate(name, limit, certified)
    elif not found:
        yield f"The leak of {name} has been neither certified nor measured."
    elif found["interval"][1] > limit:
        state = "is exceeded" if found["interval"][0] > limit else "is not shown to be met"
        yield (
            f"The limit of {percent(limit)} for {name} {state}: its leak is "
            f"{percent(found['leak'])} ({span(found['interval'])})."
        )
    if not found:
        return
    if (on_training := found.get("training_leak") or 0) > limit:
        yield (
            f"The templates of the training rows leak {name} at up to {percent(on_training)}, "
            f"above the limit of {percent(limit)}."
        )
    combinations = found.get("combinations") or filter(None, [found["worst_combination"]])
    worst = max(combinations, key=lambda each: each["interval"][0], default=None)
    if worst and worst["targets"] and worst["interval"][0] > limit:
        yield (
            f"Where {combination(worst['targets'])}, {name} leaks at {percent(worst['leak'])} "
            f"({span(worst['interval'])}), above the limit of {percent(limit)}."
        )
    yield from (f"{name}: {warning}" for warning in found["warnings"])
    if certified and certified["bound"] is not None and found["interval"][0] > certified["bound"]:
        yield (
            f"Attackers read {name} at {span(found['interval'])}, which contradicts its "
            f"certificate of {percent(certified['bound'])}."
        )


def _by_certificate(name: str, limit: float, certified: Figures) -> Iterator[str]:
    bound, opening = certified["bound"], f"The limit of {percent(limit)} for {name} is not shown"
    if bound is None:
        shown = f"{certified['people']:,} test people give no certificate"
    elif bound > limit:
        shown = f"the certificate is {percent(bound)}, and chance {percent(certified['chance'])}"
    else:
        return
    yield f"{opening} to be met: {shown}. {_cause(certified)}"


def _cause(certified: Figures) -> str:
    aim, people, needed = certified["aim"], certified["people"], certified["people_needed"]
    if aim <= certified["chance"]:
        return "No certificate can be as low as chance."
    if certified["copied"] > people / 2:
        return (
            f"{certified['copied']:,} have copies of other people's rows. If those are one "
            "person's, say so with --group."
        )
    if needed is None:
        return "Too many combinations of the targets lack people of some private class."
    if people < needed:
        return f"A bound of {percent(aim)} needs about {needed:,} test people, and has {people:,}."
    if certified["untested_share"] > (aim - certified["chance"]) / 2:
        return "Some private classes are too rare among the test people, and count as leaked."
    return f"The code seems to leak on these {people:,} test people."
