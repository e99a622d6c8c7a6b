import json

import numpy as np
import pytest

from jaxpriv import pipeline
from jaxpriv._checkpoints import Checkpoints
from jaxpriv.errors import JaxprivError


@pytest.mark.parametrize("record", [{}, {"data": {"preparation": None}, "config": {"later": 1}}])
def test_damaged_settings_are_named(tmp_path, record):
    (tmp_path / "run.json").write_text(json.dumps({"format": 1, **record}))
    with Checkpoints(tmp_path / "checkpoints/model") as checkpoints:
        checkpoints.save(0, {"w": np.zeros(1)})
    with pytest.raises(JaxprivError, match="damaged, or from a later jaxpriv"):
        pipeline.load_model(tmp_path)


def test_labels_alone_ask_for_their_data(tmp_path):
    with pytest.raises(JaxprivError, match="pass `data` or `features`"):
        pipeline.load_images(labels=tmp_path / "labels.csv")


def test_images_too_small_to_audit_are_refused_before_training(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXPRIV_CACHE", str(tmp_path / "cache"))
    with pytest.raises(JaxprivError, match="sides of at least 3"):
        pipeline.train(pipeline.load_images(size=2), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
