"""What is known of a fitted code. Field names are the keys of certificate.json."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self

from jaxpriv.config import MaxLeak, check_max_leak


@dataclass(frozen=True)
class Bound:
    """The certificate of one private column, or of several together.

    Attributes:
        copied: The test people who have a copy of another person's record.
        untested_share: The part of the bound that is cells counted as fully leaked.
        people_needed: Roughly, for a bound of ``aim`` on a code that leaks nothing.
        leak_of_five: Measured from five rows of each person. No bound covers that.
    """

    chance: float
    bound: float | None
    people: int
    copied: int
    untested_share: float
    aim: float
    people_needed: int | None
    leak_of_five: float | None


@dataclass(frozen=True)
class Point:
    """A way of sharing that was tried, with its scores on the validation people."""

    name: str
    kind: Literal["chosen", "code", "labels", "paper"]
    accuracy: float
    excess: float
    kept: float


@dataclass(frozen=True)
class Certificate:
    """The defaults are what a certificate of 0.2.0 means by leaving a key out.

    Attributes:
        private: Empty if people are not known.
        training_leaks: Of the training rows' own templates, for each secret in turn.
        constant_share: Of the rows that get the commonest labels, whatever their input.
        failure: Why the run did not pass, if it did not.
        has_passed: Whether it ever did, so that the code may be in use.
        weights, data: Digests of the weights and code, and of the data, that this belongs to.
        codes_tested: How many codes of this run folder the test people have met.
    """

    words: int
    bits: int
    confidence: float
    private: dict[str, Bound]
    joint: Bound | None
    trade_off: list[Point]
    notes: list[str]
    training_leaks: list[float] = field(default_factory=list)
    constant_share: float = 0.0
    max_leak: MaxLeak = None
    failure: str | None = None
    has_passed: bool = False
    weights: str | None = None
    data: str | None = None
    codes_tested: int = 1

    def to_dict(self) -> dict[str, Any]:
        return json.loads(json.dumps(asdict(self)))

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        typed: dict[str, Any] = {
            "private": {name: Bound(**each) for name, each in stored["private"].items()},
            "joint": stored["joint"] and Bound(**stored["joint"]),
            "trade_off": [Point(**each) for each in stored["trade_off"]],
            "has_passed": stored.get("has_passed", stored["failure"] is None),
            "max_leak": check_max_leak(stored["max_leak"]),
        }
        return cls(**stored | typed)
