"""The bucket's lease, on TensorStore's local driver, which has the same conditional writes."""

import contextlib

import pytest

from jaxpriv import _runs as locks
from jaxpriv.errors import JaxprivError


def test_a_stalled_holder_loses_its_lease_and_learns_of_it(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_SECONDS_PER_RENEWAL", 0.01)
    monkeypatch.setattr(locks.Lease, "_renew", lambda self: None)
    stalled = locks.Lease(f"file://{tmp_path}")
    with contextlib.closing(locks.Lease(f"file://{tmp_path}")) as successor:
        with pytest.raises(JaxprivError, match="took over"):
            stalled.confirm()
        stalled.close()
        successor.confirm()
        assert (tmp_path / ".lock").exists()
    assert not (tmp_path / ".lock").exists()
