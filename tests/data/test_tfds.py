"""Against real TFDS, on datasets that are built here and need no download."""

import importlib.util
import io
import json
import struct
import sys

import fsspec
import numpy as np
import pytest
import tensorflow_datasets as tfds
import typer
from PIL import Image
from typer.testing import CliRunner

from jaxpriv.cli import _files as command
from jaxpriv.data.dataset import load_dataset
from jaxpriv.data.prepare import prepare
from jaxpriv.errors import JaxprivError


class ToyFaces(tfds.core.GeneratorBasedBuilder):
    """Nested as TFDS's celeb_a is. Picture ``i`` is grey level ``i``, and its labels follow."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "image": self.feature(),
            "label": tfds.features.ClassLabel(names=["even", "odd"]),
            "attributes": {"Male": np.bool_, "age": np.float32},
            "identity": {"Identity_No": np.int64},
            "outline": tfds.features.Tensor(shape=(2,), dtype=np.int64),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def feature(self):
        return tfds.features.Image(shape=(6, 6, 3))

    def image(self, grey):
        return Image.new("RGB", (6, 6), (grey,) * 3)

    def _split_generators(self, dl_manager):
        parts = {"train": range(8), "test": range(8, 12), "extra": range(12, 14)}
        return {name: self._generate_examples(greys) for name, greys in parts.items()}

    def _generate_examples(self, greys):
        for grey in greys:
            example = {"image": self.image(grey), "label": -1 if grey == 11 else grey % 2}
            example["attributes"] = {"Male": grey % 3 == 0, "age": grey + 0.1}
            yield grey, example | {"identity": {"Identity_No": grey // 2}, "outline": [0, 0]}


class ToyTensors(ToyFaces):
    def feature(self):
        return tfds.features.Tensor(shape=(6, 6, 3), dtype=np.uint8, encoding="bytes")

    def image(self, grey):
        return np.full((6, 6, 3), grey, np.uint8)


@pytest.fixture(autouse=True)
def data_dir(tmp_path, monkeypatch):
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    # Without TensorFlow, no built-in dataset is ever downloaded.
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *a: None if name == "tensorflow" else find(name, *a),
    )
    return tmp_path / "tfds"


def assert_toy(place):
    data = load_dataset(place, columns=["label", "male", "attributes/age:5"])
    greys = data.images[:, 0, 0, 0].astype(int)
    assert data.images.shape == (11, 6, 6, 3)
    assert sorted(greys) == list(range(11))
    assert data.columns["label"].classes == ("even", "odd")
    for column, expected in zip(
        data.columns.values(), (greys % 2, greys % 3 == 0, greys >= 5), strict=True
    ):
        np.testing.assert_array_equal(column.codes, expected)
    np.testing.assert_array_equal(data.groups, greys // 2)
    np.testing.assert_array_equal(data.split == 2, greys >= 8)
    assert "'extra'" in data.notes[0]
    assert "1 of 12 rows that have no value for 'label'" in data.notes[1]


@pytest.mark.parametrize("name", ["toy_faces", "toy_tensors"])
def test_by_name_and_by_directory_without_tensorflow(data_dir, name):
    for place in name, f"{name}:1.0.0", data_dir / name, data_dir / name / "1.0.0":
        assert_toy(place)
    assert "tensorflow" not in sys.modules


@pytest.mark.parametrize(
    ("name", "column", "shape", "classes"),
    [
        ("mnist", "label", (28, 28, 1), ("0", "1")),
        ("fashion_mnist", "label", (28, 28, 1), ("T-shirt/top", "Trouser")),
        ("cifar10", "label", (32, 32, 3), ("0", "1")),  # Its names come with the download.
        ("celeb_a", "Male", (64, 64, 3), ("False", "True")),
    ],
)
def test_built_in_datasets_by_name_with_made_up_records(name, column, shape, classes):
    builder = tfds.builder(name, file_format="array_record")
    builder.data_path.mkdir(parents=True)

    def made_up(feature, number):
        if isinstance(feature, tfds.features.FeaturesDict):
            return {
                key: number if key == "Identity_No" else made_up(inner, number)
                for key, inner in feature.items()
            }
        if isinstance(feature, tfds.features.Image):
            return Image.new("L", feature.shape[1::-1], 200 * (number % 2))
        return str(number) if isinstance(feature, tfds.features.Text) else number % 2

    writer = tfds.core.SequentialWriter(builder.info, 4, file_format="array_record")
    writer.initialize_splits(["train"])
    writer.add_examples({"train": [made_up(builder.info.features, n) for n in range(6)]})
    writer.close_all()
    data = load_dataset(name, columns=[column])
    assert data.images.shape == (6, *shape)
    assert data.columns[column].classes == classes
    assert data.columns[column].codes.tolist() == [0, 1] * 3
    assert data.images[:, 0, 0, 0].tolist() == [0, 200] * 3
    assert (data.groups is not None) == (name == "celeb_a")


def test_tfrecord_files_are_read_without_tensorflow(data_dir):
    load_dataset("toy_faces")
    folder = data_dir / "toy_faces/1.0.0"
    builder = tfds.builder_from_directory(folder)
    for split in builder.info.splits:
        records = builder.as_data_source(split=split).data_source
        framed = [
            struct.pack("<Q4x", len(r := records[i])) + r + bytes(4) for i in range(len(records))
        ]
        (folder / f"toy_faces-{split}.tfrecord-00000-of-00001").write_bytes(b"".join(framed))
    for shard in folder.glob("*.array_record-*"):
        shard.unlink()
    info = json.loads((folder / "dataset_info.json").read_text())
    (folder / "dataset_info.json").write_text(json.dumps(info | {"fileFormat": "tfrecord"}))
    assert_toy(folder)
    (folder / "toy_faces-test.tfrecord-00000-of-00001").write_bytes(b"")
    with pytest.raises(JaxprivError, match="test has 0 of its 4 records"):
        load_dataset(folder)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mnist", r"tensorflow extra"),
        ("fashion_mnist", r"tensorflow extra"),
        ("celeb_a", r"tensorflow extra"),
        ("cifar10", r"tensorflow extra"),
        ("celeba", "missing.*Did you mean 'celeb_a'"),
        ("./some/folder", "is missing"),
    ],
)
def test_a_name_that_cannot_be_had_says_what_to_do(name, message):
    with pytest.raises(JaxprivError, match=message):
        load_dataset(name)


def test_tfds_itself_reads_what_the_command_writes(celeba, tmp_path, picture):
    app = typer.Typer()
    app.command()(command.prepare)
    result = CliRunner().invoke(app, [str(celeba), "--out", str(tmp_path / "out")])
    assert "8 train, 2 validation, 2 test" in result.output
    example = tfds.builder_from_directory(tmp_path / "out").as_data_source(split="test")[0]
    assert (example["file_name"], example["Male"]) == (b"img_align_celeba/000011.jpg", b"1")
    original = Image.open(io.BytesIO(picture(10, (178, 218), "JPEG")))
    np.testing.assert_allclose(example["image"], original, atol=4)


def test_prepare_writes_nothing_until_it_can_and_overwrites_nothing(write, picture, tmp_path):
    for grey in range(4):
        write(f"photos/{grey}.png", picture(grey=grey) if grey else b"")
    table = write("labels.csv", "file,image\n0.png,a\n1.png,a\n2.png,b\n3.png,a\n")
    out = tmp_path / "out"
    with pytest.raises(JaxprivError, match=r"0\.png: the file is empty"):
        prepare(tmp_path / "photos", out, labels=table)
    assert not out.exists()
    assert prepare(tmp_path / "photos", out, labels=table, skip_bad=True).splits == {"train": 3}
    with pytest.raises(JaxprivError, match="not empty"):
        prepare(tmp_path / "photos", out, labels=table, skip_bad=True)
    data = load_dataset(out, columns=["image"])
    assert data.images[:, 0, 0, 0].tolist() == [1, 2, 3]
    assert data.columns["image"].codes.tolist() == [0, 1, 0]


def test_a_url_is_written_and_read_through_its_file_system(celeba, monkeypatch):
    storage = fsspec.filesystem("memory")
    monkeypatch.setattr(type(storage), "store", {})
    with pytest.raises(JaxprivError, match=r"has no dataset_info\.json"):
        load_dataset("memory://bucket/faces")
    prepare(celeba, "memory://bucket/faces")
    data = load_dataset("memory://bucket/faces", columns=["Male"])
    assert data.fingerprint == load_dataset(celeba, columns=["Male"]).fingerprint
