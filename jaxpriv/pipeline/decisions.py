"""Whether a run passed, as its folder stores that."""

import hashlib
import json
from typing import Any

import jax
import numpy as np

from jaxpriv.audit.passing import Decision, decide
from jaxpriv.config import DefenceConfig
from jaxpriv.release.certificate import Certificate
from jaxpriv.runs.folder import AUDIT, CERTIFICATE, DECISION, Run
from jaxpriv.stats.limits import resolve_limits

UNFINISHED = "The run has not finished its audit. Run its train command again."


def read_certificate(run: Run) -> Certificate | None:
    content = run.read_file(CERTIFICATE)
    return None if content is None else Certificate.from_dict(json.loads(content))


def digest_of(weights: Any, code: bytes) -> str:
    """Ties a certificate to all that makes a template."""
    hashed = hashlib.sha256(code)
    for leaf in jax.tree.leaves(weights):
        hashed.update(np.ascontiguousarray(leaf).data)
    return hashed.hexdigest()[:24]


def stored_decision(run: Run) -> Decision:
    """The one that its audit ended with. 0.2.0 stored none, so its evidence is judged here."""
    settings = DefenceConfig.from_dict(run.record["config"]["defence"])
    if not settings.has_limits:
        return Decision(None)
    if stored := run.record.get(DECISION):
        return Decision(**stored)
    if DECISION in run.record or (certificate := read_certificate(run)) is None:
        return Decision(False, [UNFINISHED])
    figures = json.loads(run.read_file(AUDIT) or "{}") | {"code": certificate.to_dict()}
    found = figures.get("private", {}) | figures["code"]["private"]
    chances = {name: found.get(name, {}).get("chance", 0) for name in run.record["data"]["private"]}
    # Its one limit served every column, whatever their chance levels.
    limit: Any = settings.max_leak
    limits = resolve_limits(None if limit is None else tuple((n, limit) for n in chances), chances)
    return decide(figures | {"obstacles": list(filter(None, [certificate.failure]))}, limits)
