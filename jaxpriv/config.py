"""The settings of a run, as frozen dataclasses, and the presets."""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self, TypedDict, get_args, get_origin, get_type_hints

from jaxpriv.errors import JaxprivError

Architecture = Literal["tiny", "small", "resnet18", "resnet34", "resnet50", "vit"]
Backend = Literal["auto", "xla", "pallas"]
ContrastiveLoss = Literal["nt_xent", "supcon", "unicon", "private_supcon", "private_unicon"]
PaperDefence = Literal["both", "attribute", "reconstruction", "none"]
Defence = Literal["certified", "erase", PaperDefence]
Dependence = Literal["dcor", "hsic"]
# One limit for every private column, or pairs of a column and its limit. None stands for the rest.
MaxLeak = float | tuple[tuple[str | None, float], ...] | None
Optimizer = Literal["sgd", "adamw", "muon"]
Precision = Literal["auto", "float32", "bfloat16"]
Preset = Literal["quick", "paper"]


class _Traits(NamedTuple):
    """What the rest of a run needs to know of a defence.

    Attributes:
        is_tuned: It is chosen on the validation people to meet a limit, and always held to one.
        has_bound: Its leak is certified.
        erases: It releases a real vector from a flow, with or without targets.
        hides_attribute: An obfuscator trains against an adversary.
        hides_input: An obfuscator trains against its dependence on the input.
    """

    is_tuned: bool = False
    has_bound: bool = False
    erases: bool = False
    hides_attribute: bool = False
    hides_input: bool = False


_TRAITS = {
    "certified": _Traits(is_tuned=True, has_bound=True),
    "erase": _Traits(is_tuned=True, erases=True),
    "both": _Traits(hides_attribute=True, hides_input=True),
    "attribute": _Traits(hides_attribute=True),
    "reconstruction": _Traits(hides_input=True),
    "none": _Traits(),
}
_OF_OBFUSCATORS = (
    "dependence",
    "reconstruction_weight",
    "attribute_weight",
    "given_targets",
    "template_size",
)


def check_max_leak(limits: Any) -> MaxLeak:
    """A number, a mapping from columns to numbers or its pairs, in the form that a run stores."""
    if limits is None:
        return None
    if isinstance(limits, Mapping | list | tuple):
        pairs = [(name, _check_limit(limit)) for name, limit in dict(limits).items()]
        return tuple(sorted(pairs, key=str)) or None
    return _check_limit(limits)


def _check_limit(limit: Any) -> float:
    if not (isinstance(limit, numbers.Real) and 0 <= float(limit) <= 1):
        raise JaxprivError(f"`max_leak` is a leak between 0 and 1, such as 0.55; got {limit!r}.")
    return float(limit)


class _Settings:
    """Checks choices and numbers on construction. Every number is finite and not negative."""

    def __post_init__(self) -> None:
        for name, kind in get_type_hints(type(self)).items():
            value = getattr(self, name)
            if get_origin(kind) is Literal and value not in get_args(kind):
                choices = ", ".join(get_args(kind))
                raise JaxprivError(f"{name} must be one of {choices}; got {value!r}.")
            if kind in (int, float) and not 0 <= value < math.inf:
                raise JaxprivError(f"{name} must be finite and not negative; got {value}.")

    def _require_positive(self, *names: str) -> None:
        for name in names:
            if getattr(self, name) <= 0:
                raise JaxprivError(f"{name} must be positive; got {getattr(self, name)}.")

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """The inverse of ``dataclasses.asdict``. Absent settings take their defaults."""
        kinds = get_type_hints(cls)
        return cls(
            **{
                name: kinds[name].from_dict(value) if isinstance(value, Mapping) else value
                for name, value in values.items()
            }
        )

    def replace(self, **changes: Any) -> Self:
        """A copy with some settings changed. ``None`` leaves those that cannot be None."""
        kinds = get_type_hints(type(self))
        given = {
            name: value
            for name, value in changes.items()
            if value is not None or type(None) in get_args(kinds.get(name))
        }
        return dataclasses.replace(self, **given)  # type: ignore[type-var]


