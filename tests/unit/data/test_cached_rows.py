import os
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddletrainer.data.records.data_sets import DataSet
from paddletrainer.data.tuning.cache import cached_rows
from paddletrainer.data.tuning.example import Example
from paddletrainer.data.tuning.packing import Packing
from paddletrainer.data.tuning.rows import pad_rows
from paddletrainer.data.tuning.selection import Selection
from paddletrainer.data.tuning.source import Source
from paddletrainer.data.tuning.supervised import SupervisedEncoder
from paddletrainer.errors import UserError
from tests.toy_text import EOS, TEMPLATE, toy_tokenizer, write_rows

ROWS = [{"src": "Q", "tgt": "0"}, {"src": "Q", "tgt": "012"}]


def prepare(folder, rows=None, max_length=8, template=None, packed=None, vocabulary=128):
    file = write_rows(folder / "train.json", rows) if rows is not None else folder / "train.json"
    encoder = SupervisedEncoder(toy_tokenizer(template), vocabulary, max_length, 1024)
    selection = Selection([DataSet("train", [file])])
    return cached_rows(Source(selection, encoder, Packing(packed), vocabulary), folder / "cache")


def test_padding_is_masked_by_position(tmp_path):
    batch = pad_rows(list(prepare(tmp_path, ROWS)))
    assert batch["labels"].tolist() == [[-100, 7, EOS, -100, -100], [-100, 7, 8, 9, EOS]]
    assert batch["attention_mask"].tolist() == [[1, 1, 1, 0, 0], [1] * 5]


def test_packed_samples_restart_their_positions_and_share_no_target(tmp_path):
    (row,) = prepare(tmp_path, [ROWS[0], {"src": "Q", "tgt": "01"}], packed=8)
    assert row["position_ids"].tolist() == [0, 1, 2, 0, 1, 2, 3]
    assert row["labels"].tolist() == [-100, 7, EOS, -100, 7, 8, EOS]


@given(st.lists(st.integers(1, 10), max_size=40), st.booleans())
def test_packing_keeps_every_example_once_within_the_length(sizes, greedy):
    examples = [Example((number,), size) for number, size in enumerate(sizes)]
    rows = list(Packing(10, greedy).rows(examples))
    assert all(0 < sum(example.size for example in row) <= 10 for row in rows)
    packed = [example for row in rows for example in row]
    assert (sorted(packed) if greedy else packed) == examples


def test_greedy_packing_fills_the_emptiest_row():
    rows = Packing(10, greedy=True).rows(Example((), size) for size in (6, 7, 3, 3))
    assert [[example.size for example in row] for row in rows] == [[6, 3], [7, 3]]


def test_counts_and_drops_are_reported_from_the_cache_too(tmp_path, caplog):
    prepare(tmp_path, [*ROWS, {"src": "x" * 12, "tgt": "A"}, {"src": "Q", "tgt": "x" * 12}])
    counts = prepare(tmp_path).counts
    counts.report("train")
    assert "4 rows, 15 tokens (12 trained), 1 cut, 1 dropped" in caplog.text
    assert "1 of 4 rows dropped" in caplog.text
    assert "train.json, line 3" in caplog.text
    assert counts.example.strip() == "<s>Q⟦0</s>⟧"


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "has no rows to learn from"),
        ([{"src": "x" * 12, "tgt": "A"}], r"max_length \(8\)"),
        ([{"src": "Q"}, {"src": "Q"}, {"src": 1, "tgt": "A"}], r"line 1: .*\n.*line 3: [^\n]*$"),
        ([{"src": "Q", "tgt": "~"}], "line 1: the tokenizer gives the id 100"),
    ],
)
def test_bad_data_leaves_nothing_in_the_cache(tmp_path, rows, message):
    with pytest.raises(UserError, match=message):
        prepare(tmp_path, rows, vocabulary=100)
    assert not [entry for entry in (tmp_path / "cache").iterdir() if entry.is_dir()]


def test_the_cache_is_reused_and_never_stale(tmp_path):
    first = prepare(tmp_path, ROWS)
    written = first.folder.stat().st_mtime_ns, (tmp_path / "train.json").stat()
    assert prepare(tmp_path).folder.stat().st_mtime_ns == written[0]
    others = [prepare(tmp_path, max_length=9), prepare(tmp_path, template=TEMPLATE), prepare(tmp_path, packed=8)]
    assert len({rows.folder for rows in (first, *others)}) == 4
    write_rows(tmp_path / "train.json", [{"src": "Q", "tgt": "1"}, ROWS[1]])
    os.utime(tmp_path / "train.json", ns=(written[1].st_atime_ns, written[1].st_mtime_ns))
    assert prepare(tmp_path)[0]["labels"].tolist() == [-100, 8, EOS]


DAMAGES = {
    "cut": lambda file: os.truncate(file, 9),
    "zeroed": lambda file: file.write_bytes(bytes(file.stat().st_size)),
    "one digit": lambda file: file.write_bytes(file.read_bytes().replace(b"2", b"1", 1) + b" "),
    "other JSON": lambda file: file.write_text("[]"),
    "missing": lambda file: file.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", ["tokens.bin", "offsets.bin", "counts.json", "checksums.json"])
def test_a_damaged_entry_is_built_again(tmp_path, caplog, name, damage):
    first = prepare(tmp_path, ROWS)
    DAMAGES[damage](first.folder / name)
    rows = prepare(tmp_path)
    assert rows[1]["labels"].tolist() == [-100, 7, 8, 9, EOS]
    assert (rows.counts, rows.digest) == (first.counts, first.digest)
    assert caplog.text.count("are damaged") == 1


def test_the_digest_follows_the_rows_alone(tmp_path):
    digest = prepare(tmp_path, ROWS).digest
    (tmp_path / "moved").mkdir()
    assert prepare(tmp_path / "moved", ROWS, max_length=9).digest == digest
    others = [prepare(tmp_path, packed=8), prepare(tmp_path, ROWS[::-1]), prepare(tmp_path, ROWS[:1])]
    assert len({digest, *(rows.digest for rows in others)}) == 4


def test_of_several_ranks_one_tokenizes(tmp_path, monkeypatch):
    write_rows(tmp_path / "train.json", ROWS * 100)
    builds, examples = [], Source.examples
    monkeypatch.setattr(Source, "examples", lambda *args: builds.append(1) or examples(*args))
    with ThreadPoolExecutor(4) as ranks:
        assert [len(rows) for rows in ranks.map(prepare, [tmp_path] * 4)] == [200] * 4
    assert builds == [1]


def test_a_cache_that_cannot_be_written_names_its_setting(tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(UserError, match="Set data_cache"):
        prepare(tmp_path, ROWS)


def test_workers_are_sent_no_tokens(tmp_path):
    sent = pickle.dumps(prepare(tmp_path, ROWS * 50))
    assert len(sent) < 500
    assert len(pickle.loads(sent)) == 100


@pytest.mark.slow
def test_preparation_holds_a_small_part_of_the_tokens_at_a_time(tmp_path):
    write_rows(tmp_path / "train.json", [{"src": "q" * 200, "tgt": "a" * 200}] * 1500)
    tracemalloc.start()
    try:
        rows = prepare(tmp_path, max_length=512, packed=1024)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (rows.folder / "tokens.bin").stat().st_size / 10
