"""The limit on each private column's leak, and on that of their combinations."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxpriv.config import MaxLeak
from jaxpriv.errors import JaxprivError

DEFAULT_SHARE = 0.2  # Of the way from chance to 1.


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


def resolve_limits(max_leak: MaxLeak, chances: Mapping[str, float]) -> Limits:
    """The limits that a setting means for private columns with these chance levels."""
    asked: dict[str | None, Any] = (
        dict(max_leak) if isinstance(max_leak, tuple) else {None: max_leak}
    )
    for_the_rest = asked.pop(None, None)
    given = {_column(str(name), chances): limit for name, limit in asked.items()}
    if len(given) < len(asked):
        raise JaxprivError("--max-leak sets the limit of one column twice.")
    if for_the_rest is not None:
        rest = {name: chance for name, chance in chances.items() if name not in given}
        if len(set(rest.values())) > 1:
            levels = " and ".join(f"{chance:.3g} for {name}" for name, chance in rest.items())
            each = " ".join(f"--max-leak {n}={limit_at(c):.3g}" for n, c in rest.items())
            raise JaxprivError(
                f"One limit of {for_the_rest:g} cannot serve columns whose chance levels differ: "
                f"{levels}. Give each its own, as in: {each}"
            )
        given |= dict.fromkeys(rest, for_the_rest)
    columns = {name: given.get(name, limit_at(chance)) for name, chance in chances.items()}
    shares = ((columns[name] - chance) / (1 - chance) for name, chance in chances.items())
    return Limits(columns, frozenset(given), max(shares, default=DEFAULT_SHARE))


def _column(name: str, columns: Mapping[str, float]) -> str:
    """As in a table, letter case does not matter. Neither do a column's bins."""
    if name in columns:
        return name
    spellings = {each: (each.casefold(), each.rpartition(":")[0].casefold()) for each in columns}
    fitting = [each for each in columns if name.casefold() in spellings[each]]
    if len(fitting) != 1:
        raise JaxprivError(
            f"--max-leak names {name!r}, which is not one of the private columns: "
            f"{', '.join(columns)}."
        )
    return fitting[0]
