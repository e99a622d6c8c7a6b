import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxpriv._stats.splits import combine, relate_rows, sample_people, split_by_person


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 3)), min_size=1, max_size=150))
def test_every_row_is_scored_once_and_no_person_is_in_two_parts(pairs):
    person, cell = np.array(pairs).T
    splits = split_by_person(combine(person), cell, np.random.default_rng(0))
    assert sorted(np.concatenate([split.test for split in splits])) == list(range(len(pairs)))
    for split in splits:
        assert sorted(np.concatenate(split)) == list(range(len(pairs)))
        assert sum(len(set(person[part])) for part in split) == len(set(person))


def test_a_rare_cell_is_spread_over_the_folds():
    cell = (np.arange(600) < 30).astype(int)
    for split in split_by_person(np.arange(600), cell, np.random.default_rng(0)):
        assert [cell[part].sum() for part in split] == [20, 4, 6]


def test_a_photo_filed_under_two_people_ties_them_together():
    features = np.random.default_rng(0).normal(size=(100, 3))
    features[0], features[99] = 0.0, -0.0
    rows = relate_rows(features, np.zeros(100, int), np.arange(100) // 2)
    assert rows.person[1] == rows.person[98]
    assert len(set(rows.person)) == 49


def test_copies_are_one_record_and_code_words_are_not():
    rng = np.random.default_rng(0)
    value = np.repeat(np.arange(200), 5)
    features, agreeing = rng.normal(size=(200, 3))[value], value % 2

    def records(labels, groups=None):
        return len(set(relate_rows(features, labels, groups).record))

    assert records(agreeing) == records(agreeing, groups=value) == 200
    assert records(rng.integers(2, size=1000)) == 1000
    assert records(agreeing, groups=np.arange(1000)) == 1000


def test_a_stand_in_row_is_not_one_huge_person():
    rng = np.random.default_rng(0)
    features = np.vstack([np.zeros((300, 3)), np.repeat(rng.normal(size=(350, 3)), 2, axis=0)])
    rows = relate_rows(features, np.arange(1000) // 2 % 2, None)
    assert len(set(rows.person)) == 300 + 350


def test_a_sample_takes_everyone_once_before_anyone_twice():
    person = np.repeat(np.arange(10), [50, *[2] * 9])
    assert sorted(person[sample_people(person, 10, np.random.default_rng(0))]) == list(range(10))
