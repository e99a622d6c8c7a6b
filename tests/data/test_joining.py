import json
import zipfile

import numpy as np
import pandas as pd
import pytest

from jaxpriv.data.dataset import load_dataset
from jaxpriv.errors import JaxprivError
from jaxpriv.pipeline import load_features

ROW = np.arange(1, 21)
MIXED = np.random.default_rng(0).permutation(ROW)
NAMES = [f"{row}.png" for row in ROW]


@pytest.fixture
def load(tmp_path):
    """Features whose one value is their number, with a table whose label spells its half."""

    def load(ours, theirs, *, rows=MIXED, listed=ROW, suffix=".csv"):
        frame = pd.DataFrame({**ours, "a": rows + 0.5})
        path = tmp_path / f"features{suffix}"
        (frame.to_csv if suffix == ".csv" else frame.to_parquet)(path, index=False)
        table = pd.DataFrame({**theirs, "odd": listed % 2, "late": listed > 10})
        table.to_csv(tmp_path / "labels.csv", index=False)
        found = load_features(path, tmp_path / "labels.csv", targets=["odd"], private=["late"])
        assert found.inputs.shape[1] == 1
        np.testing.assert_array_equal(found.private["late"].codes, found.inputs[:, 0] > 11)
        return found

    return load


def spelt(form, numbers=MIXED):
    return [form.format(number) for number in numbers]


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"name": spelt("{:04}.jpg")}, {"photo": spelt("{:04}", ROW)}),
        ({"id": MIXED}, {"id": spelt("{:03}", ROW)}),
        ({"id": MIXED}, {"image_id": ROW}),
        ({"eid": MIXED + 100}, {"EID": ROW + 100}),
        ({"subject": MIXED + 100}, {"n": MIXED, "subject": ROW + 100}),
        ({"path": spelt("photos/{}.png")}, {"id": MIXED, "image": NAMES}),
        ({"id": ROW, "file": spelt("{}.png")}, {"id": ROW, "file": NAMES}),
        ({"image_id": MIXED}, {"id": MIXED, "image_id": spelt("{:03}", ROW)}),
    ],
)
def test_b2_features_are_joined_by_name(load, ours, theirs, suffix):
    found = load(ours, theirs, suffix=suffix)
    assert found.in_step
    assert f"the table's column {list(theirs)[-1]!r}" in " ".join(found.notes)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {"file": spelt("{}.png")}),
        ({"file": spelt("{}.png")}, {}),
        ({"": ROW - 1}, {"": ROW - 1, "file": spelt("x{}.png")}),
        ({"id": ROW}, {"id": ROW}),
        ({"": MIXED * 3}, {"id": MIXED * 3 + 1, "age": MIXED % 7 * 3}),
    ],
)
def test_position_is_used_where_a_side_has_no_names_and_is_said(load, ours, theirs):
    found = load(ours, theirs, listed=MIXED)
    assert not found.in_step
    assert "Joined by position" in " ".join(found.notes)


@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        ({"": MIXED}, {"id": ROW}, "call both columns 'id'"),
        ({"file": spelt("{}.png")}, {"": ROW}, "call both columns 'id'"),
        ({"id": MIXED}, {"a_id": ROW, "b_id": MIXED}, "'a_id'.*'b_id'.*disagree"),
        ({"file": spelt("x{}.png")}, {"file": NAMES}, "No name is in both"),
        ({"subject": spelt("S{}")}, {"participant": spelt("sub-{}", ROW)}, "No name is in both"),
        ({"filepath": spelt("{}.wav")}, {"n": ROW * 50, "filepath": spelt("{}.au")}, "No name is"),
        ({"id": ROW}, {"rank": MIXED}, "call both columns 'id'"),
        ({"id": MIXED + 101}, {"subject": ROW + 100}, "no row for 1 of 20 names"),
        ({"patient": MIXED + 100}, {"subject": ROW + 100}, "'patient' .* in another order"),
        ({"sample_id": MIXED / 1}, {"sample_id": ROW}, "'sample_id' .* in another order"),
        ({"id": MIXED + 1}, {"id": ROW}, "no row for 1 of 20 names, such as '21'"),
        ({"file": spelt("a/{}.png")}, {"file": spelt("b/{}.png", ROW)}, "no row for 20 of 20"),
    ],
)
def test_features_with_doubtful_names_are_refused(load, ours, theirs, message):
    with pytest.raises(JaxprivError, match=message):
        load(ours, theirs)


def test_a_longer_table_and_several_rows_of_one_name_are_joined(load):
    rows = np.tile(MIXED[:15], 2)
    found = load({"id": rows}, {"id": ROW}, rows=rows)
    assert "Left out 5 rows of the table" in " ".join(found.notes)