@dataclass(frozen=True)
class Schedule(_Settings):
    """How one stage is optimised: a linear warm-up, then cosine decay to zero.

    Attributes:
        min_steps: Small data sets get as many further epochs as it takes to reach this.
        batch_size: Rows in a step, over all devices together.
        warmup: The share of the steps over which the learning rate rises.
    """

    epochs: int
    batch_size: int
    optimizer: Optimizer
    learning_rate: float
    weight_decay: float
    min_steps: int = 0
    warmup: float = 0.05

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("batch_size", "learning_rate")

    def steps(self, rows: int) -> int:
        """The length of the stage on so many training rows, in whole epochs."""
        per_epoch = rows // self.batch_size
        return per_epoch * max(self.epochs, math.ceil(self.min_steps / per_epoch))


@dataclass(frozen=True)
class Augmentation(_Settings):
    """The random changes that make a view of an image.

    Attributes:
        min_area: A crop keeps between this share of the image and all of it.
        flip: Mirror half the views. ``None`` means on for CelebA only, since a mirror changes
            the label of a digit, a letter or an X-ray.
        colour: Brightness, contrast and saturation are each scaled by up to this much.
        grey: The share of the views that lose their colour.
        erase: The side of a square that is blanked in each view, as a share of the image's.
    """

    min_area: float = 0.7
    flip: bool | None = None
    colour: float = 0.2
    grey: float = 0.0
    erase: float = 0.25


@dataclass(frozen=True)
class VitConfig(_Settings):
    """The shape of a vision transformer. ``init`` sets it from the weights.

    Attributes:
        hidden: The width of a block's perceptron.
        registers: Further tokens, which belong to no patch.
        epsilon: Of the layer normalisations.
        mean, deviation: Of red, green and blue in 0..1, by which pixels are normalised.
    """

    width: int = 192
    depth: int = 6
    heads: int = 3
    hidden: int = 768
    patch: int = 8
    registers: int = 0
    epsilon: float = 1e-6
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    deviation: tuple[float, ...] = (0.5, 0.5, 0.5)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("width", "heads", "patch")
        for name in ("mean", "deviation"):  # JSON has only lists, which `jit` cannot hash.
            object.__setattr__(self, name, tuple(map(float, getattr(self, name))))


@dataclass(frozen=True)
class EncoderConfig(_Settings):
    """The contrastive stage.

    Attributes:
        image_size: The side that images are resized to. ``None`` leaves it to the data set.
        init: Where the weights start: a run folder, a safetensors file or a hub name.
        precision: Of the activations. ``"auto"`` is bfloat16 on accelerators, float32 on CPUs.
    """

    architecture: Architecture = "tiny"
    image_size: int | None = None
    init: str | None = None
    loss: ContrastiveLoss = "supcon"
    temperature: float = 0.2
    precision: Precision = "auto"
    augmentation: Augmentation = Augmentation()
    schedule: Schedule = Schedule(12, 64, "muon", 0.005, 0.1, min_steps=200)
    vit: VitConfig = VitConfig()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("temperature")

    @property
    def is_frozen(self) -> bool:
        """Whether the weights of ``init`` are used as they are."""
        return self.init is not None and not (self.schedule.epochs or self.schedule.min_steps)


@dataclass(frozen=True)
class DefenceConfig(_Settings):
    """The stage that trains a classifier on frozen features, and any obfuscator before it.

    Attributes:
        max_leak: The limit on the leak of all private columns, or a mapping from some to theirs.
            A certified run has default limits, and the paper's defences have none.
        rivals: A certified run also trains the paper's defences, for its report's plot.
        reconstruction_weight: γ of the dependence between inputs and templates (Eq. 9).
        attribute_weight: γ of the adversary's loss (Eq. 20).
        given_targets: Penalise only what templates tell beyond the targets. The paper does not.
        feature_noise: Added in training to an encoder's standardised features. The encoder has
            seen these rows, and without noise the stage learns them by heart.
    """

    kind: Defence = "certified"
    dependence: Dependence = "dcor"
    reconstruction_weight: float = 2.0
    attribute_weight: float = 1.0
    given_targets: bool = True
    feature_noise: float = 0.5
    template_size: int = 32
    schedule: Schedule = Schedule(10, 128, "adamw", 0.002, 0.01, min_steps=600)
    max_leak: MaxLeak = None
    rivals: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("template_size")
        object.__setattr__(self, "max_leak", check_max_leak(self.max_leak))
        for name in _OF_OBFUSCATORS if self.traits.is_tuned else ():
            is_its_own = self.traits.erases and name == "template_size"
            if getattr(self, name) != getattr(DefenceConfig, name) and not is_its_own:
                raise JaxprivError(
                    f"{name} sets the paper's defences, and not `defence={self.kind!r}`. "
                    "Leave it out, or pass `defence='both'`."
                )

    @property
    def traits(self) -> _Traits:
        return _TRAITS[self.kind]

    @property
    def has_limits(self) -> bool:
        return self.traits.is_tuned or self.max_leak is not None

    @property
    def obfuscates(self) -> bool:
        return self.traits.hides_attribute or self.traits.hides_input


