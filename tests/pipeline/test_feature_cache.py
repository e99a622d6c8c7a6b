"""The cache of features removes only what it made."""

import os

from jaxpriv.pipeline._encoder import _FeatureCache


def test_the_oldest_encoders_go_and_other_files_stay(tmp_path):
    others, ours = [f"mine{i}.npy" for i in range(6)], [24 * digit for digit in "0123ab"]
    for name in others:
        (tmp_path / name).touch()
    for age, name in enumerate(ours):
        _FeatureCache(tmp_path / name)
        os.utime(tmp_path / name, (age, age))
    assert {path.name for path in tmp_path.iterdir()} == {*others, *ours[-4:]}
