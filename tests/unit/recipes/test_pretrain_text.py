"""Pretraining straight from rows of text."""

import json

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddletrainer import cli
from paddletrainer.data.records import Record
from paddletrainer.data.tuning.packing import Packing
from paddletrainer.data.tuning.text import TextEncoder
from paddletrainer.errors import UserError
from paddletrainer.models import AutoModelForCausalLM
from paddletrainer.recipes.pretrain import Pretrain
from tests.toy_text import BOS, EOS, chat, toy_tokenizer, write_rows
from tests.tuning_runs import history, results, run, workspace
from tests.unit.data import ask_paddleformers_rows as peer
from tests.unit.data.chosen_rows import prepared
from tests.unit.recipes import pretraining

TOKENIZER = toy_tokenizer()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(workspace(tmp_path))
    return tmp_path


def rows_of(folder, rows, **settings):
    return prepared(folder, Pretrain, train_dataset_path=write_rows(folder / "a.jsonl", rows), **settings)["train"]


def trained_text(rows):
    return TOKENIZER.decode(np.concatenate([row["labels"] for row in rows]))


@given(st.lists(st.text("abc", min_size=1, max_size=30), max_size=8), st.integers(1, 12), st.booleans())
def test_every_token_is_trained_once_after_its_predecessor(texts, length, cuts):
    encoder = TextEncoder(TOKENIZER, EOS, None if cuts else length)
    rows = list(Packing(length, cuts=cuts).rows(encoder.encode(Record({"text": text}, "a", 1)) for text in texts))
    samples = [sample for row in rows for example in row for sample in example.samples]
    assert "".join(TOKENIZER.decode(sample.labels) for sample in samples) == "".join(f"{text}</s>" for text in texts)
    assert "".join(TOKENIZER.decode(sample.input_ids) for sample in samples) == "".join(f"<s>{text}" for text in texts)
    sizes = [sum(len(example.samples[0].labels) for example in row) for row in rows]
    assert all(size <= length for size in sizes)
    assert not cuts or set(sizes[:-1]) <= {length}


def test_whole_documents_are_packed_as_paddleformers_packs_them(folder):
    toy_tokenizer(adds_bos=False).save_pretrained(folder / "model")
    rows = rows_of(
        folder, [{"text": text} for text in peer.TEXTS], truncate_packing=False, max_seq_len=peer.TEXT_LENGTH
    )
    theirs = json.loads(peer.RECORDED.read_text())["text"]
    assert [np.stack(list(row.values())).tolist() for row in rows] == [np.hstack(row).tolist() for row in theirs]


def test_a_repeated_document_is_cut_wherever_its_row_ends(folder):
    settings = {"mix_strategy": "random", "num_samples_each_epoch": 3, "max_seq_length": 4}
    rows = rows_of(folder, [{"text": "abcd"}], **settings)
    assert trained_text(rows) == "abcd</s>" * 3
    assert [row["position_ids"].tolist() for row in rows] == [[0, 1, 2, 3], [0, 0, 1, 2], [0, 1, 0, 1], [0, 1, 2]]


def test_the_layouts_of_text(folder, caplog):
    message = {"messages": [{"role": "assistant", "content": "d"}]}
    rows = [{"text": "a"}, {"text": ["b", "c"]}, message, {"text": "<s>e</s>"}, {"text": " "}, {"text": None}]
    assert trained_text(rows_of(folder, rows)) == "a</s>b</s>c</s>d</s>e</s>"
    assert "2 of 6 rows dropped, since the text is empty" in caplog.text
    (folder / "books").mkdir()
    (folder / "books/one.txt").write_bytes(b"\xef\xbb\xbf[1]\r\n\r\nend")
    assert trained_text(prepared(folder, Pretrain, train_dataset_path="books")["train"]) == "[1]\n\nend</s>"


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"content": "a"}, {}, "line 1: .* it needs 'text'. .* set rename_columns"),
        ({"messages": chat("Q", "A")}, {}, "Use the recipe finetune"),
        ({"text": "a"}, {"input_dir": "data"}, "Keep either the token files or the rows"),
        ({"text": "a"}, {"split": "9,1"}, "set dev_share"),
    ],
)
def test_bad_input(folder, row, settings, message):
    with pytest.raises(UserError, match=message):
        rows_of(folder, [row], **settings)


def test_no_piece_is_longer_than_the_models_learned_positions(tmp_path):
    folder = workspace(tmp_path, "gpt2")
    positions = json.loads((folder / "model/config.json").read_text())["n_positions"]
    rows = rows_of(folder, [{"text": "a" * 3 * positions}], max_seq_length=2 * positions)
    assert max(row["position_ids"].max() for row in rows) == positions - 1
    assert trained_text(rows) == "a" * 3 * positions + "</s>"


def test_an_adapter_is_trained_by_epochs_from_the_models_own_loss(folder):
    texts = ["the quick brown fox", "jumps"]
    write_rows(folder / "text/train.jsonl", [{"text": text} for text in texts])
    settings = {"max_steps": -1, "num_train_epochs": 3, "max_seq_length": 16, "lora": True}
    output = run("pretrain", folder, dataset_name_or_path="text", **settings)
    model, losses = AutoModelForCausalLM.from_pretrained(folder / "model"), []
    first, second = ([*TOKENIZER.encode(text), EOS] for text in texts)
    assert first[0] == BOS
    for ids in (first[:17], first[16:], second):
        logits = model(paddle.to_tensor([ids[:-1]])).logits.numpy()[0].astype(np.float64)
        losses += list(np.log(np.exp(logits).sum(1)) - logits[range(len(logits)), ids[1:]])
    start, _, end = history(output, "loss")
    assert start == pytest.approx(np.mean(losses), rel=1e-5)
    assert (end < start, results(output)["epoch"]) == (True, 3)
    assert (output / "adapter_model.safetensors").exists()


def test_token_files_train_an_adapter_too(tmp_path):
    pretraining.write_corpus(tmp_path)
    assert cli.main(["pretrain", *pretraining.flags(tmp_path, lora=True, continue_training=True, max_steps=1)]) == 0
    assert (tmp_path / "out/adapter_model.safetensors").exists()
