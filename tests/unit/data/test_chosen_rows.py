"""The dev share, caps, other column names, rows in memory, and tokenizing in several processes."""

import json
import os

import numpy as np
import pytest

from paddletrainer.data.tuning import parallel
from paddletrainer.data.tuning.supervised import SupervisedEncoder
from paddletrainer.errors import UserError
from paddletrainer.recipes.dpo import DPO
from tests.compat.recording import run_peer
from tests.toy_text import TEMPLATE, chat, toy_tokenizer, write_rows
from tests.tuning_runs import ROWS, workspace
from tests.unit.data.chosen_rows import named, prepared, prompts, recipe_of

DEV = ["a0", "a24", "a27", "a37"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(workspace(tmp_path))
    return tmp_path


def from_file(folder, rows, **settings):
    return prepared(folder, train_dataset_path=write_rows(folder / "a.jsonl", rows).name, **settings)


def from_memory(folder, rows, **settings):
    (recipe := recipe_of(folder, **settings)).use_rows("train", rows)
    recipe.prepare()
    return recipe.splits


def test_the_dev_share_follows_from_the_rows_alone(folder, caplog):
    rows = named("a", 40)
    splits = from_file(folder, rows, dev_share=0.1, do_eval=True)
    train, dev = prompts(splits["train"]), prompts(splits["dev"])
    assert dev == DEV  # A resumed run relies on these, also after an upgrade.
    assert sorted(train + dev) == sorted(row["src"] for row in rows)
    assert caplog.text.count("dev_share takes 4 of the 40 training rows") == 1
    assert prompts(from_memory(folder, rows[::-1], dev_share=0.1, do_eval=True, seed=7)["dev"]) == dev[::-1]
    assert prompts(from_file(folder, rows, dev_share=0.1)["train"]) == train


def test_no_dev_row_is_trained_as_a_copy_or_a_repeat(folder):
    write_rows(folder / "a.jsonl", [row | {"id": number} for number, row in enumerate(named("a", 20) * 2)])
    (folder / "b.csv").write_text("src,tgt,system\n" + "".join(f"a{number},x,\n" for number in range(10, 30)))
    settings = {"mix_strategy": "interleave_over", "train_dataset_prob": "1,9", "zero_padding": True, "do_eval": True}
    splits = prepared(folder, train_dataset_path="a.jsonl,b.csv", dev_share=0.3, **settings)
    train, dev = set(prompts(splits["train"])), set(prompts(splits["dev"]))
    assert (len(train | dev), train & dev) == (30, set())
    assert 18 <= splits["dev"].counts.rows <= 20


def test_a_dev_share_says_that_it_replaces_a_dev_split(folder, caplog):
    prepared(folder, dataset_name_or_path="rows/train.json", dev_share=0.25, do_eval=True)
    assert "is not used" not in caplog.text
    prepared(folder, dataset_name_or_path="rows", dev_share=0.25, do_eval=True)
    assert "The dev split of rows is not used" in caplog.text


def test_a_config_may_list_its_data_sets(folder):
    settings = {"model_name_or_path": "model", "output_dir": "out", "train_dataset_path": ["a b.json", "rows"]}
    (folder / "run.json").write_text(json.dumps(settings))
    assert DPO.from_command(["run.json", "--do_train"]).data.train_dataset_path == "a b.json,rows"


def test_pairs_have_a_dev_share_and_a_folder_too(folder):
    splits = prepared(folder, DPO, train_dataset_path="pairs/train.jsonl", dev_share=0.25, do_eval=True)
    assert [rows.counts.rows for rows in splits.values()] == [6, 2]
    assert prepared(folder, DPO, dataset_name_or_path="pairs", do_eval=True)["dev"].counts.rows == 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dev_share": 0.5, "dev_dataset_path": "rows/dev.json"}, "Keep one"),
        ({"dev_share": 0.5}, "leaves none of the 3 rows of a.jsonl to train on"),
        ({"dev_share": 20}, "must be at least 0 and below 1"),
        ({"do_eval": True}, "Set dev_dataset_path or dev_share"),
        ({"dataset_type": "offline"}, "give the rows in train_dataset_path"),
        ({"rename_columns": '{"src": "a", "tgt": "a"}'}, "gives two of the row's fields the name 'a'"),
    ],
)
def test_bad_settings(folder, settings, message):
    with pytest.raises(UserError, match=message):
        from_file(folder, named("a", 1) * 3, **settings)


