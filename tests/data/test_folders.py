import io
import shutil
import struct

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from jaxpriv.data.dataset import load_dataset
from jaxpriv.errors import JaxprivError


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ("train/cat train/dog test/unknown", "test/unknown is no class of the training folder"),
        ("pets/train/cat pets/test/dog cars/train/van", "'pets' would be a class"),
        ("train/cat train/dog test/cat extra/dog", "'test' would be a class"),
        ("seg_train/sea seg_train/hill seg_test/sea", "'seg_test' would be a class"),
    ],
)
def test_b5_no_class_is_invented(tmp_path, write, picture, folders, message):
    for folder in folders.split():
        write(f"{folder}/1.png", picture())
    with pytest.raises(JaxprivError, match=message):
        load_dataset(tmp_path, columns=["label"])


def test_a_train_may_be_a_vehicle(tmp_path, write, picture):
    for folder in "bus", "car", "train":
        write(f"{folder}/1.png", picture())
    assert len(load_dataset(tmp_path, columns=["label"]).columns["label"].classes) == 3


def test_b5_several_idx_data_sets_in_one_folder_are_refused(tmp_path, write):
    for name in "digits", "letters":
        write(f"emnist-{name}-train-labels-idx1-ubyte", struct.pack(">2I", 2049, 0))
    with pytest.raises(JaxprivError, match=r"several data sets: emnist-digits-\*, emnist-letters"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("with_table", [False, True])
def test_b9_other_files_are_counted_and_heic_is_read(tmp_path, write, picture, packed, with_table):
    photo = Image.new("RGB", (64, 64), "black")
    photo.paste("white", (0, 0, 64, 32))
    (turned := Image.Exif())[0x0112] = 3  # Upside down.
    pillow_heif.from_pillow(photo).save(heic := io.BytesIO(), exif=turned.tobytes())
    write("all/a/1.HEIC", heic.getvalue())
    for name in "a/2.png", "b/3.png", "b/4.jxl", "b/5.dng", "b/6", "b/more.zip", "README.txt":
        write(f"all/{name}", picture())
    data = (
        shutil.make_archive(tmp_path / "x", "zip", tmp_path / "all") if packed else tmp_path / "all"
    )
    labels = write("labels.csv", "file,label\n1,a\n2,a\n3,b\n") if with_table else None
    found = load_dataset(data, labels=labels, columns=["label"], size=8)
    assert found.names == ["a/1.HEIC", "a/2.png", "b/3.png"]
    assert "Skipped 4 files whose suffix" in " ".join(found.notes)
    np.testing.assert_allclose(found.images[0, [0, -1], 0, 0], [0, 255], atol=8)
