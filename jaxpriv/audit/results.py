"""What an audit finds. Field names are the keys of audit.json."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from jaxpriv.stats.leak import Verdict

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
    untested: list[Untested]
    untested_share: float
    attackers: dict[str, float]
    controls: dict[str, Control]
    warnings: list[str]


@dataclass(frozen=True)
class TargetScore:
    accuracy: float
    majority_share: float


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
class Exhibits:
    """Rows of the user's data that the report draws. They never go into audit.json."""

    points: np.ndarray
    point_labels: dict[str, np.ndarray]
    pictures: np.ndarray | None  # Originals, reconstructions and floors: (3, count, h, w, c).


@dataclass(frozen=True)
class Audit:
    target: dict[str, TargetScore]
    private: dict[str, AttributeLeak]
    reconstruction: Reconstruction | None
    reidentification: Linking | None
    data: dict[str, int | None]
    notes: list[str]
    exhibits: Exhibits = field(repr=False, compare=False)
    code: dict[str, Any] | None = None  # A certified run's certificate.json.

    def to_dict(self) -> dict[str, Any]:
        """The contents of audit.json."""
        figures = asdict(self, dict_factory=_with_lists)
        del figures["exhibits"]
        return {"format_version": FORMAT_VERSION, **figures}


def _with_lists(items: list[tuple[str, Any]]) -> dict[str, Any]:
    return {key: list(value) if isinstance(value, tuple) else value for key, value in items}