def test_shuffled_templates_are_joined_by_their_record(tmp_path):
    pd.DataFrame({"image": NAMES, "odd": ROW % 2, "late": ROW > 10}).to_csv(tmp_path / "labels.csv")
    np.save(tmp_path / "t.npy", MIXED[:, None])
    (tmp_path / "t.rows.csv").write_text("\n".join(["file", *spelt("{}.png")]))
    found = load_features(
        tmp_path / "t.npy", tmp_path / "labels.csv", targets=["odd"], private=["late"]
    )
    np.testing.assert_array_equal(found.private["late"].codes, found.inputs[:, 0] > 10)


@pytest.fixture
def photos(tmp_path, write, picture):
    """Images whose grey level is their number, with a table whose label spells its half."""

    def photos(form, columns, data="a"):
        for number in ROW:
            write(form.format(number), picture(grey=number))
        table = pd.DataFrame({**columns, "late": MIXED > 10})
        labels = write("labels.csv", table.to_csv(index=False))
        found = load_dataset(tmp_path / data, labels=labels, columns=["late"], size=1)
        np.testing.assert_array_equal(found.columns["late"].codes, found.images[:, 0, 0, 0] > 10)
        return found

    return photos


@pytest.mark.parametrize(
    ("form", "columns"),
    [
        ("a/{:06}.png", {"id": ROW, "image_path": spelt("{:06}.png")}),
        ("a/{:06}.png", {"id": ROW, "stem": spelt("{:06}")}),
        ("a/birds/{}.png", {"img_id": ROW, "img_filename": spelt("birds/{}.png")}),
        ("a/{}.png", {"": ROW, "number": MIXED}),
        ("a/{}.png", {"id": ROW, "path": spelt("D:\\moved\\A\\{}.PNG")}),
    ],
)
def test_b1_the_column_that_matches_the_files_best_names_them(photos, form, columns):
    assert f"column {list(columns)[-1]!r}" in photos(form, columns).notes[0]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"id": ROW, "other": MIXED}, "'id' and its column 'other'.*disagree"),
        ({"image": MIXED, "twin": spelt("{:06}.png", ROW)}, "'twin' and its column 'image'"),
        ({"id": ROW, "file": spelt("img_{}.png")}, "lists files such as 'img_"),
    ],
)
def test_b1_columns_that_disagree_are_refused(photos, columns, message):
    with pytest.raises(JaxprivError, match=message):
        photos("a/{:06}.png", columns)


def test_the_column_of_images_wins_over_one_of_other_files(photos, write, picture):
    for number in ROW:
        write(f"a/mask{number}.png", picture(grey=0))
    photos("a/x{}.png", {"name": spelt("x{}"), "mask": spelt("mask{}.png")})
    photos("a/x{}.png", {"mask": spelt("mask{}.png"), "image_path": spelt("x{}.png")})


@pytest.mark.parametrize(
    ("data", "listed"),
    [("a", "b/{}.png"), ("test/cat", "train/cat/{}.png"), ("east/all", "west/all/{}.png")],
)
@pytest.mark.parametrize("others", [{}, {"id": ROW}])
def test_b4_a_loosened_match_never_contradicts_the_path(photos, write, data, listed, others):
    write("west/all/1.png", b"")
    with pytest.raises(JaxprivError, match="puts them in another folder"):
        photos(data + "/{}.png", {**others, "file": spelt(listed)}, data)


def test_b12_a_zip_that_does_not_flag_its_utf8_names_joins(tmp_path, write, picture):
    names = ["José.png", "Zoë.png", "Åsa.png"]
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for grey in range(3):
            archive.writestr(str(grey) * len(names[grey].encode()), picture(grey=grey))
    content = (tmp_path / "a.zip").read_bytes()
    for grey, name in enumerate(map(str.encode, names)):
        content = content.replace(str(grey).encode() * len(name), name)
    table = write("labels.csv", "file,y\n" + "".join(f"{n},{i}\n" for i, n in enumerate(names)))
    found = load_dataset(write("a.zip", content), labels=table, columns=["y"])
    assert found.images[:, 0, 0, 0].tolist() == found.columns["y"].codes.tolist() == [0, 1, 2]


@pytest.mark.parametrize("folders", [[""], ["train/", "test/"]])
def test_b15_hugging_faces_metadata_is_found(tmp_path, write, picture, folders):
    for folder in folders:
        records = [{"tall": bool(n % 2), "file_name": f"{n}.png"} for n in MIXED]
        write(f"{folder}metadata.jsonl", "\r\n".join(map(json.dumps, records)))
        for number in ROW:
            write(f"{folder}{number}.png", picture(grey=number))
    found = load_dataset(tmp_path, columns=["tall"], size=1)
    assert found.columns["tall"].classes == ("false", "true")
    np.testing.assert_array_equal(found.columns["tall"].codes, found.images[:, 0, 0, 0] % 2)
    assert found.test_is_drawn == (len(folders) == 1)
    with pytest.raises(JaxprivError, match="line 2 is not a JSON object"):
        load_dataset(tmp_path, labels=write("x.jsonl", '{"tall": 1}\n[1]'), columns=["tall"])
