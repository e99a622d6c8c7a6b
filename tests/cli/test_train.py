"""``train``, ``encode`` and ``classify`` as a shell runs them, on a file of features."""

import json
import sys

import jax
import numpy as np
import pandas as pd
import pytest

from jaxpriv import cli

TRAIN = "train --features x.npy --labels y.csv --target size --target sign --private secret"
SHORT = f"{TRAIN} --defence attribute --epochs 20 --batch-size 32"


def jaxpriv(folder, command):
    """Runs a command in the folder, on one device, and returns its exit status."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as left:
        patch.chdir(folder)
        patch.setattr(sys, "argv", ["jaxpriv", *command.split()])
        patch.setattr(jax, "local_devices", lambda: jax.devices()[:1])
        for module in (cli._train, cli._files):  # The process is not this test's to configure.
            patch.setattr(module, "start_jax", lambda: None)
        cli.main()
    return left.value.code


def contents(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file() and p.name != ".lock"}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home, rng = tmp_path_factory.mktemp("home"), np.random.default_rng(0)
    codes = rng.integers([3, 2, 2], size=(400, 3))
    np.save(home / "x.npy", 1e9 + codes + rng.normal(0, 0.05, codes.shape))
    np.save(home / "narrow.npy", codes[:, :2])
    labels = {
        "size": np.array(["small", "large, very", "=huge"])[codes[:, 0]],
        "sign": 2 * codes[:, 1] - 1,
        "secret": codes[:, 2],
    }
    pd.DataFrame(labels).to_csv(home / "y.csv", index=False)
    assert jaxpriv(home, f"{SHORT} --out run") == 0
    return home


def test_features_can_keep_their_order_and_labels_their_spelling(home, tmp_path):
    (tmp_path / "t.rows.csv").write_text("file\nstale.png\n")
    assert jaxpriv(home, f"encode run x.npy --keep-order --out {tmp_path}/t.npy") == 0
    assert pd.read_csv(tmp_path / "t.rows.csv").row.tolist() == list(range(400))
    assert jaxpriv(home, f"classify run {tmp_path}/t.npy --out {tmp_path}/p.csv") == 0
    wanted = pd.read_csv(home / "y.csv").drop(columns="secret").replace("=huge", "'=huge")
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "p.csv"), wanted)
    figures = json.loads((home / "run/audit.json").read_text())
    assert [figures["target"][name]["accuracy"] for name in wanted] == [1, 1]
    assert figures["reconstruction"] is figures["private"]["secret"]["bound"] is None


def test_our_own_outputs_are_replaced(home, tmp_path):
    for order in ("--keep-order", "", ""):
        assert jaxpriv(home, f"encode run x.npy {order} --out {tmp_path}/t.npy") == 0
        assert jaxpriv(home, f"classify run {tmp_path}/t.npy --out {tmp_path}/p.csv") == 0


def test_b6_columns_go_by_title_and_rows_by_name(tmp_path, capsys):
    rng = np.random.default_rng(0)
    labels = pd.DataFrame(rng.integers(2, size=(300, 2)), columns=["zip", "secret"])
    frame = pd.DataFrame({"a": labels.zip, "b": labels.secret}) + rng.normal(0, 0.05, (300, 2))
    frame["who"] = labels["who"] = [f"=a;b\r{n}" for n in range(300)]  # B12
    labels.zip = labels.zip.map({0: "01234", 1: "99999"})  # B7
    frame.to_parquet(tmp_path / "x.parquet")
    frame[["who", "b", "a"]].to_parquet(tmp_path / "turned.parquet")
    frame[["who", "a"]].to_parquet(tmp_path / "less.parquet")
    labels[::-1].to_parquet(tmp_path / "y.parquet", index=False)
    roles = "--labels y.parquet --target zip --private secret"
    run = "study[v1]/run"  # B11
    assert jaxpriv(tmp_path, f"train --features x.parquet {roles} --defence none --out {run}") == 0
    assert jaxpriv(tmp_path, f"encode {run} turned.parquet --out t.npy") == 0
    assert "in the order that the run was trained on" in capsys.readouterr().err
    assert jaxpriv(tmp_path, f"classify {run} t.npy --out p.csv") == 0
    rows = pd.read_csv(tmp_path / "t.rows.csv").row
    assert pd.read_csv(tmp_path / "p.csv", dtype=str).zip.tolist() == labels.zip[rows].tolist()
    assert jaxpriv(tmp_path, f"audit t.npy {roles} --out audit") == 0
    figures = json.loads((tmp_path / "audit/audit.json").read_text())
    assert figures["private"]["secret"]["leak"] > 0.95
    assert jaxpriv(tmp_path, f"encode {run} less.parquet --out t.npy") == 2
    assert "lacks 1 of the run's columns, such as 'b'" in capsys.readouterr().err


def test_a_finished_run_is_not_trained_again(home, capsys):
    before = contents(home / "run/checkpoints")
    assert jaxpriv(home, f"{SHORT} --backend xla --out run") == 0  # D12: it began with "auto".
    assert contents(home / "run/checkpoints") == before
    assert "Leak of secret" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (f"{SHORT} --target sing --out run", "Did you mean 'sign'"),
        (f"{SHORT} --labels gone.csv --out run", "gone.csv"),
        (f"{SHORT} --seed 1 --out run", "config.seed was 0 and is now 1"),
        (f"{SHORT} --private size --out run", "both a target and private"),
        (f"{SHORT} --group size --one-row-per-person", "not both"),
        (f"{SHORT} --data digits", "--data is for images"),
        (f"{TRAIN} --defence none --learning-rate 1e30 --out new", "NaN"),
        (f"{TRAIN} --attribute-weight 5 --out run", "--defence both"),
        (f"{TRAIN} --max-leak size=0.6 --out run", "not one of the private columns"),
        ("train --features x.npy --labels y.csv --target size", "--private"),
        ("train --backend pallas", "this is a CPU"),
        ("encode run x.npy --out x.npy", "overwrite"),
        ("encode run x.npy --out narrow.npy", "does not hold earlier templates"),
        ("classify run x.npy --out y.csv", "does not hold earlier predictions"),
        ("bench --json y.csv", "does not hold an earlier benchmark"),
        ("encode run narrow.npy --out t.npy", "(n, 3); got (400, 2)"),
        ("encode run . --out t.npy", "trained on features"),
        ("classify run x.npy --out p.csv", "(n, 32)"),
        ("classify gone x.npy --out p.csv", "gone is missing"),
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(home, capsys, command, cause):
    before = contents(home)
    assert jaxpriv(home, command) == 2
    error = capsys.readouterr().err
    assert cause in error and error.count("Error:") == 1
    assert contents(home) == before
