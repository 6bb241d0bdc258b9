import gzip
import json
import sys

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import fedexec as fx
from fedexec.data import load
from fedexec.data.readers import _csv_head, _duckdb

CLEAN = """site,age,dose,sex,smoker,seen
007,63,2.5,Male,true,2024-01-31
7,41,NA,Female,false,2024-02-01
NA,,-0.25,,,
007,50,1200.5,Male,TRUE,1970-01-02
"""
NAN = np.nan
EXPECTED = {
    "007": {"age": [63, 50], "dose": [2.5, 1200.5], "sex": [1, 1], "smoker": [1, 1], "seen": [19753, 1]},
    "7": {"age": [41], "dose": [NAN], "sex": [0], "smoker": [0], "seen": [19754]},
    "NA": {"age": [NAN], "dose": [-0.25], "sex": [NAN], "smoker": [NAN], "seen": [NAN]},
}
SEMICOLONS = CLEAN.replace(",", ";")


def contents(data):
    return {client: {name: rows.tolist() for name, rows in data[client].items()} for client in data}


def assert_expected(data):
    assert data.client_ids == list(EXPECTED)
    np.testing.assert_equal(contents(data), EXPECTED)
    assert data.schema["columns"]["sex"] == {"type": "category", "categories": ["Female", "Male"]}


@pytest.fixture
def file(tmp_path):
    def write(text, name="table.csv"):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",\n"),
        "\ufeff" + CLEAN.replace("\n", "\r\n", 2).rstrip(),
        "Visits in 2024,,,,,\n\n" + CLEAN.replace("\n7", "\n  \n,,,,,\n\n7"),
        "Exported\n" + SEMICOLONS,
        '"Visits\nin 2024",,,,,\n' + CLEAN.replace("age", '"age\n"'),
        SEMICOLONS.replace("1200.5", "1.200,5").replace("2.5", "2,5").replace("-0.", "\N{MINUS SIGN}0,"),
        CLEAN.replace("1200.5", '"1,200.5"').replace("41,NA", "4.1e1,null"),
        CLEAN.replace("site", "SITE ").replace("Male,TRUE", "male.,True"),
        CLEAN.replace("2024-01-31", "31/01/2024").replace("2024-02-01", "1/2/2024").replace("1970-01-02", "02/01/1970"),
    ],
)
def test_a_file_as_people_save_it(file, text):
    assert_expected(load(file(text), "site"))


def test_a_long_file_takes_the_same_values(file, monkeypatch):
    monkeypatch.setattr(_duckdb, "_MOST_FETCHED_AS_STRINGS", 1)
    monkeypatch.setattr(_csv_head, "_HEAD_RECORDS", 2)
    assert_expected(load(file(CLEAN.replace("1200.5", '"1,200.5"')), "site"))


def test_every_table_format_gives_the_same_dataset(file, tmp_path):
    frame = pd.read_csv(file(CLEAN), dtype={"site": str, "age": "Int32"}, keep_default_na=False, na_values=["", "NA"])
    frame["site"], frame["seen"] = ["007", "7", "NA", "007"], pd.to_datetime(frame["seen"])
    frame.to_parquet(tmp_path / "table.parquet")
    frame.to_json(tmp_path / "table.jsonl", orient="records", lines=True, date_format="iso")
    odd_name = file(gzip.compress(CLEAN.encode()), "year=1/it's [a]*.CSV.gz")
    for source in (frame, frame.set_index("site"), pa.table(frame), *tmp_path.glob("table.*"), odd_name):
        assert_expected(load(source, "site"))


def test_names_stay_text(file):
    names = ['a"; DROP TABLE cells; --', "$file", "it's"]
    for source in (
        file('"a""; DROP TABLE cells; --",$file,it\'s\n1,2,3\n', "a[1].csv"),
        file(json.dumps(dict(zip(names, [1, 2, 3], strict=True))), "a[1].jsonl"),
    ):
        file("other\n4\n", f"a1{source.suffix}")
        assert contents(load(source)) == {"a[1]": dict(zip(names, [[1], [2], [3]], strict=True))}


def test_a_folder_has_a_client_for_each_file_and_one_set_of_codes(file, tmp_path):
    file("age,sex\n1,Male\n", "sites/007.csv"), file("SEX;Age\nFemale;\n;3\n", "sites/oslo.tsv")
    file("age,sex\n", "sites/empty.csv"), file("notes", "sites/README.txt"), file("", "sites/.DS_Store")
    expected = {
        "007": {"age": [1], "sex": [1]},
        "empty": {"age": [], "sex": []},
        "oslo": {"age": [NAN, 3], "sex": [0, NAN]},
    }
    np.testing.assert_equal(contents(load(tmp_path / "sites")), expected)
    file("age,sex\n1,Male\nold,Male\n", "sites/rome.csv")
    with pytest.raises(fx.DataError, match=r"rome\.csv, line 3: 'old' in column 'age'"):
        load(tmp_path / "sites")


