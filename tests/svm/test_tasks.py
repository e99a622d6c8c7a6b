"""No row of a user's file changes how another is read."""

import numpy as np
import pytest

from jaxpriv.errors import JaxprivError
from jaxpriv.svm import PrivateSVC
from jaxpriv.svm.tasks import load_features


def read(folder, lines, classes, labels=None, group=None):
    (folder / "t.csv").write_text("\n".join(lines))
    options = {"target": None, "group": group, "classes": classes, "public_test": False}
    return load_features(folder / "t.csv", labels=labels, **options)


@pytest.mark.parametrize(
    "classes", ["EU NA APAC Africa", "yes no none unsure", "AA Aa BB aa", "1 2 none 3"]
)
def test_a_row_of_a_new_class_moves_no_other(tmp_path, classes):
    classes = classes.split()
    lines = ["x,label", *(f"0.5,{name}" for name in 30 * classes[:3]), "0.5,", "0.5,N/A"]
    for added in ([], [f"0.5,{classes[3]}"]):
        task = read(tmp_path, lines + added, classes)
        assert task.train_labels.tolist() == 30 * [0, 1, 2] + [3] * len(added)


def test_a_new_person_brings_no_other_in(tmp_path):
    lines = ["x,who,label", "0.5,1,a", "0.5,2,b", "0.5,3,a", "0.5,4,b", "0.5,none,a"]
    for added in ([], ["0.5,Ann,a"]):
        assert len(read(tmp_path, lines + added, ["a", "b"], group="who").groups) == 4 + len(added)


def test_a_column_is_never_a_feature_because_its_values_repeat(tmp_path):
    incomes = [*range(100, 130), 100]
    (tmp_path / "l.csv").write_text(
        "\n".join(["label,income", *(f"{'ab'[i % 2]},{i}" for i in incomes)])
    )
    with pytest.raises(JaxprivError, match=r"'income'.*must not be a feature"):
        read(tmp_path, ["x,income", *(f"0.5,{i}" for i in incomes)], ["a", "b"], tmp_path / "l.csv")


def test_a_common_class_still_counts_among_people_with_many_records():
    random = np.random.default_rng(0)
    y = random.random(30_000) < 0.02
    x = random.normal(size=(len(y), 3)) + 2 * y[:, None]
    model = PrivateSVC(np.inf, classes=[False, True], bounds=(-9, 9), class_weight="balanced")
    predicted = model.fit(x, y, groups=np.arange(len(y)) // 200).predict(x)
    assert predicted[y].mean() > 0.9 and predicted[~y].mean() < 0.1
    with pytest.warns(UserWarning, match="weigh too little"):
        model.fit(x, y, groups=np.arange(len(y)) // 15_000)