def test_a_cap_takes_the_first_rows_of_each_data_set(folder, caplog):
    write_rows(folder / "a.jsonl", [*named("a", 4), {"broken": "but never read"}])
    write_rows(folder / "b.jsonl", named("b", 3))
    settings = {"max_train_samples": 2, "max_eval_samples": 3, "dev_dataset_path": "b.jsonl", "do_eval": True}
    splits = prepared(folder, train_dataset_path="a.jsonl,b.jsonl#1", **settings)
    assert (prompts(splits["train"]), len(splits["dev"])) == (["a0", "a1", "b0"], 3)
    assert "a.jsonl is capped at 2 rows. Those from a.jsonl, line 3 on are left out." in caplog.text
    assert caplog.text.count("is capped") == 2


def test_a_cap_does_not_move_the_dev_share(folder):
    splits = from_file(folder, named("a", 40), dev_share=0.1, do_eval=True, max_train_samples=5)
    assert (len(splits["train"]), prompts(splits["dev"])) == (5, DEV)


def test_each_of_several_folders_gives_its_own_split(folder):
    write_rows(folder / "more/train.json", named("a", 1))
    write_rows(folder / "more/dev.json", named("d", 2))
    assert list(map(len, prepared(folder, dataset_name_or_path="rows,more", do_eval=True).values())) == [9, 6]


def test_renamed_columns_give_the_same_tokens(folder, caplog):
    expected = from_file(folder, ROWS)["train"].digest
    (folder / "a.csv").write_text(
        "A title\n问题;Good Answer;tgt\n" + "".join(f"{r['src']};{r['tgt']};bad\n" for r in ROWS)
    )
    renames = json.dumps({"问题": "src", "good answer": "tgt", "absent": "system"})
    assert prepared(folder, train_dataset_path="a.csv", rename_columns=renames)["train"].digest == expected
    assert 'not used: "tgt (replaced)"' in caplog.text
    assert "renames 'absent' to 'system', but no row has 'absent'" in caplog.text
    swapped = [{"src": row["tgt"], "tgt": row["src"]} for row in ROWS]
    assert from_file(folder, swapped, rename_columns='{"src": "tgt", "tgt": "src"}')["train"].digest == expected
    with pytest.raises(UserError, match="renames 'src' to 'ask', but no row has 'src'"):
        from_file(folder, [{"ask": "Q", "tgt": "A"}], rename_columns='{"src": "ask"}')


def test_split_multi_turn_trains_the_same_labels_in_a_row_for_each_reply(folder, caplog):
    toy_tokenizer(TEMPLATE).save_pretrained(folder / "model")
    rows = [{"messages": chat("Q1", "A1", "Q2", "A2")}]
    (whole,), (first, second) = (from_file(folder, rows, split_multi_turn=flag)["train"] for flag in (False, True))
    assert second["input_ids"].tolist() == whole["input_ids"].tolist()
    labels = np.concatenate([first["labels"], second["labels"]])
    assert labels[labels >= 0].tolist() == whole["labels"][whole["labels"] >= 0].tolist()
    assert "1 split by split_multi_turn, which makes 2 samples" in caplog.text


class Indexed:
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index % len(ROWS)]


def test_rows_in_memory_are_read_as_their_file(folder):
    pandas = pytest.importorskip("pandas")
    expected = from_file(folder, ROWS)["train"]
    frame = pandas.DataFrame(ROWS).assign(system=np.nan)
    for rows in (ROWS, iter(ROWS), Indexed(), frame, frame.to_dict("records")):
        found = from_memory(folder, rows)["train"]
        assert (found.digest, found.counts) == (expected.digest, expected.counts)
    arrays = [{"input_ids": np.arange(4), "labels": (0, 1, 2, np.int32(3))}]
    assert from_memory(folder, arrays)["train"][0]["labels"].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([*ROWS, {"src": "Q"}], r"^train_dataset\[12\]: the row has no 'tgt'"),
        (["text"], r"train_dataset\[0\]: a row must be a dict"),
        ([{"src": b"Q", "tgt": "A"}], r"train_dataset\[0\]: .* the type bytes"),
        ({"train": ROWS}, "give one of them"),
        (3, "must be a list of rows"),
        ([], "train_dataset has no rows to learn from"),
    ],
)
def test_bad_rows_in_memory_are_named(folder, rows, message):
    with pytest.raises(UserError, match=message):
        from_memory(folder, rows)