def test_each_file_of_a_folder_has_its_own_spellings(file, tmp_path):
    file("x,day,code\n1.125,01/13/1970,1.0\n7,01/02/1970,\n", "sites/us.csv")
    file("x;day;code\n1,5;13/01/1970;1\n2,5E-1;01/02/1970;2\n", "sites/de.csv")
    expected = {
        "de": {"x": [1.5, 0.25], "day": [12, 31], "code": [0, 1]},
        "us": {"x": [1.125, 7], "day": [12, 1], "code": [0, NAN]},
    }
    np.testing.assert_equal(
        contents(load(tmp_path / "sites", schema={"x": {}, "day": {}, "code": "category"})), expected
    )
    file("", "sites/fr.csv.zip")
    with pytest.raises(fx.DataError, match=r"no known format: fr\.csv\.zip"):
        load(tmp_path / "sites")


def test_what_pandas_writes_and_holds(file):
    assert list(load(file("land,2019,2021\nA,1,2\n")).schema["columns"]) == ["land", "2019", "2021"]
    assert load(file(",,v\nA,x,1\nB,y,2\n")).row_counts.tolist() == [2]
    np.testing.assert_equal(load(file('v\n1\n""\n\n2\n'))["table"]["v"], [1, NAN, 2])
    frame = pd.DataFrame({"who": [7] * 10_001, "x": [1] * 10_001}, dtype=object)
    frame.loc[4321] = "007", 2.5
    assert load(frame, "who")["007"]["x"].tolist() == [2.5]
    given = {
        "x": pd.array(["u", None], dtype="string"),
        "y": np.ma.masked_equal([-9, 1], -9),
        "z": np.float32([0.1, 1]),
    }
    data = load(given, columns=list("xyz"), schema={"z": {"missing": [0.1]}})
    np.testing.assert_equal(contents(data), {0: {"x": [0, NAN], "y": [NAN, 1], "z": [NAN, 1]}})


def test_large_integers_stay_exact(file, tmp_path):
    with pytest.warns(UserWarning, match="'a' has whole numbers such as 16777217") as warned:
        rows = load(file("a,b,c\n16777217,9007199254740993,20000000\n,2,\n"))["table"]
    assert [(x.dtype, x[0]) for x in rows.values()] == [("f8", 16777217), ("i8", 9007199254740993), ("f8", 20000000)]
    assert len(warned) == 1
    duckdb.sql("SELECT 9007199254740993 AS who, [1, 2] AS x").write_parquet(str(tmp_path / "t.parquet"))
    assert contents(load(tmp_path / "t.parquet", "who")) == {9007199254740993: {"x": [[1, 2]]}}


