"""The default defence as a shell runs it: train, encode, classify and export."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.cli.test_train import contents, jaxpriv

pytestmark = pytest.mark.slow
TRAIN = "train --features x.npy --labels y.csv --target size --private secret --private <b>"
# Runs an export as a machine would that has JAX, and none of jaxpriv's other parts.
BARE = (
    "import runpy, sys; sys.modules.update(dict.fromkeys(['jaxpriv', 'flax', 'sklearn']));"
    "sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home, rng = tmp_path_factory.mktemp("home"), np.random.default_rng(0)
    person = np.arange(6000) // 5
    size, other = rng.integers([3, 2], size=(6000, 2)).T
    secrets = rng.integers(2, size=(1200, 2))[person]
    x = np.column_stack([np.eye(3)[size], secrets, other])
    np.save(home / "x.npy", 1e9 + x + rng.normal(0, 0.1, x.shape))
    labels = {"size": np.array(["S", "M", "L"])[size], "who": person}
    labels |= {"secret": secrets[:, 0], "<b>": secrets[:, 1]}
    pd.DataFrame(labels).to_csv(home / "y.csv", index=False)
    assert jaxpriv(home, f"{TRAIN} --group who --max-leak 0.85 --out run") == 0
    return home


def test_the_report_has_the_certificate_and_the_trade_off(home):
    figures = json.loads((home / "run/audit.json").read_text())
    code, found = figures["code"], figures["private"]["secret"]
    assert found["leak"] < found["bound"] <= 0.85
    assert code["joint"]["chance"] == 0.25 < code["joint"]["bound"]
    assert code["private"]["secret"]["people"] == figures["data"]["people"] == 480
    assert code["private"]["secret"]["leak_of_five"] < 0.65
    kinds = [point["kind"] for point in code["trade_off"]]
    assert (kinds.count("chosen"), kinds.count("paper"), kinds[0]) == (1, 2, "labels")
    page = (home / "run/report.html").read_text()
    assert "Algorithm 1" in page and "&lt;b&gt;" in page and "<b>" not in page


def test_running_again_keeps_the_code_and_its_key(home):
    names = ["code.npz", "certificate.json", "secret.key"]
    before = [(home / "run" / name).read_bytes() for name in names]
    assert jaxpriv(home, f"{TRAIN} --group who --max-leak 0.85 --out run") == 0
    assert [(home / "run" / name).read_bytes() for name in names] == before
    assert (home / "run/secret.key").stat().st_mode & 0o077 == 0


def test_an_export_does_what_encode_and_classify_do(home, tmp_path):
    def run(part, *files):
        command = [sys.executable, "-c", BARE, tmp_path / "out" / part / "part.py", *files]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert jaxpriv(home, f"encode run x.npy --keep-order --out {tmp_path}/t.npy") == 0
    assert jaxpriv(home, f"classify run {tmp_path}/t.npy --out {tmp_path}/p.csv") == 0
    assert jaxpriv(home, f"export run --out {tmp_path}/out") == 0
    assert run("client", home / "x.npy", "e.npy", home / "run/secret.key").returncode == 0
    assert run("server", "t.npy", "p.json").returncode == 0
    assert "key must be" in run("client", home / "x.npy", "no.npy").stderr

    # Rounding may move a draw that lies on the border of two words.
    assert np.mean(np.load(tmp_path / "e.npy") == np.load(tmp_path / "t.npy")) > 0.999
    predicted = pd.read_csv(tmp_path / "p.csv")["size"]
    assert json.loads((tmp_path / "p.json").read_text()) == {"size": predicted.tolist()}
    assert np.mean(predicted == pd.read_csv(home / "y.csv")["size"]) > 0.99
    exported = b"".join(contents(tmp_path / "out").values())
    secrets = [(home / "run/secret.key").read_bytes(), sys.prefix.encode(), b"pipeline/"]
    assert not any(
        secret in exported for secret in [*secrets, *map(bytes, np.load(home / "x.npy"))]
    )


def test_unknown_people_get_no_bound_and_pass_on_the_audit(home, capsys):
    assert jaxpriv(home, f"{TRAIN} --no-rivals --out unknown") == 0
    assert "--one-row-per-person" in capsys.readouterr().out
    figures = json.loads((home / "unknown/audit.json").read_text())
    assert figures["private"]["secret"]["bound"] is None
    assert figures["passed"] and figures["joint"]["interval"][1] <= figures["joint"]["limit"] == 0.4


@pytest.mark.parametrize(
    ("lost", "command", "cause"),
    [
        ("secret.key", "encode run {home}/x.npy --out t.npy", "secret.key"),
        ("code.npz", "export run --out parts", "lost its code.npz"),
        (None, "classify run noise.npy --out p.csv", "not a template of this run"),
        (None, "export run --out taken", "not hold this very export"),
    ],
)
def test_bad_input_gets_one_message(home, tmp_path, capsys, lost, command, cause):
    shutil.copytree(home / "run", tmp_path / "run", ignore=lambda *_: [lost])
    width = 3 + json.loads((home / "run/certificate.json").read_text())["bits"]
    np.save(tmp_path / "noise.npy", np.full((2, width), 0.5))
    (tmp_path / "taken/server").mkdir(parents=True)
    (tmp_path / "taken/server/part.bin").write_bytes(b"earlier")
    before = contents(tmp_path)
    assert jaxpriv(tmp_path, command.format(home=home)) == 2
    assert cause in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_b17_classifying_needs_no_readable_key(home, tmp_path, monkeypatch):
    assert jaxpriv(home, f"encode run x.npy --out {tmp_path}/t.npy") == 0
    read = Path.read_bytes

    def unless_the_key(path):  # No file mode keeps root out.
        if path.name == "secret.key":
            raise PermissionError(13, "Permission denied")
        return read(path)

    monkeypatch.setattr(Path, "read_bytes", unless_the_key)
    assert jaxpriv(home, f"classify run {tmp_path}/t.npy --out {tmp_path}/p.csv") == 0
    assert jaxpriv(home, f"encode run x.npy --out {tmp_path}/t.npy") == 2
