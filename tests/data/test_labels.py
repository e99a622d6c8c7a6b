import numpy as np
import openpyxl
import pandas as pd
import pytest

from jaxpriv._progress import collect_notes
from jaxpriv.data import _cells as rows
from jaxpriv.data import _labels as columns
from jaxpriv.data._joining import join_rows
from jaxpriv.data._labels import select_labels
from jaxpriv.data._tables import read_table
from jaxpriv.errors import JaxprivError

CLEAN = "file,Male,City\na.jpg,-1,Zürich\nb.jpg,1,Bern\nc.jpg,1,Zürich\n"
NAMES = ["c.jpg", "a.jpg", "b.jpg"]


def read_labels(path, wanted, *, group=None, rows=None, names=None):
    table = read_table(path, wanted)
    count = len(names) if names else rows or len(table)
    joined = join_rows(table, count, {"file": names} if names else {}, wanted)
    return select_labels(table.take(joined.rows), wanted, group)


def assert_clean(path):
    labels = read_labels(path, ["Male", "City"], names=NAMES)
    assert labels.columns["Male"].codes.tolist() == [1, 0, 1]
    assert labels.columns["City"].codes.tolist() == [1, 1, 0]
    assert [name.lower() for name in labels.columns["City"].classes] == ["bern", "zürich"]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *(CLEAN.replace(",", separator) for separator in (";", "\t", "|", " , ", ", ")),
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", " \n", ",\n", "\n\n,,\n")),
        CLEAN.upper(),
        CLEAN.rstrip(),
        "Faces, spring\n\n" + CLEAN,
        "Faces,,\nExported,2024,\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN + CLEAN,
        CLEAN.replace("City", "City,note").replace("Bern", 'Bern,"one, two\nthree, 4, 5, 6"'),
        CLEAN.replace("-1", "0.0").replace(",1", ",1.0"),
        CLEAN.replace("-1", "FALSE").replace(",1", ",true"),
        CLEAN.replace("-1", "no").replace(",1,B", ",Yes,B").replace(",1", ",yes "),
        CLEAN.replace(".jpg", ""),
        "name,Male,City,mask\na,-1,Zürich,b.png\nb,1,Bern,c.png\nc,1,Zürich,a.png\n",
        "n,Male,City,filename\n1,-1,Zürich,a.jpg\n2,1,Bern,b.jpg\n3,1,Zürich,c.jpg\n",
        CLEAN.replace("\n", "\nC:\\photos\\", 3),
        '"file","Male","City"\n"c.jpg","1","Zürich"\n"b.jpg",1,Bern\na.jpg,-1,"Zürich"\n',
        ",file,Male,City\n0,a.jpg,-1,Zürich\n1,b.jpg,1,Bern\n2,c.jpg,1,Zürich\n",
    ],
)
def test_a_table_as_people_save_it_gives_the_clean_result(write, content):
    assert_clean(write("labels.csv", content))


