"""One ledger for all the fits on the same records."""

import math
import os
import threading
from typing import Any, Self

from scipy import special

from jaxpriv.errors import JaxprivError
from jaxpriv.svm._mechanism import check_guarantee, gaussian_epsilon, gaussian_mu

_ROUNDING = 1 + 1e-12  # So that three fits at 0.1 fit into 0.3.
_ONE_PROCESS = threading.Lock()


class Budget:
    """The (ε, δ) that all fits given this object may spend together. It refuses the rest.

    Clones and threads share the ledger. A copy in another process cannot, so it refuses every fit.

    Args:
        epsilon: The limit for one record, or with ``groups`` one person, added or removed.
        delta: The δ at which the fits are added up. With 0, only fits with ``delta=0`` are allowed.
    """

    def __init__(self, epsilon: float, delta: float = 1e-5) -> None:
        check_guarantee(epsilon, delta)
        self.epsilon, self.delta = float(epsilon), float(delta)
        self._pure = self._mu = 0.0
        self._unit: str | None = None
        self._process: int | None = os.getpid()

    @property
    def spent(self) -> float:
        """The ε of all fits so far, at this budget's δ."""
        return self._pure + gaussian_epsilon(self._mu, self.delta)

    def charge(self, epsilon: float, delta: float, unit: str = "record") -> None:
        """Records a fit that covers one ``unit``, or raises `JaxprivError` and records nothing."""
        check_guarantee(epsilon, delta)
        if self._process != os.getpid():
            raise JaxprivError(
                "This budget is a copy, from another process or a saved file, and its ledger "
                "cannot be shared. Use n_jobs=1 or joblib's 'threading' backend."
            )
        if epsilon == math.inf:
            raise JaxprivError("A fit that is seeded or has epsilon=inf fits into no budget.")
        if delta and not self.delta:
            raise JaxprivError(f"A budget with delta=0 cannot pay for a fit with delta={delta:g}.")
        with _ONE_PROCESS:
            if self._unit not in (None, unit):
                raise JaxprivError(
                    f"This fit covers a {unit}, and the budget's earlier ones a {self._unit}, so "
                    "they do not add up. Pass the same groups to all of them, or to none."
                )
            pure, mu = self._pure, self._mu
            if delta:
                mu = math.hypot(mu, gaussian_mu(epsilon, delta))
            elif mu:  # From here on the sum is kept in μ, which allows any adaptive order.
                mu = math.hypot(mu, -2 * special.ndtri_exp(special.log_expit(-epsilon)))
            else:
                pure += epsilon
            total = pure + gaussian_epsilon(mu, self.delta)
            if total > self.epsilon * _ROUNDING:
                raise JaxprivError(
                    f"This fit would overspend the budget: it takes the total from epsilon "
                    f"{self.spent:.4g} to {total:.4g}, and the limit is {self.epsilon:.4g}."
                )
            self._pure, self._mu, self._unit = pure, mu, unit

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_process": None}

    def __repr__(self) -> str:
        return f"Budget(epsilon={self.epsilon:g}, delta={self.delta:g})"
