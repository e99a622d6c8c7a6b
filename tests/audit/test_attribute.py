from functools import partial

import numpy as np
import pytest
from scipy.stats import ortho_group

from jaxpriv._stats.leak import Cells, estimate_leak
from jaxpriv._stats.splits import split_by_person
from jaxpriv.audit import _core as core
from jaxpriv.audit import audit
from jaxpriv.audit._attackers import look_up
from jaxpriv.audit._attribute import cross_fit
from jaxpriv.errors import JaxprivError

pytestmark = pytest.mark.slow


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def attack(features, secret, targets=None, **options):
    return audit(features, {"s": secret}, targets, **options).private["s"]


def test_a_linear_leak_is_measured_near_its_true_size(rng):
    secret = rng.integers(2, size=2000)
    found = attack(rng.normal(size=(2000, 16)) + 0.5 * secret[:, None], secret)
    assert found.verdict == "leak"
    assert found.interval[0] < 0.8413 < found.interval[1]  # The classes are 2 deviations apart.
    assert found.auc == pytest.approx(0.9214, abs=0.02)
    assert [control.passed for control in found.controls.values()] == [True, True]


@pytest.mark.parametrize("columns", [2, 200])
def test_an_xor_of_two_columns_is_found(rng, columns):
    features = rng.uniform(-1, 1, (2000, columns))
    found = attack(features, features[:, 0] * features[:, -1] > 0)
    assert found.leak > 0.97
    assert found.attackers["linear, raw"] < 0.56


@pytest.mark.parametrize("rotated", [False, True])
def test_a_leak_a_millionth_of_the_size_is_found(rng, rotated):
    secret = rng.integers(2, size=1000)
    features = np.column_stack([rng.normal(size=(1000, 15)), 1e-6 * secret])
    if rotated:
        features = features @ ortho_group.rvs(16, random_state=0)
    assert attack(features.astype(np.float32), secret).leak > 0.99


def test_wild_rows_and_scales_hide_nothing(rng):
    secret = rng.integers(2, size=1000)
    features = np.column_stack([1e200 * rng.normal(size=1000), np.ones(1000), 1e9 + secret])
    features[0, 2] = 1e30
    assert attack(features, secret).leak > 0.99


def test_lopsided_noise_is_no_leak(rng):
    found = attack(rng.normal(size=(20_000, 4)), np.arange(20_000) < 1000)
    assert found.verdict == "no leak found"
    assert found.majority_share == 0.95
    assert found.accuracy == pytest.approx(0.95, abs=0.002)
    assert found.leak == pytest.approx(0.5, abs=0.025)
    assert found.interval[1] - found.interval[0] < 0.055


def test_noise_rarely_raises_an_alarm():
    """A small version of experiments/audit_false_alarms.py."""
    secret = np.arange(400) < 20
    noise = (np.random.default_rng(seed).normal(size=(400, 4)) for seed in range(10))
    verdicts = [attack(x, secret, seed=seed).verdict for seed, x in enumerate(noise)]
    assert verdicts.count("too little data") >= 9


@pytest.mark.parametrize("coding", [(0, 1), (-1, 1), ("no", "yes")])
def test_the_secret_itself_leaks_in_any_coding(coding):
    bit = np.arange(200) % 2
    found = attack(bit, np.array(coding)[bit])
    assert (found.leak, found.verdict) == (pytest.approx(1.0), "leak")


def test_an_inverted_attacker_is_flagged_and_never_passes(rng, monkeypatch):
    def inverted(views, value):
        def attacker(lesson):
            return -views.raw[lesson.asked, :1] * np.array([-1, 1])

        return {"inverted": attacker}

    monkeypatch.setattr(core, "all_attackers", inverted)
    secret = rng.integers(2, size=2000)
    found = attack(secret, secret)
    assert found.leak < 0.01
    assert found.verdict != "no leak found"
    assert "below chance" in found.warnings[-1]


def test_attackers_that_learn_nothing_fail_the_planted_control(rng, monkeypatch):
    def blind(views, value):
        return {"blind": lambda lesson: np.zeros((len(lesson.asked), 2))}

    monkeypatch.setattr(core, "all_attackers", blind)
    secret = rng.integers(2, size=2000)
    found = attack(secret, secret)
    assert not found.controls["planted"].passed
    assert (found.verdict, found.interval[1]) == ("too little data", 1.0)


