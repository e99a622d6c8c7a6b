"""The audit as a gate, and what its report holds."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from jaxpriv.audit import audit
from tests.cli.test_train import jaxpriv
from tests.passing.commands import headline, outcome

pytestmark = pytest.mark.slow
ROWS = 2000
FOLDER = "/".join(
    f"{word}-of-the-study-in-spring" for word in ("photos", "scans", "crops", "views")
)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def run(home, options, features="x.npy"):
    status = jaxpriv(home, f"audit {features} --labels labels.csv --out out {options}")
    return outcome(status, home / "out")


def test_columns_whose_chances_differ_get_limits_of_their_own(tmp_path, rng, capsys):
    gender, race = rng.integers([2, 5], size=(ROWS, 2)).T
    np.save(tmp_path / "x.npy", rng.normal(size=(ROWS, 5)) + np.eye(5)[race])
    pd.DataFrame({"gender": gender, "race": race}).to_csv(tmp_path / "labels.csv", index=False)
    both = "--private gender --private race"
    assert jaxpriv(tmp_path, f"audit x.npy --labels labels.csv {both} --max-leak 0.55 --out o") == 2
    assert "--max-leak gender=0.6 --max-leak race=0.36" in capsys.readouterr().err
    status, figures, _ = run(tmp_path, f"{both} --max-leak Gender=0.55")
    assert status == 1 and "36.0% for race is exceeded" in figures["reasons"][0]
    assert run(tmp_path, f"{both} --max-leak 0.55 --max-leak race=0.6").status == 0


def test_two_secrets_that_leak_only_together_do_not_pass(rng):
    a, b = rng.integers(2, size=(2, ROWS))
    result = audit(a ^ b, {"a": a, "b": b}, max_leak=0.6)
    assert [found.verdict for found in result.private.values()] == ["no leak found"] * 2
    assert result.passed is False and "a and b together is exceeded" in result.reasons[0]


def test_a_rare_combination_that_leaks_does_not_hide_in_the_mean(rng):
    y, s = rng.random((2, 3 * ROWS)) < [[0.03], [0.5]]
    result = audit(np.column_stack([y, y * s]), {"s": s}, {"y": y}, max_leak=0.6)
    assert result.private["s"].interval[1] < 0.6
    assert result.passed is False and result.reasons[0].startswith("Where y = True")


def test_a_class_too_rare_to_test_counts_as_much_as_a_common_one(rng):
    s = np.where(np.arange(ROWS) < 4, 2, rng.integers(2, size=ROWS))
    result = audit(s == 2, {"s": s}, max_leak=0.6)  # Its true leak is 2/3.
    assert result.passed is False and result.private["s"].interval[1] > 2 / 3


@pytest.mark.parametrize(
    ("title", "spell"),
    [
        ("id", lambda row, s: 2 * row + s),
        ("file", lambda row, s: f"{FOLDER}/{row}_{'FM'[s]}_0.jpg"),
    ],
)
def test_a_column_of_names_that_spells_out_the_secret_does_not_pass(tmp_path, rng, title, spell):
    s, rows = rng.integers(2, size=ROWS), rng.permutation(ROWS)
    pd.DataFrame({"s": s}).to_csv(tmp_path / "labels.csv", index=False)
    for told, status in ((s, 1), (rng.permutation(s), 0)):
        features = {title: [*map(spell, rows, told)], "a": rng.random(ROWS), "b": rng.random(ROWS)}
        pd.DataFrame(features).to_csv(tmp_path / "x.csv", index=False)
        found = run(tmp_path, "--private s --max-leak 0.6", "x.csv")
        assert found.status == status and f"column “{title}”" in found.page
        assert (found.figures["name_columns"][title]["s"]["leak"] > 0.95) == status


def test_the_other_arrays_of_a_feature_file_are_attacked_or_named(tmp_path, rng):
    s = rng.integers(2, size=600)
    pd.DataFrame({"s": s}).to_csv(tmp_path / "labels.csv", index=False)
    np.savez(tmp_path / "x.npz", features=rng.random((600, 2)), sex=s, boxes=np.ones((600, 4)))
    status, figures, page = run(tmp_path, "--private s --max-leak 0.7", "x.npz")
    assert status == 1 and "'sex' of the feature file gives s away" in figures["reasons"][0]
    assert "boxes" in page


def test_the_worst_class_and_threshold_and_the_accuracy_in_each_class(tmp_path, rng):
    age, y = rng.uniform(0, 80, 2 * ROWS).round(1), rng.integers(2, size=2 * ROWS)
    # Children are half of the first bin, and their target cannot be read.
    np.save(tmp_path / "x.npy", np.where(age < 8, rng.integers(2, size=len(y)), y))
    pd.DataFrame({"age": age, "y": y}).to_csv(tmp_path / "labels.csv", index=False)
    _, figures, page = run(tmp_path, "--private age:20,40,60 --target y")
    found = figures["private"]["age:20,40,60"]
    assert found["leak"] == pytest.approx(0.3, abs=0.02)
    assert found["worst_class"]["asks"] == "under 20"
    assert found["worst_class"]["leak"] == pytest.approx(0.6, abs=0.025)
    assert float(found["worst_threshold"]["asks"].split()[1]) == pytest.approx(8, abs=1)
    assert found["worst_threshold"]["leak"] == pytest.approx(0.75, abs=0.04)
    by_class = figures["target"]["y"]["by_private_class"]["age:20,40,60"]
    assert by_class.pop("under 20") == pytest.approx(0.8, abs=0.04) and min(by_class.values()) == 1
    assert "Worst threshold" in page and "where age:20,40,60 = under 20" in page


def test_the_report_has_no_picture_name_or_path_unless_asked(tmp_path, rng, capsys):
    (tmp_path / "photos").mkdir()
    names = [f"{row}.png" for row in range(80)] + ["Some_Name_diagnosis.jpg", "Other_Name.png"]
    for name in [*names, "Unlisted_Name.png"]:
        Image.fromarray(rng.integers(256, size=(8, 8), dtype="u1")).save(tmp_path / "photos" / name)
    (tmp_path / "photos/Some_Name_diagnosis.jpg").write_text("cut short")
    labels = pd.DataFrame({"file": names, "s": [*"ab" * 40, "a", ""], "y": [*"aabb" * 20, *"ab"]})
    labels.to_csv(tmp_path / "labels.csv", index=False)
    np.save(tmp_path / "x.npy", rng.normal(size=(82, 2)))
    given = f"--labels {tmp_path}/labels.csv --private s --target y --size 8 --skip-bad --out out"
    examples = "train --data photos --epochs 0 --defence none"
    for command in (f"audit x.npy --images {tmp_path}/photos {given}", f"{examples} {given}/run"):
        assert jaxpriv(tmp_path, command) == 0
        assert "Some_Name_diagnosis.jpg" in capsys.readouterr().err
    for file in [*tmp_path.glob("out/**/report.html"), *tmp_path.glob("out/**/audit.json")]:
        text = file.read_text()
        assert "Skipped 1 of 81 images" in text and "Left out 1 of 82 rows" in text
        assert not any(part in text for part in ("_Name", str(tmp_path), "<img", "data:image"))
    page = run(tmp_path, "--images photos --private s --size 8 --skip-bad --report-images").page
    assert page.count("<img") == 24 and "Not passed" not in headline(page)
