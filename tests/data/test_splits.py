import numpy as np
import pytest

from jaxpriv.data._labels import select_labels, split_rows
from jaxpriv.data._tables import read_table
from jaxpriv.errors import JaxprivError


@pytest.fixture
def split_of(write):
    def split_of(people, stated=None, seed=0):
        cells = zip(people, stated or people, strict=True)
        table = f"who,{'Split' if stated else 'other'}\n" + "".join(f"{a},{b}\n" for a, b in cells)
        return split_rows(select_labels(read_table(write("labels.csv", table)), [], "who"), seed)

    return split_of


def test_a_drawn_split_keeps_people_whole_and_follows_the_seed(split_of):
    people = [row % 100 for row in range(300)]
    split = split_of(people)
    assert np.bincount(split).tolist() == [210, 45, 45]
    assert (split.reshape(3, 100) == split[:100]).all()
    assert split.tolist() == split_of(people).tolist() != split_of(people, seed=1).tolist()


@pytest.mark.parametrize("stated", [["TEST", "Training", "val"], ["2", "0", "1"]])
def test_a_stated_split_is_kept(split_of, stated):
    assert split_of([1, 2, 3], stated).tolist() == [2, 0, 1]


@pytest.mark.parametrize("held_out", ["test", "validation"])
def test_one_held_out_part_is_the_test_and_validation_comes_from_train(split_of, held_out):
    split = split_of(range(25), [held_out] * 5 + ["train"] * 20)
    assert split[:5].tolist() == [2] * 5
    assert np.bincount(split[5:]).tolist() == [17, 3]


@pytest.mark.parametrize(
    ("people", "stated", "message"),
    [
        ([1, 2, 1], ["train", "val", "test"], r"line 2 \(train\) and line 4 \(test\)"),
        ([1, 2, 3], ["train", "", "test"], "line 3: 'split' is ''"),
        ([1, 2, 3], ["0", "1", "1"], "Write train, validation or test"),
        ([1, 2], ["test", "val"], "no usable row as train"),
        ([1, 1, 2], None, r"too few people \(2\)"),
    ],
)
def test_a_faulty_split_is_refused(split_of, people, stated, message):
    with pytest.raises(JaxprivError, match=message):
        split_of(people, stated)