def test_splitting_by_person_or_by_copy_removes_what_is_only_memorised(rng):
    person = np.repeat(np.arange(200), 10)
    copies, secret = rng.normal(size=(200, 16))[person], rng.integers(2, size=200)[person]
    photos = copies + 0.01 * rng.normal(size=copies.shape)
    assert attack(photos, secret).leak > 0.95
    by_copy = audit(copies, {"s": secret})
    assert any("1,800 rows are copies" in note for note in by_copy.notes)
    for found in (attack(photos, secret, groups=person), by_copy.private["s"]):
        assert found.verdict == "too little data"
        assert found.interval[1] - found.interval[0] > 0.12  # 200 people, not 2,000 rows.


@pytest.mark.parametrize("bias", [0.0, 0.2])
def test_a_finite_code_is_attacked_by_looking_it_up(rng, bias):
    word = rng.integers(64, size=4000)
    secret = rng.random(4000) < 0.5 + np.where(word % 2, bias, -bias)
    found = attack(rng.normal(size=(64, 4))[word], secret, groups=np.arange(4000) // 2)
    assert found.verdict == ("leak" if bias else "no leak found")
    assert found.leak == pytest.approx(0.5 + bias, abs=0.025)


def test_a_code_that_holds_nothing_rarely_raises_an_alarm():
    """The look-up alone is the worst case: every fold learns the same accidents."""
    alarms = 0
    for rng in map(np.random.default_rng, range(150)):
        word, secret, person = rng.integers(32, size=400), rng.integers(2, size=400), np.arange(400)
        cells = Cells(secret, np.zeros_like(secret), person, 2)
        splits = split_by_person(person, cells.cell, rng)
        guesses = cross_fit({"look-up": partial(look_up, word)}, cells, splits, rng, lambda: None)
        alarms += estimate_leak(cells, guesses.log_odds.argmax(axis=1)).low > 0.5
    assert alarms <= 8


def test_what_the_targets_give_away_counts_in_the_total_only(rng):
    target = rng.integers(2, size=3000)
    secret = np.where(rng.random(3000) < 0.8, target, 1 - target)
    result = audit(target + 0.1 * rng.normal(size=3000), {"s": secret}, {"t": target})
    found = result.private["s"]
    assert found.verdict == "no leak found"
    assert (found.total, found.targets_alone) == pytest.approx((0.8, 0.8), abs=0.02)
    assert result.target["t"].accuracy > 0.99


def test_the_worst_and_the_untested_combinations_are_named(rng):
    place = np.repeat(["north", "south", "moon"], [600, 600, 6])
    secret = np.arange(1206) % 3
    features = rng.normal(size=1206) + 10 * secret * (place == "south")
    found = attack(features, secret, {"place": place})
    assert found.chance == pytest.approx(1 / 3)
    assert found.leak == pytest.approx((1 + 1 / 3) / 2, abs=0.03)
    assert found.worst_combination.targets == {"place": "south"}
    assert [(each.targets, each.rows) for each in found.untested] == [({"place": "moon"}, 6)]


@pytest.mark.parametrize(("rows", "columns"), [(2, 1), (10, 3), (13, 50), (60, 3)])
def test_too_few_rows_never_pass(rng, rows, columns):
    assert (
        attack(rng.normal(size=(rows, columns)), np.arange(rows) % 2).verdict == "too little data"
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features": [[0.0], [1.0], [np.nan], [2.0]]}, "Row 2 "),
        ({"features": [["a"]] * 4}, "real numbers"),
        ({"private": {"s": [0, 1, 0]}}, "4 rows, but 's' has 3"),
        ({"private": {"s": ["a", np.nan, "b", "a"]}}, "'s' has no value in row 1"),
        ({"private": {"s": [1] * 4}}, "in every row"),
        ({"private": {}}, "at least one"),
        ({"targets": {"s": [0, 1, 0, 1]}}, "both a target and private"),
        ({"groups": [1, 2]}, "4 rows, but 'groups' has 2"),
        ({"images": np.zeros((4, 8, 8, 3))}, "uint8"),
        ({"images": np.zeros((5, 8, 8), np.uint8)}, "4 rows, but there are 5 images"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(JaxprivError, match=message):
        audit(**{"features": np.eye(4), "private": {"s": [0, 1, 0, 1]}} | change)


@pytest.mark.parametrize("shuffled", [False, True])
def test_rows_in_another_order_than_their_labels_are_pointed_out(rng, shuffled):
    labels = rng.integers(2, size=(2000, 2))
    features = labels[rng.permutation(2000)] if shuffled else labels
    result = audit(features, {"s": labels[:, 0]}, {"t": labels[:, 1]})
    assert any("different orders" in note for note in result.notes) == shuffled
