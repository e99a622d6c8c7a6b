import numpy as np
import pytest

from jaxpriv._checkpoints import Checkpoints
from jaxpriv._runs import lock_run, open_run
from jaxpriv.errors import JaxprivError

RECORD = {"config": {"seed": 0, "encoder": {"size": 64}}}


@pytest.fixture
def saved(tmp_path):
    with lock_run(tmp_path, RECORD) as run, Checkpoints(run.checkpoints("model")) as checkpoints:
        checkpoints.save(0, {"w": np.arange(3.0)})
    return tmp_path


def claim(folder, record=RECORD):
    with lock_run(folder, record):
        pass


def test_other_settings_are_refused_by_name(saved):
    with pytest.raises(JaxprivError, match=r"config\.encoder\.size was 64 and is now 32\."):
        claim(saved, {"config": {"seed": 0, "encoder": {"size": 32}}})
    assert open_run(saved).record["config"] == RECORD["config"]


def test_a_folder_in_use_is_refused_until_it_is_free(saved):
    with lock_run(saved, RECORD), pytest.raises(JaxprivError, match="Another run is using"):
        claim(saved)
    claim(saved)


def test_other_files_are_not_overwritten(tmp_path):
    (tmp_path / "audit.json").write_text("mine")
    with pytest.raises(JaxprivError, match=r"audit\.json would be overwritten"):
        claim(tmp_path)
    with pytest.raises(JaxprivError, match="a file is in the way"):
        claim(tmp_path / "audit.json/run")
    assert (tmp_path / "audit.json").read_text() == "mine"


def test_a_run_that_saved_nothing_leaves_nothing(tmp_path):
    with pytest.raises(ZeroDivisionError), lock_run(tmp_path / "run", RECORD) as run:
        run.write_file("metrics.jsonl", b"{}")
        raise ZeroDivisionError
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("text", "cause"), [('{"format": 2}', "format 2"), ("{", "damaged")])
def test_an_unreadable_record_is_named(tmp_path, text, cause):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(JaxprivError, match=cause):
        open_run(tmp_path)


def test_a_damaged_checkpoint_is_named(saved):
    for path in saved.rglob("manifest.ocdbt"):
        path.write_bytes(b"cut")
    with (
        Checkpoints(saved / "checkpoints/model", read_only=True) as checkpoints,
        pytest.raises(JaxprivError, match="cannot be read"),
    ):
        checkpoints.restore()


def test_a_folder_may_have_brackets_in_its_name(tmp_path):
    for step in (1, 2):
        with Checkpoints(folder := tmp_path / "study [v1]/run") as checkpoints:
            checkpoints.save(step, {"w": np.full(3, step)})
    with Checkpoints(folder, read_only=True) as checkpoints:
        assert checkpoints.restore()["w"].tolist() == [2, 2, 2]
    assert [path.name for path in folder.iterdir()] == ["2"]


def test_a_secret_file_is_its_owners_alone(saved):
    run = open_run(saved)
    assert run.read_file("key") is None
    run.write_file("key", b"\0\1", secret=True)
    assert run.read_file("key") == b"\0\1" and (saved / "key").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("place", ["s3://bucket/run", "gs://bucket", "https://example.org/run"])
def test_other_addresses_are_refused(place):
    with pytest.raises(JaxprivError, match="gs://BUCKET/FOLDER"):
        open_run(place)
