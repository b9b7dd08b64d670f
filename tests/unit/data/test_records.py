import csv
import gzip
import io
import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddletrainer.data.records import MAX_ROW_CHARACTERS, data_files, json_rows, read_records, split_files
from paddletrainer.errors import UserError

ROWS = [{"src": 'Say "hi", 世界', "tgt": "one\ntwo; three"}, {"src": "007", "tgt": " a\tb | c "}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(separator=",", header=("src", "tgt"), rows=ROWS):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows([header, *(row.values() for row in rows)])
    return text.getvalue()


def read(tmp_path, name, content, encoding="utf-8"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
    return list(read_records([tmp_path / name], ["src", "tgt"], encoding))


FORMS = {
    "lines.jsonl": LINES,
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "objects.json": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "blank.json": "\n \n" + LINES.replace("}\n", "}\n\n").rstrip(),
    "joined.json": LINES.replace("{", "\ufeff{"),
    "keys.json": LINES.replace('"src"', '"SRC "'),
    "plain.csv": table(),
    "PLAIN.TSV": table("\t"),
    "tabs.csv": table("\t"),
    "semicolons.csv": "sep=;\n" + table(";"),
    "pipes.csv": table("|"),
    "header.csv": table(header=("Src ", "TGT")),
    "title.csv": 'The "src, tgt and more" export\nsrc\n,\n\n' + table() + ",\n\n",
    "fenced.csv": "```csv\n" + table() + "```\n",
    "joined.csv": table(rows=ROWS[:1]) + "\ufeff" + table(rows=ROWS[1:]),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_rows_of_a_clean_file(tmp_path, name):
    windows = "\ufeff" + FORMS[name].replace("\n", "\r\n")
    for records in (
        read(tmp_path, name, FORMS[name]),
        read(tmp_path, name, windows),
        read(tmp_path, name, windows, "gb18030"),
        read(tmp_path, name, FORMS[name], "utf-16"),
        read(tmp_path, name + ".gz", gzip.compress(windows.encode())),
    ):
        assert [record.fields for record in records] == ROWS


def test_spaces_typed_after_separators_are_no_part_of_the_cells(tmp_path):
    assert read(tmp_path, "a.csv", 'src, tgt\na, "b, c"\n')[0].fields == {"src": "a", "tgt": "b, c"}


def test_parquet(tmp_path, monkeypatch):
    pyarrow = pytest.importorskip("pyarrow")
    file = tmp_path / "a.parquet"
    pytest.importorskip("pyarrow.parquet").write_table(pyarrow.Table.from_pylist([*ROWS, {"src": "x"}]), file)
    records = list(read_records([file], ["src", "tgt"]))
    assert [record.fields for record in records] == [*ROWS, {"src": "x"}]
    assert records[2].place == f"{file}, row 3"
    with pytest.raises(UserError, match="cannot be read as Parquet"):
        read(tmp_path, "b.parquet", LINES)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(UserError, match=r"paddletrainer\[parquet\]"):
        list(read_records([file], []))


@pytest.mark.parametrize(("name", "content"), [("a.json", ""), ("a.csv", ""), ("a.csv", "src,tgt\n")])
def test_a_file_without_rows_is_named(tmp_path, capsys, name, content):
    assert read(tmp_path, name, content) == []
    assert f"{name} holds no rows" in capsys.readouterr().err


def test_a_null_is_told_from_an_absent_field_and_stays_inside_a_value(tmp_path):
    (record,) = read(tmp_path, "a.json", '{"src": null, "tgt": {"a": null}}')
    assert record.fields == {"tgt": {"a": None}}
    with pytest.raises(UserError, match="no 'src', since it is null"):
        record.text("src")


def test_rows_know_their_lines(tmp_path):
    assert [record.line for record in read(tmp_path, "a.json", json.dumps(ROWS, indent=1))] == [2, 6]
    assert [record.line for record in read(tmp_path, "a.csv", "Title\n" + table())] == [3, 5]


VALUES = st.recursive(st.booleans() | st.floats(allow_nan=False) | st.text('a\\"\n,]é😀'), st.lists, max_leaves=5)


@given(st.lists(st.fixed_dictionaries({"src": VALUES}), max_size=5), st.integers(1, 9), st.sampled_from([None, 1]))
def test_json_may_be_cut_anywhere_by_the_window(tmp_path_factory, rows, chunk, indent):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_CHUNK", chunk)
        records = read(tmp_path_factory.getbasetemp(), "cut.json", json.dumps(rows, indent=indent))
    assert [record.fields for record in records] == rows


BAD = [
    ("a.json", LINES + '{"src": "a" "tgt": "b"}\n' + LINES, "a.json, line 3: the row is not valid JSON"),
    ("a.json", LINES + '{"src": "a"\n' + LINES, "line 3: .* on line 4"),
    ("a.json", LINES + '{"src": "a', "line 3: .*Unterminated"),
    ("a.json", json.dumps(ROWS)[:-1], "closing ]"),
    ("a.json", LINES + '"text"', "line 3: a row must be a JSON object"),
    ("a.json", '{"src": "a", "src": "b"}', "line 1: the field 'src' is there twice"),
    ("a.json", '{"src": "a", "Src": "b"}', "line 1: the field 'src' is there twice"),
    ("a.json", '{"src": ' + "[" * 100 + "]" * 100 + "}", "limit of 100 levels"),
    ("a.json", '{"src": ' + "[" * 100_000, "limit of 100 levels"),
    ("a.json", '{"src": ' + "9" * 5000 + "}", "line 1: .*digits"),
    ("a.json", LINES.encode("gb18030"), "does not decode as utf-8.*data_encoding"),
    ("a.csv", table().encode("utf-16"), "does not decode as utf-8.*data_encoding"),
    ("a.json.gz", gzip.compress(LINES.encode())[:-9], "cannot be read"),
    ("a.json.gz", LINES, "cannot be read"),
    ("a.csv", "问,答\nc,d\n", "no header.* starts with '问,答'.* rename_columns"),
    ("a.csv", "src,tgt\na,b\nc,d,e\n", "line 3: the row has 3 cells"),
    ("a.csv", 'src,tgt\na,b\n"c,d\ne,f\n', "line 3: the row's quotes"),
    ("a.csv", "src,tgt,TGT\na,b,c\n", "'tgt' is there twice"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD, ids=[message for *_, message in BAD])
def test_a_bad_file_is_named_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, name, content)


@pytest.mark.parametrize(("name", "start", "unit"), [("a.json", '\n{"src": "', "x"), ("a.csv", "src\n", "x")])
def test_an_endless_row_is_refused(tmp_path, name, start, unit):
    with pytest.raises(UserError, match="line 2: the row is longer than the limit"):
        read(tmp_path, name, start + unit * (MAX_ROW_CHARACTERS + 1))


def test_an_unknown_codec_is_named(tmp_path):
    with pytest.raises(UserError, match="data_encoding is 'klingon'"):
        read(tmp_path, "a.json", b"{}", "klingon")


def make(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()


@pytest.mark.parametrize(
    ("train", "dev"),
    [
        (["train.json"], ["dev.json"]),
        (["Train.CSV.gz"], ["validation.jsonl"]),
        (["train/a.json", "train/b.tsv"], ["dev/a.json"]),
        (["train-00000-of-00002.parquet", "train-00001-of-00002.parquet"], ["val.parquet"]),
    ],
)
def test_splits_are_found_by_name(tmp_path, train, dev):
    make(tmp_path, *train, *dev, "README.md", "._train.json", "test.json")
    assert split_files(tmp_path, "train", "data") == [tmp_path / name for name in train]
    assert split_files(tmp_path, "dev", "data") == [tmp_path / name for name in dev]


def test_dev_wins_over_its_other_names(tmp_path):
    make(tmp_path, "dev.json", "eval.json", "validation.csv")
    assert split_files(tmp_path, "dev", "data") == [tmp_path / "dev.json"]


def test_a_file_or_a_folder_without_splits_is_training_data(tmp_path):
    make(tmp_path, "b.json", "a.csv")
    files = [tmp_path / "a.csv", tmp_path / "b.json"]
    assert split_files(tmp_path, "train", "data") == data_files(f"{files[0]},{files[1]}", "data") == files
    assert split_files(files[0], "train", "data") == files[:1]
    for path in (tmp_path, files[0]):
        with pytest.raises(UserError, match="dev_dataset_path"):
            split_files(path, "dev", "data")


def test_missing_and_ambiguous_splits(tmp_path):
    with pytest.raises(UserError, match="holds no file"):
        split_files(tmp_path, "train", "data")
    with pytest.raises(UserError, match=r"data: .*nowhere does not exist"):
        split_files(tmp_path / "nowhere", "dev", "data")
    make(tmp_path, "dev.json", "dev.csv")
    with pytest.raises(UserError, match=r"train\.json does not exist"):
        split_files(tmp_path, "train", "data")
    with pytest.raises(UserError, match=r"dev\.csv and dev\.json"):
        split_files(tmp_path, "dev", "data")


def test_held_out_files_under_other_names_are_never_trained_on(tmp_path):
    make(tmp_path, "my_train.json", "my_test.json")
    with pytest.raises(UserError, match="set train_dataset_path"):
        split_files(tmp_path, "train", "data")