def test_workbook_with_a_cover_sheet_a_title_and_a_margin(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet("labels")
    for row in (["Faces"], [], *(line.split(",") for line in CLEAN.splitlines())):
        sheet.append([None, *(int(cell) if cell.endswith("1") else cell for cell in row)])
    book.save(tmp_path / "labels.xlsx")
    assert_clean(tmp_path / "labels.xlsx")
    book.copy_worksheet(sheet)
    book.save(tmp_path / "labels.xlsx")
    with pytest.raises(JaxprivError, match="sheets 'labels', 'labels Copy'"):
        assert_clean(tmp_path / "labels.xlsx")


def test_parquet_with_the_files_as_its_index(write, tmp_path):
    pd.read_csv(write("labels.csv", CLEAN), index_col=0).to_parquet(tmp_path / "labels.parquet")
    assert_clean(tmp_path / "labels.parquet")


@pytest.mark.parametrize(
    ("name", "content", "classes"),
    [
        ("a.txt", "2\nMale Smiling \na.jpg -1  1\nb.jpg  1 -1\n", ("-1", "1")),
        ("a.csv", "image_id,Male,Smiling\na.jpg,-1,1\nb.jpg,1,-1\n", ("-1", "1")),
        ("a.csv", "image_id,Male,Smiling\na.jpg,0,1\nb.jpg,1,0\n", ("0", "1")),
    ],
)
def test_official_and_kaggle_layouts_agree(write, name, content, classes):
    found = read_labels(write(name, content), ["Male", "Smiling"], rows=2).columns.values()
    assert np.transpose([column.codes for column in found]).tolist() == [[0, 1], [1, 0]]
    assert {column.classes for column in found} == {classes}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("3\nMale Smiling\na.jpg -1 1\nb.jpg 1 -1\n", "line 1 promises 3 rows, but 2"),
        ("2\nMale Smiling\na.jpg -1 1\nb.jpg 1\n", "line 4 has 2 values for 3"),
        ("file,Male\na.jpg,-1\nb.jpg,-1\nc.jpg,1\nd.jpg,0\n", "line 5: 'Male' is '0'.*mixes"),
        ("file,Male\na.jpg,0\nb.jpg,0\nc.jpg,1\nd.jpg,1\ne.jpg,true", "line 6: 'Male' is 'true'"),
        ("file,Male\na.jpg,0\nb.jpg,1,1\n", "line 3 has 3 values for 2"),
        ('file,Male\na.jpg,"m\nb.jpg,f\nc.jpg,f\n', "line 2: a quotation mark is not closed"),
        ("file,Males,Young\na.jpg,0,1\n", "no column 'Male'. Did you mean 'Males'"),
        ("file,sex\na.jpg,male\nb.jpg,female\n", "no column 'Male'. Its columns: file, sex"),
        ("file,Male,Male\na.jpg,0,1\nb.jpg,1,0\n", "column 2.*column 3.*differ"),
        ("file,Male\na.jpg,1\nb.jpg,1\n", "only the label '1'"),
        ("file;Male\na.jpg;1,200\nb.jpg;7\n", "line 2.*thousands or decimals"),
        ("file;Male\na.jpg;0,5\nb.jpg;1.200\n", "line 3.*thousands or decimals"),
        ("a.jpg,1\nb.jpg,0\n", "line 1: a header"),
        ("file,Male\n", "a header and no rows"),
        ("", "is empty"),
        ("<html>quota</html>", "is a web page"),
        (bytes(range(256)), "not text"),
    ],
)
def test_a_faulty_table_is_refused_with_its_cause(write, content, message):
    with pytest.raises(JaxprivError, match=message):
        read_labels(write("labels.txt", content), ["Male"])


@pytest.mark.parametrize("index", [["a.jpg", "b.jpg"], [0, 1]])
def test_one_column_as_pandas_saves_it(write, index):
    table = write("labels.csv", pd.DataFrame({"y": [1, 0]}, index).to_csv())
    assert read_labels(table, ["y"], rows=2).columns["y"].codes.tolist() == [1, 0]


def test_a_row_count_that_differs_names_both(write):
    with pytest.raises(JaxprivError, match=r"has 3 rows.*there are 4 rows"):
        read_labels(write("labels.csv", CLEAN), ["Male"], rows=4)


@pytest.mark.parametrize(
    ("content", "names", "message"),
    [
        (CLEAN, ["a.jpg", "z.jpg"], "no row for 1 of 2 names, such as 'z.jpg'"),
        (CLEAN, ["x/a.jpg", "y/a.jpg"], "line 2 could be 'x/a.jpg' or 'y/a.jpg'"),
        (CLEAN + "a.jpg,1,Bern\n", NAMES, "line 5 and line 2 both describe 'a.jpg'"),
        ("file,Male\nx/a.jpg,0\ny/a.jpg,1\n", ["a.jpg"], "line 3 and line 2 both describe"),
    ],
)
def test_a_doubtful_join_is_refused(write, content, names, message):
    with pytest.raises(JaxprivError, match=message):
        read_labels(write("labels.csv", content), ["Male"], names=names)