@dataclass(frozen=True)
class Config(_Settings):
    """Everything but the data that decides a run's result. The defaults are the quick preset.

    Attributes:
        backend: The kernels that every loss of the run uses.
    """

    encoder: EncoderConfig = EncoderConfig()
    defence: DefenceConfig = DefenceConfig()
    seed: int = 0
    backend: Backend = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.seed >= 2**32:
            raise JaxprivError(f"seed must be below 2**32; got {self.seed}.")


_PRESETS = {
    "quick": Config(),
    "paper": Config(
        EncoderConfig(
            architecture="resnet18",
            image_size=128,
            temperature=0.1,
            augmentation=Augmentation(min_area=0.2, colour=0.4, grey=0.2, erase=0.0),
            schedule=Schedule(100, 128, "sgd", 0.1, 1e-4, warmup=0.0),
        ),
        DefenceConfig(schedule=Schedule(20, 128, "adamw", 0.001, 0.01, 600)),
    ),
}


def default_defence(has_targets: bool) -> Defence:
    return "certified" if has_targets else "erase"


def preset(name: Preset = "quick", defence: Defence = "certified") -> Config:
    """A preset, with the contrastive loss and template size that go with the defence."""
    if name not in _PRESETS:
        raise JaxprivError(f"preset must be one of {', '.join(_PRESETS)}; got {name!r}.")
    config = _PRESETS[name]
    traits = DefenceConfig(defence).traits
    size = 64 if traits.erases else 128 if name == "paper" and not traits.is_tuned else None
    settings = config.defence.replace(kind=defence, template_size=size)
    loss = "private_unicon" if settings.traits.hides_attribute else None
    return config.replace(encoder=config.encoder.replace(loss=loss), defence=settings)


class Options(TypedDict, total=False):
    """The usual settings under the names of ``jaxpriv train``'s options. None leaves one as it is.

    ``epochs`` are the encoder's or, on features, the defence's. ``encoder`` is its architecture.
    """

    epochs: int | None
    seed: int | None
    backend: Backend | None
    encoder: Architecture | None
    init: str | None
    loss: ContrastiveLoss | None
    temperature: float | None
    flip: bool | None
    max_leak: float | Mapping[str, float] | MaxLeak
    dependence: Dependence | None
    reconstruction_weight: float | None
    attribute_weight: float | None
    template_size: int | None
    rivals: bool | None


def with_options(config: Config, options: Options, *, on_images: bool) -> Config:
    """The settings, with each option put where it belongs."""
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"There is no setting {min(unknown)!r}.")
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if not on_images and (
        wrong := given.keys() & {"encoder", "init", "loss", "temperature", "flip"}
    ):
        raise JaxprivError(f"`{min(wrong)}` is for images, and cannot go with `features`.")

    def taken(*names: str) -> dict[str, Any]:
        return {name: given.pop(name) for name in names if name in given}

    # A number of epochs that was asked for is not stretched.
    length = taken("epochs") | {"min_steps": 0} if "epochs" in given else {}
    encoder = config.encoder.replace(
        architecture=given.pop("encoder", None),
        augmentation=config.encoder.augmentation.replace(**taken("flip")),
        schedule=config.encoder.schedule.replace(**length if on_images else {}),
        **taken("init", "loss", "temperature"),
    )
    config = config.replace(encoder=encoder, **taken("seed", "backend"))
    schedule = config.defence.schedule.replace(**{} if on_images else length)
    return config.replace(defence=config.defence.replace(schedule=schedule, **given))
