"""A certificate belongs to its weights, data and limits, whatever happens to the folder."""

import json
import shutil

import numpy as np
import pytest

from experiments import populations
from experiments.populations import Rows, draw
from jaxpriv import pipeline
from jaxpriv.errors import LimitNotMetError
from jaxpriv.pipeline import _training
from tests.cli.test_train import contents, jaxpriv
from tests.passing.commands import headline, leaks, new_people, train

pytestmark = pytest.mark.slow
USES = ("encode run x.npy --out t.npy", "export run --out parts")


def with_leaky_test_people(rows):
    """The target's evidence is turned round for the test people who have the secret."""
    split = np.array(["train", "validation", "test"])[np.arange(len(rows.features)) % 3]
    turned = (split == "test") & (rows.labels.s == 1) & (np.arange(len(split)) % 2 == 0)
    labels = rows.labels.assign(y=rows.labels.y ^ turned, **{"Split": split})
    return Rows(rows.features, labels)


@pytest.fixture(scope="module")
def passed(tmp_path_factory):
    home = tmp_path_factory.mktemp("passed")
    assert train(home, draw(populations.apart, 0, 3000)).status == 0
    return home


@pytest.fixture
def home(passed, tmp_path):
    return shutil.copytree(passed, tmp_path, dirs_exist_ok=True)


def test_new_weights_in_an_old_folder_get_a_new_code_and_certificate(home):
    old = json.loads((home / "run/certificate.json").read_text())
    shutil.rmtree(home / "run/checkpoints")
    _, figures, _ = train(home, draw(populations.unequal_mistakes, 0, 3000), "--max-leak 0.56")
    code = figures["code"]
    assert code["weights"] != old["weights"] and (code["max_leak"], code["codes_tested"]) == (
        0.56,
        1,
    )
    assert leaks(home, new_people(populations.unequal_mistakes))[0] < code["private"]["s"]["bound"]


def test_a_code_that_its_certificate_is_not_of_makes_no_templates(home):
    arrays = dict(np.load(home / "run/code.npz"))
    np.savez(home / "run/code.npz", **arrays | {"labelling_0": 0 * arrays["labelling_0"]})
    with pytest.raises(LimitNotMetError, match="of other weights"):
        pipeline.load_model(home / "run").templates(np.load(home / "x.npy"))


def test_the_limit_of_a_run_that_passed_is_settled(home, capsys):
    before, command = contents(home / "run"), " ".join(draw(populations.apart, 0, 3000).save(home))
    assert jaxpriv(home, f"{command} --no-rivals --max-leak 0.8 --out run") == 2
    assert "max_leak was None" in capsys.readouterr().err and contents(home / "run") == before


def test_the_documented_files_are_enough_to_encode(home):
    for name in ("audit.json", "report.html", "metrics.jsonl"):
        (home / "run" / name).unlink()
    shutil.rmtree(home / "run/checkpoints/defence")
    assert jaxpriv(home, USES[0]) == 0


def test_a_miss_is_refused_and_another_limit_keeps_the_weights(tmp_path, monkeypatch):
    rows = with_leaky_test_people(draw(populations.apart, 0, 3000))
    status, figures, page = train(tmp_path, rows)
    assert status == 1 and headline(page).startswith("Not passed")
    assert figures["code"]["failure"] == " ".join(figures["reasons"])
    before = contents(tmp_path)
    assert [jaxpriv(tmp_path, use) for use in USES] == [1, 1] and contents(tmp_path) == before

    with monkeypatch.context() as patch:  # It dies between the new code and its audit.
        patch.setattr(_training, "assess", lambda *_: 1 / 0)
        command = " ".join(rows.save(tmp_path))
        assert jaxpriv(tmp_path, f"{command} --no-rivals --max-leak 0.9 --out run") == 70
    assert jaxpriv(tmp_path, USES[0]) == 1 and not (tmp_path / "run/audit.json").exists()

    status, figures, page = train(tmp_path, rows, "--max-leak 0.9")
    assert (status, figures["code"]["codes_tested"]) == (0, 2)
    assert "test people were used again" in headline(page)
    assert contents(tmp_path / "run/checkpoints").items() <= before.items()
    assert [jaxpriv(tmp_path, use) for use in USES] == [0, 0]


def test_features_that_are_sorted_by_the_secret_are_shuffled(home):
    x, labels = draw(populations.apart, 0, 3000)
    order = np.argsort(labels.s, kind="stable")
    np.save(home / "x.npy", x[order])
    labels.iloc[order].to_csv(home / "labels.csv", index=False)
    assert jaxpriv(home, USES[0]) == jaxpriv(home, "encode run x.npy --keep-order --out k.npy") == 0
    rows = order_of(home)
    assert abs(np.corrcoef(np.arange(3000), labels.s.to_numpy()[order][rows])[0, 1]) < 0.1
    np.testing.assert_array_equal(np.load(home / "t.npy"), np.load(home / "k.npy")[rows])
    np.testing.assert_array_equal(np.load(home / "t.npy", mmap_mode="r"), np.load(home / "t.npy"))

    audit = "audit t.npy --labels labels.csv --private s --target y --max-leak 0.6 --out audit"
    assert jaxpriv(home, audit) == 0
    figures = json.loads((home / "audit/audit.json").read_text())
    assert figures["in_step"] and figures["target"]["y"]["accuracy"] > 0.75
    # The record leads back to the features' rows, and says nothing of the table's order.
    labels.to_csv(home / "labels.csv", index=False)
    assert jaxpriv(home, audit) == 1


def test_a_feature_file_is_not_read_through_the_record_of_its_own_templates(home):
    np.savez(home / "t.npz", np.load(home / "x.npy"))
    assert [jaxpriv(home, "encode run t.npz --out t.npy") for _ in range(2)] == [0, 0]


def test_a_damaged_certificate_is_named(home, capsys):
    (home / "run/certificate.json").write_text("{")
    command = " ".join(draw(populations.apart, 0, 3000).save(home))
    assert jaxpriv(home, f"{command} --no-rivals --out run") == 2
    assert "certificate.json is damaged" in capsys.readouterr().err


@pytest.mark.parametrize("targets", ["", "--target y"])
@pytest.mark.parametrize(
    ("mishap", "status", "cause"),
    [("lost", 2, "secret order"), ("later", 2, "other templates"), ("saved", 1, "Nothing shows")],
)
def test_templates_without_their_own_order_do_not_pass(
    home, capsys, targets, mishap, status, cause
):
    assert jaxpriv(home, USES[0]) == 0
    shutil.copy(home / "t.npy", home / "sent.npy")
    if mishap == "later":
        assert jaxpriv(home, USES[0]) == 0
        shutil.copy(home / "t.rows.csv", home / "sent.rows.csv")
    elif mishap == "saved":  # Whatever the file's header said is gone.
        np.save(home / "sent.npy", np.load(home / "t.npy")[np.argsort(order_of(home))][::-1])
    audit = f"audit sent.npy --labels labels.csv --private s {targets} --max-leak 0.6 --out audit"
    assert jaxpriv(home, audit) == status
    assert cause in capsys.readouterr().err


def order_of(home):
    return np.loadtxt(home / "t.rows.csv", int, delimiter=",", skiprows=1, usecols=0)
