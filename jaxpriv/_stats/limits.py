"""The limit on each private column's leak, and on that of their combinations."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxpriv.config import MaxLeak
from jaxpriv.errors import JaxprivError

DEFAULT_SHARE = 0.2  # Of the way from chance to 1.
# A gain over the floor counts as a finding when its whole interval lies above these.
_SSIM_MARGIN = 0.01
_LINKING_MARGIN = 0.02
# Images pass only if the interval also ends below this. Unprotected face features gain about 0.035.
_SSIM_PASS = 0.02


class Limits(NamedTuple):
    """A limit for every private column.

    Attributes:
        given: The columns whose limit the user set.
        share: The most of the way from chance to 1 that any column may go.
    """

    columns: dict[str, float]
    given: frozenset[str]
    share: float

    def joint(self, chance: float) -> float:
        """The limit for the columns' combinations, whose own ``chance`` is lower than any's."""
        return limit_at(chance, self.share)


def limit_at(chance: float, share: float = DEFAULT_SHARE) -> float:
    return round(chance + share * (1 - chance), 12)


def joint_name(columns: Mapping[str, object]) -> str:
    return f"{' and '.join(columns)} together"


def resolve_limits(max_leak: MaxLeak, chance_levels: Mapping[str, float]) -> Limits:
    """The limits that a setting means for private columns with these chance levels."""
    asked: dict[str | None, Any] = (
        dict(max_leak) if isinstance(max_leak, tuple) else {None: max_leak}
    )
    for_the_rest = asked.pop(None, None)
    given = {_column(str(name), chance_levels): limit for name, limit in asked.items()}
    if len(given) < len(asked):
        raise JaxprivError("`max_leak` sets the limit of one column twice.")
    if for_the_rest is not None:
        rest = {name: chance for name, chance in chance_levels.items() if name not in given}
        if len(set(rest.values())) > 1:
            levels = " and ".join(f"{chance:.3g} for {name}" for name, chance in rest.items())
            each = {name: float(f"{limit_at(chance):.3g}") for name, chance in rest.items()}
            raise JaxprivError(
                f"One limit of {for_the_rest:g} cannot serve columns whose chance levels differ: "
                f"{levels}. Give each its own, as in: `max_leak={each}`"
            )
        given |= dict.fromkeys(rest, for_the_rest)
    columns = {name: given.get(name, limit_at(chance)) for name, chance in chance_levels.items()}
    shares = ((columns[name] - chance) / (1 - chance) for name, chance in chance_levels.items())
    return Limits(columns, frozenset(given), max(shares, default=DEFAULT_SHARE))


def _column(name: str, columns: Mapping[str, float]) -> str:
    """As in a table, letter case does not matter. Neither do a column's bins."""
    if name in columns:
        return name
    spellings = {each: (each.casefold(), each.rpartition(":")[0].casefold()) for each in columns}
    fitting = [each for each in columns if name.casefold() in spellings[each]]
    if len(fitting) != 1:
        raise JaxprivError(
            f"`max_leak` names {name!r}, which is not one of the private columns: "
            f"{', '.join(columns)}."
        )
    return fitting[0]


def images_leak(figures: Mapping[str, Any]) -> bool:
    drawn = figures["reconstruction"]
    return drawn is not None and drawn["ssim_gain_interval"][0] > _SSIM_MARGIN


def people_link(figures: Mapping[str, Any]) -> bool:
    linked = figures["reidentification"]
    return linked is not None and linked["auc_gain_interval"][0] > _LINKING_MARGIN


def images_are_hidden(figures: Mapping[str, Any]) -> bool:
    drawn = figures["reconstruction"]
    return drawn is not None and drawn["ssim_gain_interval"][1] < _SSIM_PASS