READ_A_DATASET = """
import datasets, json, sys
from paddletrainer.data.records.memory import RowsInMemory
rows = datasets.Dataset.from_list(json.loads(sys.argv[1])).select([1, 0])
for each in rows, rows.with_format("numpy"), rows.to_iterable_dataset().select_columns("id"):
    print(json.dumps([record.fields for record in RowsInMemory(each, "rows").read((), print)]))
"""


@pytest.mark.slow
def test_a_dataset_gives_the_rows_that_it_was_made_from(transformers_python):
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"city": "Paris"}}]}
    rows = [{"id": 0, "messages": chat("Q", "A")}, {"id": 1, "messages": [*chat("Q"), call]}]
    printed = run_peer(transformers_python, "-c", READ_A_DATASET, json.dumps(rows))
    assert list(map(json.loads, printed.splitlines())) == [rows[::-1], rows[::-1], [{"id": 1}, {"id": 0}]]


@pytest.mark.slow
def test_several_processes_give_what_one_gives(folder, monkeypatch):
    monkeypatch.setattr(parallel, "BYTES_BEFORE_WORKERS", 1)
    monkeypatch.setattr(parallel, "BYTES_IN_A_JOB", 1000)
    toy_tokenizer(TEMPLATE).save_pretrained(folder / "model")
    rows = [{"messages": chat("Q" * (n % 50), "A" * (n % 7)), f"key{n // 40}": n} for n in range(100)]
    rows.append({"input_ids": [5, 5], "labels": [5, 5]})
    encode = SupervisedEncoder.encode
    monkeypatch.setattr(SupervisedEncoder, "encode", lambda *a: (folder / f"{os.getpid()}.pid").touch() or encode(*a))
    one, three = (from_memory(folder, rows, max_length=32, data_cache=n, dataset_num_proc=n)["train"] for n in (1, 3))
    assert (three.digest, three.counts) == (one.digest, one.counts)
    assert len(list(folder.glob("*.pid"))) == 4

    (folder / "bad.jsonl").write_text("\n".join([*map(json.dumps, [*rows, {"src": "Q"}]), "{broken"]))
    with pytest.raises(UserError, match=r"line 102: the row has no 'tgt'.*\n.*line 103"):
        prepared(folder, train_dataset_path="bad.jsonl", dataset_num_proc=2)
    parent = os.getpid()
    monkeypatch.setattr(SupervisedEncoder, "encode", lambda *a: encode(*a) if os.getpid() == parent else os._exit(1))
    with pytest.raises(UserError, match="Set dataset_num_proc to fewer than 2"):
        from_memory(folder, rows, dataset_num_proc=2)


@pytest.mark.parametrize("name", ["sft-train", "sft-function-call-train", "dpo-train", "dpo-function-call-train"])
def test_paddleformers_sample_rows_are_trained_whole(shared, folder, name):
    """Their characters are unknown to the tokenizer, so the trained tokens are counted, one for each character."""
    file = shared / f"paddleformers/data/{name}.jsonl"
    template = TEMPLATE.replace("{% for", "{{ tools | tojson if tools }}{% for").replace(
        "{{ m.content }}",
        "{{ m.content if m.content is string else m.content | tojson }}{{ m.tool_calls | tojson if m.tool_calls }}",
    )
    toy_tokenizer(template).save_pretrained(folder / "model")
    rows = prepared(folder, **{"kind": DPO} if "dpo" in name else {}, train_dataset_path=file, max_seq_len=9999)[
        "train"
    ]
    lengths = []
    for row in map(json.loads, file.read_text(encoding="utf-8").splitlines()):
        messages = row.get("chosen_response", row.get("messages", [])) + row.get("rejected_response", [])
        replies = [message for message in messages if message["role"] == "assistant"]
        replies += [{"content": text} for text in row.get("tgt", []) + [each[0] for each in row.get("response", [])]]
        calls = [json.dumps(each["tool_calls"], ensure_ascii=False) for each in replies if each.get("tool_calls")]
        lengths += [len(reply["content"]) + 1 for reply in replies] + list(map(len, calls))
    assert (rows.counts.rows, rows.counts.cut_rows, rows.counts.warnings()) == (4, 0, [])
    assert rows.counts.trained_tokens == sum(lengths)
