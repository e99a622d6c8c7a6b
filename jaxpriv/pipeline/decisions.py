"""Whether a run passed, as its folder stores that."""

import hashlib
import json
from typing import Any

import jax
import numpy as np

from jaxpriv.audit.passing import Decision, decide
from jaxpriv.config import DefenceConfig
from jaxpriv.errors import JaxprivError
from jaxpriv.release.certificate import Certificate
from jaxpriv.runs.folder import AUDIT, CERTIFICATE, DECISION, Run
from jaxpriv.stats.limits import resolve_limits

UNFINISHED = "The run has not finished its audit. Run its train command again."
OF_OTHER_WEIGHTS = "Its certificate is of other weights."
_FROM_EARLIER = "An earlier jaxpriv trained it: run its train command again to have it judged anew."


def read_certificate(run: Run) -> Certificate | None:
    content = run.read_file(CERTIFICATE)
    try:
        return None if content is None else Certificate.from_dict(json.loads(content))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise JaxprivError(
            f"{run.folder / CERTIFICATE} is damaged, or from a later jaxpriv: {error!r}"
        ) from error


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
    for each in filter(None, [*figures["code"]["private"].values(), figures["code"]["joint"]]):
        if each["bound"] is not None:  # It left out the people with copies, who may all leak.
            each["bound"] += (
                (1 - each["bound"]) * each["copied"] / (each["people"] + each["copied"])
            )
    obstacle = certificate.failure if certificate.max_leak == limit else OF_OTHER_WEIGHTS
    passed, reasons = decide(figures | {"obstacles": [obstacle] if obstacle else []}, limits)
    return Decision(passed, [*reasons, *[_FROM_EARLIER] * (not passed)])
