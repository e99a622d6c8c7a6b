"""What a newly trained attacker gets out of a set of features, and whether that passes."""

from typing import TYPE_CHECKING

from jaxpriv._lazy import on_use

if TYPE_CHECKING:
    from jaxpriv.audit._core import audit
    from jaxpriv.audit._files import write_report
    from jaxpriv.audit._results import Audit

__all__ = ["Audit", "audit", "write_report"]
__getattr__ = on_use(__name__, {"._core": "audit", "._files": "write_report", "._results": "Audit"})
