"""What a newly trained attacker gets out of a set of features."""

from jaxpriv.audit.core import audit
from jaxpriv.audit.files import write_report
from jaxpriv.audit.results import Audit

__all__ = ["Audit", "audit", "write_report"]