def test_rows_with_an_empty_label_or_person_are_counted_and_left_out(write):
    table = "y,who,other\n1,7,\n,8,x\nNA,8,x\n0,7,x\n1,,x\n0,9.0,x\n"
    with collect_notes() as notes:
        labels = read_labels(write("labels.csv", table), ["y"], group="who")
    assert labels.rows.tolist() == [0, 3, 5]
    assert labels.columns["y"].codes.tolist() == [1, 0, 0]
    assert labels.groups[0] == labels.groups[1] != labels.groups[2]
    assert "2 of 6 rows that have no value for 'y', or have 'NA' there" in notes[-2]
    assert "1 of 6 rows that have no value for 'who'" in notes[-1]


def test_b7_merged_labels_are_said_and_people_are_never_merged(write):
    table = "y,who\nYes,7\nyes,007\nYes,AA\nno,aa\nno,1.1\nno,1.10\n"
    with collect_notes() as notes:
        labels = read_labels(write("labels.csv", table), ["y"], group="who")
    assert labels.columns["y"].values().tolist() == ["Yes"] * 3 + ["no"] * 3
    assert len(set(labels.groups)) == 6
    assert "1 classes of 'y': 'Yes' and 'yes'" in notes[1]
    assert "2 ids in 'who' differ from another only" in notes[2]


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        (["10", "2", "+2.0"], ("2", "10")),
        (["1.0", "0.0", "1"], ("0.0", "1.0")),
        (["01234", "1234", "99999"], ("01234", "1234", "99999")),  # B7
        (["1.1", "1.10", "1.1", "1.10"], ("1.1", "1.10")),
        (["AA", "Aa", "aa", "BB"], ("AA", "Aa", "aa", "BB")),
        (["NA", "EMEA", "EU"], ("EMEA", "EU", "NA")),
        (["NA", "M", "F"], ("F", "M")),
        (["NA", "EU"], ("EU", "NA")),
        (["None", "reading", "NA"], ("None", "reading")),
        (["light  brown", "Light brown", "Light brown", "red"], ("Light brown", "red")),
    ],
)
def test_classes_keep_the_users_values(write, cells, classes):
    table = write("labels.csv", "\n".join(["hair colour", *cells]))
    assert read_labels(table, ["hair_colour"]).columns["hair_colour"].classes == classes


def test_a_continuous_column_is_refused_or_binned_on_request(write):
    ages = np.random.default_rng(0).permutation(40) + 0.5
    table = write("labels.csv", "n;age\n" + "".join(f"0;{a}\n" for a in ages).replace(".", ","))
    with pytest.raises(JaxprivError, match=r"continuous.*'age:4bins'"):
        read_labels(table, ["age"])
    found = read_labels(table, ["age:4bins", "age:18,30.5"]).columns
    assert found["age:4bins"].codes.tolist() == (ages // 10).tolist()
    assert found["age:18,30.5"].codes.tolist() == [(a >= 18) * 1 + (a >= 30.5) for a in ages]
    assert found["age:18,30.5"].classes == ("under 18", "18 to under 30.5", "30.5 or more")
    with pytest.raises(JaxprivError, match="write bins as"):
        read_labels(table, ["age:some"])


@pytest.mark.parametrize(
    ("module", "limit"),
    [
        (rows, "MAX_TABLE_BYTES"),
        (rows, "MAX_TABLE_ROWS"),
        (rows, "MAX_TABLE_CELLS"),
        (columns, "MAX_CLASSES"),
    ],
)
def test_limits_are_enforced(write, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 1)
    with pytest.raises(JaxprivError, match=r"(may hold|than the|limit is) 1\b"):
        read_labels(write("labels.csv", CLEAN), ["City"])
