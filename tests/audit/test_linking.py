import numpy as np
import pytest

from jaxpriv._stats.splits import relate_rows
from jaxpriv.audit._attackers import make_views
from jaxpriv.audit._linking import link_people

PERSON = np.repeat(np.arange(1000), 3)
TARGET = PERSON % 2


def link(features, person=PERSON):
    rows = relate_rows(features, TARGET, person)
    return link_people(make_views(features), rows, TARGET, np.random.default_rng(0))


def test_an_identity_in_a_few_columns_among_many_is_linked():
    rng = np.random.default_rng(0)
    identity = rng.normal(size=(1000, 4))[PERSON] + 0.05 * rng.normal(size=(3000, 4))
    found = link(np.hstack([rng.normal(size=(3000, 60)), identity]))
    assert found.auc > 0.98
    assert found.top1 > 0.7
    assert (found.line_up, found.people) == (100, 1000)


def test_a_code_of_the_targets_links_no_better_than_the_floor():
    found = link(np.eye(2)[TARGET])
    assert (found.auc, found.top1) == pytest.approx((found.auc_floor, found.top1_floor))
    assert (found.auc_floor, found.top1_floor) == pytest.approx((0.75, 0.02), abs=0.006)


def test_a_weak_identity_adds_to_what_the_targets_give():
    rng = np.random.default_rng(0)
    found = link(0.5 * rng.normal(size=(1000, 8))[PERSON] + rng.normal(size=(3000, 8)))
    assert found.auc_gain_interval[0] > 0.04


def test_noise_adds_nothing_and_single_rows_cannot_be_linked():
    noise = np.random.default_rng(0).normal(size=(3000, 8))
    assert link(noise).auc == pytest.approx(0.75, abs=0.02)
    assert link(noise, np.arange(3000)) is None
