"""The commands that the tests run, and what they leave."""

import json

import jax
import numpy as np

from jaxpriv._checkpoints import Checkpoints

_LABELS = "--labels labels.csv --target colour --private coin --batch-size 16"
ON_IMAGES = f"train --data images {_LABELS} --size 8 --defence both --epochs 3"
ON_FEATURES = f"train --features features.npy {_LABELS} --defence none --checkpoint-every 0"


def saved_steps(run, stage="defence"):
    return sorted(int(p.name) for p in run.glob(f"checkpoints/{stage}/*") if p.name.isdecimal())


def restored(run, stage):
    with Checkpoints(run / "checkpoints" / stage, read_only=True) as checkpoints:
        return checkpoints.restore()


def logged(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def assert_same(one, other, **tolerance):
    compare = np.testing.assert_allclose if tolerance else np.testing.assert_array_equal
    assert jax.tree.leaves(one)
    jax.tree.map(lambda a, b: compare(a, b, **tolerance), one, other)
