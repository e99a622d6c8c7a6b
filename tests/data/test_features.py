import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

from jaxpriv.data.features import read_features
from jaxpriv.errors import JaxprivError

VALUES = np.array([[0.5, -1.25, 3], [1.125, 0, -2], [7, 8.5, 9.75]], np.float32)
FRAME = pd.DataFrame(VALUES)
FILES = ["a.jpg", "b.jpg", "c.jpg"]


@pytest.mark.parametrize(
    ("suffix", "save"),
    [
        ("npy", lambda path: np.save(path, VALUES)),
        ("npy", lambda path: np.save(path, VALUES.astype(">f2")[:, :, None])),
        ("npz", lambda path: np.savez(path, VALUES)),
        ("npz", lambda path: np.savez(path, labels=[0, 1, 0], features=VALUES)),
        (
            "safetensors",
            lambda path: safetensors.numpy.save_file(
                {"x": VALUES.astype(ml_dtypes.bfloat16)}, path
            ),
        ),
        ("parquet", FRAME.rename(columns=str).to_parquet),
        ("parquet", pd.DataFrame({"name": FILES, "embedding": list(VALUES)}).to_parquet),
        ("csv", lambda path: np.savetxt(path, VALUES)),
        ("csv", lambda path: np.savetxt(path, VALUES, delimiter=",", header="a,b,c")),
        ("csv", FRAME.to_csv),
        ("csv", lambda path: FRAME.to_csv(path, index=False)),
        ("csv", lambda path: FRAME.to_csv(path, index=False, header=False, sep=";", decimal=",")),
        ("csv", lambda path: FRAME.set_axis(FILES).to_csv(path, header=False)),
        ("csv", lambda path: FRAME.add_prefix("V").to_csv(path, index_label=False)),
        ("csv", lambda path: path.write_text("Run 7\n\n" + FRAME.add_prefix("f").to_csv())),
        ("xlsx", FRAME.to_excel),
        ("csv", lambda path: FRAME.to_csv(path, index_label="sample_id")),  # B8
        ("csv", lambda path: FRAME.set_axis([1, 2, 3], axis=1).to_csv(path, index_label="ID")),
        ("csv", lambda path: FRAME.set_axis(list("xyz")).to_csv(path, index_label="who")),
        ("parquet", FRAME.rename(columns=str).assign(SampleID=[7, 5, 6]).to_parquet),
    ],
)
def test_every_format_gives_the_same_array(tmp_path, suffix, save):
    save(path := tmp_path / f"features.{suffix}")
    np.testing.assert_array_equal(read_features(path), VALUES)


def test_a_first_row_of_zero_and_one_is_not_a_header(write):
    assert read_features(write("bits.csv", "0,1\n1,1\n")).tolist() == [[0, 1], [1, 1]]


def test_b8_whole_numbers_are_features_unless_they_name_the_rows(tmp_path, caplog):
    caplog.set_level("INFO", "jaxpriv")
    rows = np.arange(30)
    frame = pd.DataFrame({"a": rows / 2, "shop_id": rows % 3, "n": rows, "sample_id": rows})
    frame.to_csv(tmp_path / "x.csv", index=False)
    np.testing.assert_array_equal(read_features(tmp_path / "x.csv"), frame.iloc[:, :3])
    assert "running numbers in 'n' were read as a feature" in caplog.text
    assert "'sample_id' of the feature file names the rows" in caplog.text


@pytest.mark.parametrize("shape", [(2, 2**18 + 1), (2**22, 513)])
def test_b16_features_past_the_limits_are_refused_unread(tmp_path, shape):
    with (tmp_path / "x.npy").open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(JaxprivError, match="The limit for features is 262,144 columns"):
        read_features(tmp_path / "x.npy")


def test_float64_keeps_what_float32_would_round_away(tmp_path):
    np.save(tmp_path / "x.npy", [[1 + 1e-12], [1.0]])
    assert len(np.unique(read_features(tmp_path / "x.npy"))) == 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.csv", "1,2\n3,nan\n", "row 1, column 1 .* is nan"),
        ("x.csv", ",2,3\n4,5,6\n", "line 1, column 1 is ''"),
        ("x.csv", "1,2,\n4,5,6\n", "line 1, column 3 is ''"),
        ("x.csv", "a,b\n1,2\n3\n", "line 3 has 1 values, not 2"),
        ("x.csv", "a,b,c\n1,2,cat\n", "line 2, column 3 is 'cat'"),
        ("x.csv", "a;b\n1,234;5\n", "line 2.*thousands or decimals"),
        ("x.csv", "1,2,3,4\n0.5,1,2,3\n", "1, 2, 3, 4, which could be a header or a row"),  # B8
        ("x.csv", "1,,\n4,5,6\n", "line 1, column 2 is ''"),
        ("x.csv", "a,b\n", "no rows of numbers"),
        ("x.pt", "", "never opened"),
        ("x.npy", "", "cannot be read"),
        ("x.safetensors", "broken", "cannot be read"),
        ("x.parquet", "broken", "cannot be read"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(write, name, content, message):
    with pytest.raises(JaxprivError, match=message):
        read_features(write(name, content))


def test_objects_and_unnamed_choices_are_refused(tmp_path):
    np.save(tmp_path / "x.npy", np.array([{}], object))
    np.savez(tmp_path / "x.npz", a=VALUES, b=VALUES)
    with pytest.raises(JaxprivError, match="pickled"):
        read_features(tmp_path / "x.npy")
    with pytest.raises(JaxprivError, match=r"\['a', 'b'\]"):
        read_features(tmp_path / "x.npz")
