import json
import math
import sys
from pathlib import Path

import dp_accounting
import joblib
import numpy as np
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
