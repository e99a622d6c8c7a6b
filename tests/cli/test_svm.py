import json
import math
import sys
from pathlib import Path

import dp_accounting
import joblib
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from jaxpriv.cli import main

OWN = "--data photos --classes <b>,Plain,unseen"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the command beside a folder of 37 training and 6 test images of each of two classes."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for split, count in ("train", 37), ("test", 6):
        for name in "<b>", "plain":
            (folder := Path("photos", split, name)).mkdir(parents=True)
            for index in range(count):
                pixels = rng.integers(100, 130, (20, 20, 3), np.uint8)
                pixels[8:12] += np.uint8(100 * (name == "<b>"))
                Image.fromarray(pixels).save(folder / f"secret{index}.png")

    def command(options):
        monkeypatch.setattr(sys, "argv", ["jaxpriv", "svm", *options.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capsys.readouterr())

    return command


def results():
    return json.loads(Path("svm/svm.json").read_text()), Path("svm/report.html").read_text("utf-8")


def together(epsilons, changes):
    accountant = dp_accounting.pld.PLDAccountant()
    for epsilon in epsilons:
        sigma = dp_accounting.get_sigma_gaussian(epsilon, 1e-5)
        accountant.compose(dp_accounting.GaussianDpEvent(sigma / changes))
    return accountant.get_epsilon(1e-5)


def test_the_digits_get_a_whole_report(run):
    status, printed = run("--epsilon 3 --epsilon 1")
    figures, page = results()
    assert status == 0 and "whole sweep spent" in printed and "whole sweep spent" in page
    low, high, *papers = figures["fits"]
    assert (low["epsilon"], high["epsilon"]) == (1, 3) and high["accuracy"] > 0.9
    assert len(papers) == 4 and all(fit["accuracy"] < 0.35 for fit in papers)
    assert np.sum(high["confusion"]) == figures["test_rows"] == 1797 - figures["train_rows"]
    assert figures["spent"]["private_svc_epsilon"] == pytest.approx(together([1, 3], 1), rel=1e-3)
    assert figures["spent"]["epsilon"] == pytest.approx(together([1, 3], 2) + 8, rel=1e-3)
    assert page.count("data:image/png") == 3 and page.count('class="confusion"') == 6
    assert "data:image/svg" in page


def test_per_pixel_noise_shows_its_true_epsilon_everywhere(run):
    _, printed = run(f"--epsilon {math.log(2)} --paper pixel --delta 0")
    figures, page = results()
    assert figures["fits"][2]["image_epsilon"] == pytest.approx(709.8, abs=0.1)
    assert figures["fits"][2]["accuracy"] > 0.94 and not figures["spent"]["labels_protected"]
    assert printed.count("710") == 2 and page.count("true ε = 710") == 3
    assert "does not protect the labels" in printed


def test_own_data_is_not_scored_shown_or_counted(run):
    status, printed = run(OWN)
    figures, page = results()
    assert status == 0 and "not one person" in printed and "not one person" in page
    assert [fit["accuracy"] for fit in figures["fits"]] == [None] and not figures["train_rows"]
    assert figures["spent"]["epsilon"] == pytest.approx(1, rel=1e-5)
    assert "<img" not in page and "secret" not in page and "photos" not in page
    model = joblib.load("svm/models.joblib")[1.0]
    assert model.is_private_ and model.classes_.tolist() == ["<b>", "Plain", "unseen"]
    status, printed = run(OWN)
    assert status == 2 and "would be lost" in printed and results()[0] == figures


def test_skipped_images_are_counted(run):
    next(Path("photos/train").rglob("*.png")).write_text("cut short")
    status, printed = run(f"{OWN} --skip-bad")
    assert status == 0 and "Skipped 1 of" in printed


def test_a_public_test_split_is_scored_and_names_stay_text(run):
    assert run(f"{OWN} --public-test --epsilon 10")[0] == 0
    figures, page = results()
    assert figures["fits"][0]["confusion"] == [[6, 0, 0], [0, 6, 0], [0, 0, 0]]
    assert "&lt;b&gt;" in page and "<b>" not in page and "data:image/png" not in page


def test_idx_files_that_are_no_benchmark_are_private(run):
    Path("idx").mkdir()
    for part in "train", "t10k":
        for kind, array in ("images", np.ones((8, 28, 28))), ("labels", np.arange(8) % 2):
            head = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            Path(f"idx/{part}-{kind}-idx{array.ndim}-ubyte").write_bytes(
                head + np.uint8(array).data
            )
    status, printed = run("--data idx")
    assert status == 2 and "--classes" in printed


def test_bad_input_is_one_message_and_no_folder(run):
    for options, cause in {
        "--data photos": "--classes",
        "--data photos --classes plain,other": "'<b>', which is not in --classes",
        "--data photos --classes plain,plain": "different labels",
        "--data photos/train --classes <b>,plain --public-test": "marked as test",
        f"{OWN} --paper image": "--public-test",
        f"{OWN} --target age:4bins": "edges",
        "--epsilon 0": "epsilon",
        "--epsilon nan": "epsilon",
        "--epsilon inf": "not be private",
        "--delta 1": "delta",
    }.items():
        status, printed = run(options)
        assert status == 2 and cause in printed, options
        assert not Path("svm").exists()


TABLE = "--features table.csv --classes no,yes --target ill"


@pytest.fixture
def table(run):
    """1,500 people with two rows each. One in ten is ill, which a small column tells."""
    rng = np.random.default_rng(0)
    ill = np.repeat(rng.random(1_500) < 0.1, 2)
    frame = pd.DataFrame(
        {
            "id": [f"secret{row}" for row in range(3_000)],
            "pay": rng.integers(10_000, 90_000, 3_000),
            "ill": np.where(ill, "yes", "no"),
            "dose": (0.01 * (rng.normal(size=3_000) + 2 * ill)).round(5),
            "smokes": rng.random(3_000) < 0.3,
            "patient": np.arange(3_000) // 2,
            "split": np.where(np.arange(3_000) < 2_200, "train", "test"),
        }
    )
    frame.to_csv("table.csv", index=False)
    return frame


@pytest.mark.parametrize("form", [{}, {"sep": ";", "decimal": ","}])
def test_one_table_holds_features_labels_and_people(run, table, form):
    table.to_csv("table.csv", **form)
    status, printed = run(
        f"{TABLE} --group patient --class-weight balanced --public-test --epsilon 8"
    )
    figures, page = results()
    assert status == 0 and figures["features"] == ["pay", "dose", "smokes"]
    assert figures["unit"] == "person" and figures["fits"][0]["balanced_accuracy"] > 0.75
    for text in printed, page:
        assert "for one person added or removed" in text and "not one person" not in text
    assert "secret" not in page and "image" not in printed and figures["train_rows"] is None
    model = joblib.load("svm/models.joblib")[8.0]
    assert model.unit_ == "person"
    assert model.predict([[5e4, -0.01, 0], [5e4, 0.03, 0]]).tolist() == ["no", "yes"]


def test_embeddings_take_their_labels_from_a_table(run, table):
    np.save("rows.npy", table[["pay", "dose"]].to_numpy())
    options = "--features rows.npy --labels table.csv --target ill --classes no,yes --public-test"
    status, printed = run(f"{options} --delta 0 --epsilon 8 --class-weight yes=9 --bounds=-1,8e4")
    figures, _ = results()
    assert status == 0 and "one row and not one person" in printed and "Clipped" in printed
    assert figures["class_weight"] == {"yes": 9} and figures["fits"][0]["balanced_accuracy"] > 0.75


@pytest.mark.parametrize(("options", "unit"), [("", "person"), ("--paper image", "image")])
def test_celebas_identities_load_by_themselves(run, options, unit):
    Path("celeba/img_align_celeba").mkdir(parents=True)
    names = [f"{index:06}.jpg" for index in range(1, 25)]
    for name in names:
        Image.new("RGB", (178, 218)).save(f"celeba/img_align_celeba/{name}")
    for file, head, value in (
        ("list_attr_celeba", "24\nMale\n", lambda i: i % 2 * 2 - 1),
        ("identity_CelebA", "", lambda i: i // 2),
        ("list_eval_partition", "", lambda i: i // 8),
    ):
        lines = "".join(f"{name} {value(i)}\n" for i, name in enumerate(names))
        Path(f"celeba/{file}.txt").write_text(head + lines)
    assert run(f"--data celeba --target Male --classes=-1,1 --public-test {options}")[0] == 0
    assert results()[0]["unit"] == unit
    assert (joblib.load("svm/models.joblib")[1.0].unit_ == "person") == (unit == "person")


def test_bad_features_are_one_message_and_no_folder(run, table):
    np.save("rows.npy", np.ones((5, 2)))
    table.assign(patient=table.patient % 700).to_csv("shared.csv")
    table.assign(town="Oslo").to_csv("words.csv")
    table.assign(dose=table.dose.mask(table.index == 7)).to_csv("gap.csv")
    table.assign(pay="1,234").to_csv("comma.csv")
    table.rename(columns={"pay": "dose"}).to_csv("twice.csv")
    table[["id", "ill"]].to_csv("labels.csv")
    table[["id", "dose"]].assign(ill=1).to_csv("both.csv")
    for options, cause in {
        "--features table.csv --target ill": "--classes",
        "--features table.csv --classes no,yes": "no column 'label'",
        f"{TABLE} --classes no,maybe": "'yes', which is not in --classes",
        f"{TABLE} --group person": "no column 'person'",
        f"{TABLE} --features shared.csv --group patient": "more than one split",
        f"{TABLE} --features words.csv": "line 2: 'town' is 'Oslo', not a number",
        f"{TABLE} --features gap.csv": "line 9: 'dose' is ''",
        f"{TABLE} --features comma.csv": "'1,234'",
        f"{TABLE} --features twice.csv": "more than one column 'dose'",
        f"{TABLE} --features labels.csv": "no column of features",
        f"{TABLE} --features both.csv --labels labels.csv": "must not be a feature",
        f"{TABLE} --features absent.csv": "absent.csv",
        f"{TABLE} --features rows.npy": "--labels",
        f"{TABLE} --features rows.npy --labels table.csv": "5 rows",
        f"{TABLE} --data photos": "cannot go with --data",
        f"{TABLE} --kernel rbf": "--bounds",
        f"{TABLE} --bounds 1": "LOW,HIGH",
        f"{TABLE} --bounds 1,0": "low below high",
        f"{TABLE} --class-weight heavy": "CLASS=X",
        f"{TABLE} --class-weight maybe=2": "some of the classes",
        f"{TABLE} --class-weight yes=-1": "not negative",
        "--bounds 0,1": "only for --features",
        "--group odd --paper image": "cannot go with --group",
    }.items():
        status, printed = run(options)
        assert status == 2 and cause in printed, options
        assert not Path("svm").exists()
