"""What a newly trained attacker gets out of a set of features, and whether that passes."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxpriv.audit.core import audit
    from jaxpriv.audit.files import write_report
    from jaxpriv.audit.results import Audit

_HOMES = {"Audit": "results", "audit": "core", "write_report": "files"}
__all__ = ["Audit", "audit", "write_report"]


def __getattr__(name: str) -> Any:
    """Loads on use, since `encode` asks whether a run passed and needs no attacker."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
