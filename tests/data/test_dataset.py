import gzip
import shutil
import struct
import zipfile

import numpy as np
import pytest
from sklearn.datasets import load_digits

from jaxpriv.data._decoding import read_batches
from jaxpriv.data._images import list_files
from jaxpriv.data.dataset import load_dataset
from jaxpriv.data.prepare import prepare
from jaxpriv.errors import JaxprivError

COLUMNS = ["Male", "Young"]


def test_digits_are_the_default():
    data, original = load_dataset(columns=["odd", "five_or_more"]), load_digits()
    np.testing.assert_allclose(data.images[..., 0], original.images * 255 / 16, atol=0.5)
    np.testing.assert_array_equal(data.columns["odd"].codes, original.target % 2)
    np.testing.assert_array_equal(data.columns["five_or_more"].codes, original.target >= 5)
    assert load_dataset("digits", size=12).images.shape == (1797, 12, 12, 1)


def test_celeba_brings_its_people_and_partition(celeba):
    data = load_dataset(celeba, columns=COLUMNS)
    assert isinstance(data.images, np.memmap)
    assert data.images.shape == (12, 64, 64, 3)
    assert data.columns["Male"].codes.tolist() == [1, 0] * 6
    assert data.columns["Male"].classes == ("-1", "1")
    assert data.groups.tolist() == [row // 2 for row in range(12)]
    assert data.split.tolist() == [0] * 8 + [1, 1, 2, 2]


def unpacked(celeba, folder):
    shutil.unpack_archive(celeba / "img_align_celeba.zip", folder)
    return folder / "img_align_celeba"


def with_csv(celeba, out):
    parts = ["train"] * 8 + ["validation"] * 2 + ["test"] * 2
    rows = [f"{i + 1};{1 - i % 2};{i // 3 % 2 == 0};{i // 2};{parts[i]}\n" for i in range(12)]
    folder = unpacked(celeba, out).rename(out / "photos")
    (out / "labels.csv").write_text("id;male;young;who;split\n" + "".join(reversed(rows)))
    return {"data": folder, "labels": out / "labels.csv", "group": "who"}


def with_own_table(celeba, out):
    out.mkdir()
    return {
        "data": celeba,
        "labels": shutil.copy(celeba / "list_attr_celeba.txt", out / "mine.txt"),
    }


def as_on_the_official_site(celeba, out):
    places = {"img": "Img", "list_attr": "Anno", "identity": "Anno", "list_eval": "Eval"}
    for start, folder in places.items():
        (out / folder).mkdir(parents=True, exist_ok=True)
        shutil.copy(next(celeba.glob(f"{start}*")), out / folder)
    return {"data": out}


def as_on_kaggle(celeba, out):
    unpacked(celeba, out / "img_align_celeba")
    shutil.copy(celeba / "identity_CelebA.txt", out)
    for name, titles, skip in ("attr_celeba", "Male,Young", 2), ("eval_partition", "partition", 0):
        lines = (celeba / f"list_{name}.txt").read_text().splitlines()[skip:]
        rows = "".join(",".join(line.split()) + "\n" for line in lines)
        (out / f"list_{name}.csv").write_text(f"image_id,{titles}\n{rows}")
    return {"data": out}


def as_kaggles_zip(celeba, out):
    return {"data": shutil.make_archive(out, "zip", as_on_kaggle(celeba, out)["data"])}


def by_its_zip(celeba, out):
    return {"data": celeba / "img_align_celeba.zip", "group": "identity"}


def through_tfds(celeba, out):
    prepare(celeba, out)
    return {"data": out}


@pytest.mark.parametrize(
    "route",
    [
        with_csv,
        with_own_table,
        as_on_the_official_site,
        as_on_kaggle,
        as_kaggles_zip,
        by_its_zip,
        through_tfds,
    ],
)
def test_every_route_to_celeba_gives_the_same_rows(celeba, tmp_path, route):
    expected = load_dataset(celeba, columns=COLUMNS)
    data = load_dataset(**route(celeba, tmp_path / "other"), columns=COLUMNS)
    np.testing.assert_array_equal(data.images, expected.images)
    np.testing.assert_array_equal(data.split, expected.split)
    np.testing.assert_array_equal(data.groups, expected.groups)
    for name in COLUMNS:
        np.testing.assert_array_equal(data.columns[name].codes, expected.columns[name].codes)
    assert data.fingerprint == expected.fingerprint
    assert data.are_faces == (route is not with_csv)  # B13. Nothing tells that one from any photos.


def test_b13_kaggles_copy_without_identities_stays_celeba_when_prepared(celeba, tmp_path):
    (celeba / "identity_CelebA.txt").unlink()
    prepare(celeba, tmp_path / "prepared")
    assert load_dataset(tmp_path / "prepared", columns=COLUMNS).are_faces


def test_encoding_sees_the_pixels_that_training_saw(celeba, tmp_path):
    data = load_dataset(celeba, columns=COLUMNS)
    files = sorted(unpacked(celeba, tmp_path / "other").iterdir())[-2:]
    for listed, expected in (files, data.images[data.split == 2]), (celeba, data.images):
        ((_, pixels),) = read_batches(list_files(listed), data.preparation, 99)
        np.testing.assert_array_equal(pixels, expected)


def test_the_fingerprint_follows_pixels_and_labels(celeba, picture):
    prints = [load_dataset(celeba, columns=[name]).fingerprint for name in COLUMNS]
    with zipfile.ZipFile(celeba / "img_align_celeba.zip", "w") as archive:
        for number in range(1, 13):
            archive.writestr(f"{number:06}.jpg", picture())
    assert len({*prints, load_dataset(celeba, columns=["Male"]).fingerprint}) == 3


@pytest.mark.parametrize("name", ["img_align_celeba.zip", "list_attr_celeba.txt"])
def test_a_web_page_in_place_of_a_download_is_named(celeba, name):
    (celeba / name).write_text("<html>quota</html>")
    with pytest.raises(JaxprivError, match=f"{name} is a web page.*in a browser"):
        load_dataset(celeba, columns=COLUMNS)


def test_bad_files_are_all_listed_or_skipped_with_their_labels(write, picture, tmp_path):
    whole = picture(size=(99, 99), kind="JPEG")
    write("photos/cut.jpg", whole[: len(whole) * 3 // 4])
    write("photos/empty.jpg", b"")
    write("photos/unlisted.jpg", whole)
    for grey in range(3):
        write(f"photos/good{grey}.png", picture(grey=grey))
    table = "file,y\ngood2.png,c\ncut.jpg,x\ngood0.png,a\nempty.jpg,x\nabsent.jpg,x\ngood1.png,b\n"
    options = {"labels": write("labels.csv", table), "columns": ["y"]}
    listing = r"3 of 6.*\n  absent.jpg: missing\n  cut.jpg: .*truncated.*\n  empty.jpg: .*empty"
    with pytest.raises(JaxprivError, match=listing):
        load_dataset(tmp_path / "photos", **options)
    data = load_dataset(tmp_path / "photos", **options, skip_bad=True)
    assert data.images[:, 0, 0, 0].tolist() == data.columns["y"].codes.tolist() == [0, 1, 2]
    assert data.columns["y"].classes == ("a", "b", "c")
    assert "the table's column 'file'" in data.notes[0]
    assert "1 images that have no row" in data.notes[1]
    assert "Skipped 3 of 6" in data.notes[2]


@pytest.mark.parametrize("packed", [False, True])
def test_folders_name_classes_and_hidden_files_do_not_count(write, picture, tmp_path, packed):
    for name in "a/1.jpg", "a/._1.jpg", "b/2.JPG", "b/3.jpg", ".DS_Store", "__MACOSX/a/1.jpg":
        write(f"all/pets/{name}", picture())
    write("all/pets/.ipynb_checkpoints/1.jpg", picture())
    folder = tmp_path / "all"
    data = load_dataset(
        shutil.make_archive(folder, "zip", folder) if packed else folder, columns=["label"]
    )
    assert data.names == ["pets/a/1.jpg", "pets/b/2.JPG", "pets/b/3.jpg"]
    assert data.columns["label"].classes == ("a", "b")
    assert data.columns["label"].codes.tolist() == [0, 1, 1]


def test_folders_may_name_the_split_above_the_class(write, picture, tmp_path):
    for name in "test/dog/1.png", "train/cat/1.png", "train/dog/1.png", "val/cat/1.png":
        write(name, picture())
    data = load_dataset(tmp_path, columns=["label"])
    assert data.split.tolist() == [2, 0, 0, 1]
    assert data.columns["label"].codes.tolist() == [1, 0, 1, 0]
    write("loose.png", picture())
    with pytest.raises(JaxprivError, match=r"loose\.png is in no folder.*`labels`"):
        load_dataset(tmp_path, columns=["label"])


def test_an_idx_download_packed_or_not_and_through_tfds(write, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (12, 7, 7), np.uint8)
    labels = np.arange(12, dtype=np.uint8) % 3
    for part, rows in ("train", slice(9)), ("t10k", slice(9, 12)):
        count = len(labels[rows])
        packed = gzip.compress(struct.pack(">4I", 2051, count, 7, 7) + pixels[rows].tobytes())
        write(f"idx/{part}-images-idx3-ubyte.gz", packed)
        plain = struct.pack(">2I", 2049, count) + labels[rows].tobytes()
        write(f"idx/{part}-labels.idx1-ubyte", plain)
    prepare(tmp_path / "idx", tmp_path / "prepared")
    for folder in "idx", "prepared":
        data = load_dataset(tmp_path / folder, columns=["label"])
        np.testing.assert_array_equal(data.images, pixels[..., None])
        np.testing.assert_array_equal(data.columns["label"].codes, labels)
        assert np.flatnonzero(data.split == 2).tolist() == [9, 10, 11]
    write("idx/t10k-images-idx3-ubyte.gz", packed[:-20])
    with pytest.raises(JaxprivError, match=r"t10k-images.* is not a whole IDX file"):
        load_dataset(tmp_path / "idx")
