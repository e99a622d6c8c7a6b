import numpy as np
import pandas as pd
import pytest

from jaxpriv.data.joining import read_labelled_features
from jaxpriv.errors import JaxprivError
from jaxpriv.pipeline import load_features

ROW = np.arange(20)
NAMES = [f"{row}.png" for row in ROW]


@pytest.fixture
def labels(tmp_path):
    table = pd.DataFrame({"image": NAMES, "id": ROW, "odd": ROW % 2, "late": ROW // 10})
    table.to_csv(tmp_path / "labels.csv", index=False)
    return tmp_path / "labels.csv"


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
@pytest.mark.parametrize("as_index", [False, True])
@pytest.mark.parametrize(
    ("title", "keys"), [("id", ROW), ("file", NAMES), ("path", [f"photos/{n}" for n in NAMES])]
)
def test_features_that_name_their_rows_in_another_order_are_refused(
    tmp_path, labels, suffix, as_index, title, keys
):
    path = tmp_path / f"features{suffix}"

    def read(frame):
        frame = frame.set_index(title) if as_index else frame
        (frame.to_csv if suffix == ".csv" else frame.to_parquet)(path, index=as_index)
        return read_labelled_features(path, labels, ["odd"], None)[0]

    frame = pd.DataFrame({title: keys, "a": ROW + 0.5, "b": 0.25})
    assert read(frame)[:, 0].tolist() == (ROW + 0.5).tolist()
    with pytest.raises(JaxprivError, match=r"line 2 describes '0.*features is '19"):
        read(frame[::-1])


def test_training_joins_shuffled_templates_by_name(tmp_path, labels):
    order = np.random.default_rng(0).permutation(ROW)
    np.save(tmp_path / "t.npy", order[:, None])
    (tmp_path / "t.rows.csv").write_text("\n".join(["file", *(NAMES[row] for row in order)]))
    examples = load_features(tmp_path / "t.npy", labels, targets=["odd"], private=["late"])
    assert examples.private["late"].codes.tolist() == (examples.inputs[:, 0] // 10).tolist()
