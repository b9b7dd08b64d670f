"""Padding, truncation, decoding and new tokens."""

import json
import pickle

import numpy as np
import paddle
import pytest

from paddletrainer import DataCollatorWithPadding
from paddletrainer.data.tokenizer import Tokenizer
from paddletrainer.errors import UserError
from tests.compat.recording import recording, run_peer
from tests.toy_text import BOS, EOS, chat, toy_tokenizer
from tests.unit.data import tokenizer_calls


def with_unknown_token():
    return Tokenizer(toy_tokenizer().backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>")


@recording("transformers", keep=["answers.json"])
def transformers_batches(python, folder):
    tokenizer = with_unknown_token()
    tokenizer.save_pretrained(folder / "plain")
    tokenizer_calls.add_tokens(tokenizer)
    tokenizer.save_pretrained(folder / "extended")
    run_peer(python, "-m", "tests.unit.data.tokenizer_calls", folder)


def test_batches_are_those_of_transformers(transformers_batches):
    theirs = json.loads((transformers_batches / "answers.json").read_text())["batches"]
    assert tokenizer_calls.batches(with_unknown_token()) == theirs


def test_new_tokens_are_those_of_transformers_and_load_again_here_and_there(transformers_batches, tmp_path):
    theirs, tokenizer = json.loads((transformers_batches / "answers.json").read_text()), with_unknown_token()
    before = tokenizer.fingerprint()
    assert tokenizer_calls.add_tokens(tokenizer) == theirs["counts"]
    assert tokenizer.fingerprint() != before
    tokenizer.save_pretrained(tmp_path)
    for ours in (tokenizer, Tokenizer.from_pretrained(tmp_path)):
        assert tokenizer_calls.added(ours) == theirs["added there"] == theirs["added here"]


def test_a_call_leaves_the_tokenizer_as_it_was_and_changed_limits_are_saved(tmp_path):
    tokenizer = toy_tokenizer()
    before = tokenizer.fingerprint()
    assert tokenizer("abcdef", max_length=3).input_ids == tokenizer.encode("ab")
    assert (tokenizer.fingerprint(), len(tokenizer.encode("abcdef"))) == (before, 7)
    tokenizer.truncation_side, tokenizer.model_max_length = "left", 3
    tokenizer.save_pretrained(tmp_path)
    assert Tokenizer.from_pretrained(tmp_path)("abcdef", truncation=True).input_ids == tokenizer.encode("ef")


def test_tensors_come_and_go_and_ignored_labels_are_not_decoded():
    tokenizer = toy_tokenizer()
    batch = tokenizer(["ab", "c"], padding=True, padding_side="left", return_tensors="pd")
    assert (batch.input_ids.dtype, batch.attention_mask.tolist()) == (paddle.int64, [[1, 1, 1], [0, 1, 1]])
    assert tokenizer.batch_decode(batch.input_ids) == ["<s>ab", "</s><s>c"]
    assert tokenizer.batch_decode(np.array([[-100, 7], [8, -100]])) == ["0", "1"]
    assert tokenizer.decode(token for token in (7, 8)) == "01"
    assert pickle.loads(pickle.dumps(tokenizer("0"))) == {"input_ids": [BOS, 7], "attention_mask": [1, 1]}
    assert tokenizer([], padding=True) == {"input_ids": [], "attention_mask": []}


def test_the_collator_pads_labels_on_the_tokenizers_side_and_to_its_length():
    tokenizer = toy_tokenizer()
    tokenizer.padding_side = "left"
    rows = [{**tokenizer("01"), "labels": [7, 8, EOS]}, {**tokenizer(""), "labels": [EOS]}]
    batch = DataCollatorWithPadding(tokenizer, pad_to_multiple_of=4)(rows)
    assert {key: column.tolist() for key, column in batch.items()} == {
        "input_ids": [[EOS, BOS, 7, 8], [EOS, EOS, EOS, BOS]],
        "attention_mask": [[0, 1, 1, 1], [0, 0, 0, 1]],
        "labels": [[-100, 7, 8, EOS], [-100, -100, -100, EOS]],
    }


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t(["a"], text_pair=["b", "c"]), "text has 1 texts, but text_pair has 2"),
        (lambda t: t("a", padding="left"), "padding is 'left'"),
        (lambda t: t("a", padding=True, padding_side="Left"), "padding_side is 'Left'"),
        (lambda t: t("a", truncation="left"), "truncation is 'left'"),
        (lambda t: t("a", truncation=True), "Give max_length"),
        (lambda t: t("a", padding="max_length"), "Give max_length"),
        (lambda t: t("a", max_length=0), "max_length is 0"),
        (lambda t: t("a", max_length=1), "leaves no room"),
        (lambda t: t("a", return_tensors="pt"), 'Use "pd"'),
        (lambda t: t(["a", "bc"], return_tensors="np"), "Set padding=True"),
        (lambda t: Tokenizer(t.backend)(["a", "bc"], padding=True), "Set its pad_token"),
        (lambda t: t.pad([{"text": "a"}]), "needs input_ids"),
        (lambda t: t.decode([[7], [8]]), "batch_decode"),
        (lambda t: t.add_tokens(["a", ""]), "'' cannot be a token"),
        (lambda t: t.add_special_tokens(["<a>"]), "takes a dict"),
        (lambda t: t.add_special_tokens({"padding": "<a>"}), "got 'padding'"),
        (lambda t: t.add_special_tokens({"pad_token": None}), "None cannot be a token"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(UserError, match=message):
        call(toy_tokenizer())


def test_calls_that_earlier_releases_took_still_work():
    tokenizer, messages = toy_tokenizer("{{ messages[0].content }} {{ max_length }} {{ padding }}"), chat("ab")
    expected = tokenizer.encode("ab 3 False", add_special_tokens=False)
    assert tokenizer.apply_chat_template(iter(messages), max_length=3, padding=False) == expected
    assert tokenizer("ab", False)["input_ids"] == expected[:2]
    assert tokenizer("a", "b") == tokenizer("a", text_pair="b") != tokenizer("a")
