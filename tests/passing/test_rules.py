"""Each rule of passing, on evidence that breaks it alone."""

import pytest

from jaxpriv._stats.limits import resolve_limits
from jaxpriv.audit._results import decide
from jaxpriv.cli._startup import parse_max_leak
from jaxpriv.errors import JaxprivError

LIMITS = resolve_limits(None, {"s": 0.5})
FOUND = {"leak": 0.51, "interval": [0.48, 0.54], "worst_combination": None, "warnings": []}
BOUND = {"chance": 0.5, "bound": 0.57, "aim": 0.6, "untested_share": 0}
BOUND |= {"people": 900, "copied": 0, "people_needed": 400}


def combination(low, high):
    return {"targets": {"y": "1"}, "leak": (low + high) / 2, "interval": [low, high]}


@pytest.mark.parametrize(
    ("found", "bound", "other", "cause"),
    [
        ({}, {}, {}, None),
        ({}, None, {}, None),
        ({"interval": [0.4, 0.7]}, {}, {}, None),
        ({"combinations": [combination(0.55, 1)]}, {}, {}, None),
        ({"interval": [0.5, 0.61]}, None, {}, "is not shown to be met"),
        ({}, {"bound": 0.61}, {}, "the certificate is 61.0%"),
        ({}, {"bound": None}, {}, "give no certificate"),
        ({"combinations": [combination(0.55, 1), combination(0.61, 0.7)]}, {}, {}, "Where y = 1"),
        ({"worst_combination": combination(0.61, 0.7)}, {}, {}, "Where y = 1"),
        ({"training_leak": 0.61}, {}, {}, "training rows"),
        ({"warnings": ["A control failed."]}, {}, {}, "A control failed."),
        ({"interval": [0.58, 0.59]}, {}, {}, "contradicts its certificate"),
        ({}, {}, {"in_step": False}, "Nothing shows that the rows"),
        ({}, None, {"private": {}}, "neither certified nor measured"),
    ],
)
def test_one_piece_of_evidence_decides(found, bound, other, cause):
    code = None if bound is None else {"private": {"s": BOUND | bound}}
    figures = {"private": {"s": FOUND | found}, "code": code} | other
    passed, reasons = decide(figures, LIMITS)
    assert passed == (cause is None) and [cause in each for each in reasons] == [True] * (
        not passed
    )
    assert decide(figures, None) == (None, [])


def test_the_combinations_get_the_greatest_share_that_any_column_has():
    limits = resolve_limits(parse_max_leak(["age=0.625"]), {"sex": 0.5, "age:4bins": 0.25})
    assert limits.columns == {"sex": 0.6, "age:4bins": 0.625}
    assert limits.joint(0.125) == 0.125 + 0.5 * 0.875


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["0.6"], "chance levels differ"),
        (["height=0.6"], "not one of the private columns"),
        (["sex=0.6", "sex=0.7"], "twice"),
        (["sex=0.6", "Sex=0.7"], "twice"),
        (["sex=60%"], "between 0 and 1"),
        (["sex=nan"], "between 0 and 1"),
    ],
)
def test_a_limit_that_is_unclear_is_refused(options, cause):
    with pytest.raises(JaxprivError, match=cause):
        resolve_limits(parse_max_leak(options), {"sex": 0.5, "race": 0.2})
