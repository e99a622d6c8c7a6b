import pytest

from jaxpriv import pipeline
from jaxpriv._runs import Run
from jaxpriv.errors import JaxprivError


@pytest.mark.parametrize("record", [{}, {"data": {"preparation": None}, "config": {"later": 1}}])
def test_damaged_settings_are_named(tmp_path, record):
    with pytest.raises(JaxprivError, match="damaged, or from a later jaxpriv"):
        pipeline.Model.of(Run(tmp_path, record), {})


def test_labels_alone_ask_for_their_data(tmp_path):
    with pytest.raises(JaxprivError, match="pass --data or --features"):
        pipeline.load_images(labels=tmp_path / "labels.csv")


def test_images_too_small_to_audit_are_refused_before_training(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXPRIV_CACHE", str(tmp_path / "cache"))
    with pytest.raises(JaxprivError, match="sides of at least 3"):
        pipeline.train(pipeline.load_images(size=2), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
