"""What an audit finds, under the keys of audit.json, and the one rule for whether that passes."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from jaxpriv._report.wording import Figures, combination, percent, span
from jaxpriv._stats.leak import Verdict
from jaxpriv._stats.limits import Limits, joint_name
from jaxpriv.errors import LimitNotMetError

OUT_OF_STEP = (
    "Nothing shows that the rows are in the order of their labels: the features tell next to "
    "nothing of any column. In different orders they would seem to leak nothing. Name the rows in "
    "both files, or give a `targets` that the features hold."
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
            "person's, say so with `group`."
        )
    if needed is None:
        return "Too many combinations of the targets lack people of some private class."
    if people < needed:
        return f"A bound of {percent(aim)} needs about {needed:,} test people, and has {people:,}."
    if certified["untested_share"] > (aim - certified["chance"]) / 2:
        return "Some private classes are too rare among the test people, and count as leaked."
    return f"The code seems to leak on these {people:,} test people."


FORMAT_VERSION = 1

Interval = tuple[float, float]


@dataclass(frozen=True)
class Combination:
    """The leak among the rows that share one value of every target."""

    targets: dict[str, str]
    rows: int
    leak: float
    interval: Interval


@dataclass(frozen=True)
class Question:
    """The leak of one yes-or-no question about a secret. Its chance is a half."""

    asks: str
    leak: float
    interval: Interval


@dataclass(frozen=True)
class NameLeak:
    """The leak from a column of a feature file that names its rows."""

    leak: float
    interval: Interval
    verdict: Verdict


@dataclass(frozen=True)
class Untested:
    """Private classes with too few people, or no second class, in one combination of targets."""

    targets: dict[str, str]
    classes: list[str]
    rows: int


@dataclass(frozen=True)
class Control:
    """The same attack where the answer is known."""

    leak: float
    interval: Interval
    passed: bool


@dataclass(frozen=True)
class AttributeLeak:
    leak: float
    interval: Interval
    chance: float
    bound: float | None  # An audit certifies nothing; a certified run fills this in.
    verdict: Verdict
    auc: float | None
    accuracy: float
    majority_share: float
    total: float  # Balanced accuracy from the features and the targets together.
    targets_alone: float
    worst_combination: Combination | None
    combinations: list[Combination]
    worst_class: Question | None
    worst_threshold: Question | None
    untested: list[Untested]
    untested_share: float
    attackers: dict[str, float]
    controls: dict[str, Control]
    warnings: list[str]
    limit: float | None = None
    training_leak: float | None = None  # Of the templates of a run's own training rows.


@dataclass(frozen=True)
class TargetScore:
    accuracy: float
    majority_share: float
    by_private_class: dict[str, dict[str, float]] = field(default_factory=dict)


@dataclass(frozen=True)
class Reconstruction:
    """Each floor is the score of a decoder that knows only the targets."""

    ssim: float
    ssim_floor: float
    ssim_gain_interval: Interval
    ms_ssim: float
    ms_ssim_floor: float
    ms_ssim_scales: int
    psnr: float
    psnr_floor: float
    decoder: str
    decoders: dict[str, dict[str, float]]
    images: int
    size: tuple[int, int]


@dataclass(frozen=True)
class Linking:
    """How often a person's second row is ranked above a stranger's, and above a line-up."""

    auc: float
    auc_floor: float
    auc_gain_interval: Interval
    top1: float
    top1_floor: float
    line_up: int
    people: int


@dataclass(frozen=True)
class Gain:
    """A ridge probe's AUC above a half, among rows that are alike in targets and secrets."""

    gain: float
    of_originals: float | None


@dataclass(frozen=True)
class Utility:
    """``kept`` is the gain on all the other ``columns``, as a share of the originals'."""

    neighbour_recall: float | None
    kept: float | None
    columns: dict[str, Gain]


@dataclass(frozen=True)
class Exhibits:
    """Rows of the user's data that the report draws. They never go into audit.json."""

    points: np.ndarray
    point_labels: dict[str, np.ndarray]
    pictures: np.ndarray | None  # Originals, reconstructions and floors: (3, count, h, w, c).


@dataclass(frozen=True)
class Audit:
    """All the evidence, and what follows from it.

    Attributes:
        joint: The attack on the combinations of several private columns, if they have a limit.
        name_columns: By title and private column, the leak of what names the feature file's rows.
        in_step: Whether the rows are known or shown to be in their labels' order. None if that is
            only the caller's codeword, and nothing could test it.
        obstacles: What ruled a pass out before anything was trained or measured.
        code: A certified run's certificate.json.
        erasure: An erasing run's strength, and how its leak moves.
        passed: None if there was no limit.
        reasons: Why it did not pass.
    """

    target: dict[str, TargetScore] = field(default_factory=dict)
    private: dict[str, AttributeLeak] = field(default_factory=dict)
    joint: AttributeLeak | None = None
    reconstruction: Reconstruction | None = None
    reidentification: Linking | None = None
    name_columns: dict[str, dict[str, NameLeak]] = field(default_factory=dict)
    in_step: bool | None = None
    data: dict[str, int | None] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    exhibits: Exhibits | None = field(default=None, repr=False, compare=False)
    obstacles: list[str] = field(default_factory=list)
    code: dict[str, Any] | None = None
    erasure: dict[str, Any] | None = None
    utility: Utility | None = None
    passed: bool | None = None
    reasons: list[str] = field(default_factory=list)

    @property
    def decision(self) -> Decision:
        return Decision(self.passed, self.reasons)

    def with_training_leaks(self, leaks: Sequence[float]) -> Self:
        """With one for each private column and then for their combinations, or with none."""
        if not leaks:
            return self
        each = zip(self.private.items(), leaks, strict=False)
        private = {name: replace(found, training_leak=leak) for (name, found), leak in each}
        joint = self.joint and replace(self.joint, training_leak=leaks[-1])
        return replace(self, private=private, joint=joint)

    def judged(self, limits: Limits | None) -> Self:
        """With ``passed``, ``reasons`` and each ``limit``, as `decide` gives them."""
        passed, reasons = decide(self.to_dict(), limits)
        private, joint = self.private, self.joint
        if limits is not None:
            private = {n: replace(each, limit=limits.columns[n]) for n, each in private.items()}
        if limits is not None and joint is not None:
            certified = (self.code or {}).get("joint") or vars(joint)
            joint = replace(joint, limit=limits.joint(certified["chance"]))
        code = self.code and self.code | {
            "failure": " ".join(reasons) or None,
            "has_passed": self.code["has_passed"] or bool(passed),
        }
        return replace(
            self, private=private, joint=joint, code=code, passed=passed, reasons=list(reasons)
        )

    def to_dict(self) -> dict[str, Any]:
        """The contents of audit.json."""
        figures = asdict(replace(self, exhibits=None), dict_factory=_with_lists)
        del figures["exhibits"]
        return {"format_version": FORMAT_VERSION, **figures}


def _with_lists(items: list[tuple[str, Any]]) -> dict[str, Any]:
    return {key: list(value) if isinstance(value, tuple) else value for key, value in items}