def test_a_schema_fixes_types_categories_and_markers(file):
    schema = {
        "Age": {"type": "float32", "missing": [63, "?"]},
        "sex": {"categories": ["male", "other", "female", "NA"]},
        "seen": {"type": "date", "format": "%m/%d/%Y"},
        "n": "int32",
    }
    data = load(file("age,sex,seen,n,unused\n63,Male,01/02/1970,1,x\n?,NA,01/03/1970,2.0,y\n"), schema=schema)
    np.testing.assert_equal(contents(data), {"table": {"Age": [NAN, NAN], "sex": [0, 3], "seen": [1, 2], "n": [1, 2]}})
    assert str(data.row_type) == "{'Age': float32, 'n': int32, 'seen': float32, 'sex': float32}"
    assert data.split(0.5)[0].schema == data.schema
    assert data.map(lambda row: row).schema is None


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN, {"client_column": "hospital"}, "no column 'hospital'. Its columns are 'site', 'age'"),
        (CLEAN + "7,1\n", {}, r"table\.csv, line 6: missing columns"),
        ("a,b\n1,2\n3,4,5\n4,5,6\n7,8,9\n", {}, "line 3: too many columns"),
        ('a,b\n1,"x\n2,y\n3,z\n', {}, "line 2"),
        (CLEAN + "\n,1,1,,,\n", {"client_column": "site"}, "line 7: the client column 'site'"),
        (CLEAN + "Total,154,1,,,\n", {"client_column": "site"}, "line 6: this looks like a row of totals"),
        (CLEAN.replace("41", "about 41"), {"columns": ["age"]}, "line 3: 'about 41' in column 'age' is not a number"),
        ('a,b\n"1,234",x\n"5,678",y\n', {}, "'1,234' in column 'a' could have decimals or thousands"),
        ("a;b\n1.234;x\n12;y\n", {}, "could have decimals or thousands"),
        ("a,b\n5%,x\n12%,y\n", {}, "'5%' in column 'a' is not a number"),
        ("a,b\n01/02/2024,x\n", {}, "day or the month first"),
        ("a,b\n9007199254740993,x\n,y\n", {}, "line 2: '9007199254740993' in column 'a' would be rounded"),
        ("a,b\n?,x\n?,y\n3.5,z\n", {}, r"'\?' in column 'a' is not a number"),
        ("a,b\nTRUE,x\n?,y\n", {}, "neither true nor false"),
        ("a;b\n" + "950;x\n" * 300 + "1.200;y\n", {}, "line 302: '1.200' in column 'a' could have"),
        ("a,b\n" + "950,x\n" * 300 + "1_2,y\n", {}, "line 302: '1_2'"),
        ("a\tb\n1.200\t1,5\n", {}, "could have decimals or thousands"),
        ("a,b\n10\N{SUPERSCRIPT TWO},x\n1,y\n2,z\n", {}, "is not a number"),
        ("x,y,,\n1,2,mean,3.5\n3,4,,\n", {}, "line 2: this looks like data"),
        ("Oslo,63,Male\nRome,41,Male\n", {}, "line 1: this looks like data"),
        ("site,a\nx,y\nsite,a\n", {"client_column": "site"}, "line 3: this repeats the header"),
        (b"a,b\n" + b"1,x\n" * 9000 + b"1,\xe9\n", {}, "line 9002 is not UTF-8"),
        ("a,b\n99999999999999999999,x\n", {}, "would be rounded"),
        ("a,b\nAa,1\naa,2\n", {}, "may or may not be"),
        ("a,a\n1,2\n", {}, "two columns are named 'a'"),
        ("1,2\n3,4\n", {}, "Add a header"),
        ("a,b\n", {}, "no rows"),
        ("", {}, "is empty"),
        ("a,b\nné,1\n".encode("latin-1"), {}, "not UTF-8"),
        (CLEAN, {"schema": {"sex": {"categories": ["Male"]}}}, "line 3: 'Female' .* not among the schema's"),
        (CLEAN, {"schema": {"dose": "int32"}}, "line 2: 2.5 in column 'dose' does not fit int32"),
        (CLEAN, {"schema": {"dose": "decimal"}}, "needs a type among"),
        (CLEAN, {"split": "train"}, "has no splits"),
    ],
    ids=lambda value: repr(value)[-25:],
)
def test_what_is_damaged_or_ambiguous_is_named(file, text, options, message):
    with pytest.raises(fx.DataError, match=message):
        load(file(text), **options)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.jsonl", '{"x": [1, 2]}\n{"x": [3]}\n', "record 2: the lists in column 'x' differ"),
        ("t.jsonl", '{"x": {"y": 1}}\n', "Flatten it"),
        ("t.jsonl", '{"x": 1}\n{"x": \n', "Cannot read"),
        ("t.jsonl", '{"age": 1}\n{"Age": 2}\n', "differ only in case"),
        ("t.parquet", "PAR1", "Cannot read"),
        ("t.xlsx", "PK", "export a spreadsheet as CSV"),
    ],
)
def test_mistakes_in_other_formats(file, name, text, message):
    with pytest.raises(fx.DataError, match=message):
        load(file(text, name))


def test_arrays_keep_their_dtypes_and_ids():
    data = load({"who": [7, 3, 7], "x": np.arange(6, dtype="u1").reshape(3, 2), "word": ["b", "a", None]}, "who")
    np.testing.assert_equal(
        contents(data), {7: {"x": [[0, 1], [4, 5]], "word": [1, NAN]}, 3: {"x": [[2, 3]], "word": [0]}}
    )
    assert (data.client_ids, data[7]["x"].dtype) == ([7, 3], np.uint8)
    with pytest.warns(UserWarning, match="differ only in case"):
        assert len(load({"who": ["Oslo", "oslo"], "x": [1, 2]}, "who")) == 2


def test_a_missing_extra_names_its_command(file, monkeypatch):
    monkeypatch.setitem(sys.modules, "duckdb", None)
    with pytest.raises(fx.DataError, match=r"pip install 'fedexec\[tables\]'"):
        load(file(CLEAN))
