"""Files and objects as people really have them."""

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

from jaxpriv._models.pretrained import load_weights
from jaxpriv.audit import audit
from jaxpriv.data.features import read_features
from jaxpriv.errors import JaxprivError
from jaxpriv.release.transformer import CertifiedTemplates


def test_b15_bfloat16_arrays_are_read(tmp_path):
    values = np.array([[1.5, -2], [1e30, 0]], ml_dtypes.bfloat16)
    np.save(tmp_path / "x.npy", values)
    np.testing.assert_array_equal(read_features(tmp_path / "x.npy"), values.astype(np.float32))


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod."])
def test_b15_a_wrappers_prefix_comes_off_the_weights(tmp_path, prefix):
    safetensors.numpy.save_file({f"{prefix}fc.bias": np.ones(2)}, tmp_path / "w.safetensors")
    assert list(load_weights(tmp_path / "w.safetensors")) == ["fc.bias"]


@pytest.mark.parametrize("first", [0, 1000])
def test_b3_pandas_objects_in_two_orders_are_refused(first):
    frame = pd.DataFrame({"s": np.arange(200) % 2, "y": np.arange(200) // 100})
    frame.index += first
    shuffled = frame.s.sample(frac=1, random_state=0)
    with pytest.raises(JaxprivError, match="indexes of 's' and 'the features' differ"):
        audit(frame, {"s": shuffled})
    with pytest.raises(JaxprivError, match="indexes of 'X' and 'private' differ"):
        CertifiedTemplates().fit(frame, frame.y, private=shuffled)
    if first:  # A frame that was made from an array has no names to contradict.
        assert audit(pd.DataFrame(shuffled.to_numpy()), {"s": shuffled}).private["s"].leak > 0.99
