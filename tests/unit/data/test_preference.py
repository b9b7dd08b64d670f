from pathlib import Path

import pytest

from paddletrainer.data.records import Record
from paddletrainer.data.tuning.counts import marked
from paddletrainer.data.tuning.preference import PreferenceEncoder
from paddletrainer.errors import UserError
from tests.toy_text import TEMPLATE, chat, toy_tokenizer

GOOD, BAD = ([{"role": "assistant", "content": text}] for text in ("good", "bad"))


def encode(row, template=None, max_seq_len=64, max_prompt_len=32):
    return PreferenceEncoder(toy_tokenizer(template), max_seq_len, max_prompt_len).encode(Record(row, Path("a"), 7))


def shown(*args, **options):
    return [marked(sample, toy_tokenizer()) for sample in encode(*args, **options).samples]


@pytest.mark.parametrize(
    "row",
    [
        {"src": ["Q1", "Q2"], "tgt": ["A1"], "response": ["good", "bad"], "sort": [1, 0]},
        {"src": ["Q1", "Q2"], "tgt": "A1", "response": ["bad", "good"], "sort": [0.5, 2]},
        {"messages": chat("Q1", "A1", "Q2"), "chosen_response": GOOD, "rejected_response": BAD},
        {"prompt": chat("Q1", "A1", "Q2"), "chosen": "good", "rejected": "bad"},
        {"prompt": "Q1", "chosen": chat("Q1", "A1", "Q2", "good"), "rejected": chat("Q1", "A1", "Q2", "bad")},
    ],
)
def test_both_last_answers_are_scored_whole_behind_the_chat_template(row):
    prompt = r"<s><|user|>Q1<|end|>\n<|assistant|>A1<|end|>\n<|user|>Q2<|end|>\n<|assistant|>"
    assert shown(row, TEMPLATE) == [f"{prompt}⟦good<|end|>⟧", f"{prompt}⟦bad<|end|>⟧"]


def test_old_turns_go_first_then_the_prompts_start_then_the_answers_in_proportion():
    row = {"src": ["Q1", "abcde"], "tgt": ["A1"], "response": ["1234567", "xyz"], "sort": [1, 0]}
    assert not encode(row, max_seq_len=23).is_cut
    assert shown(row, max_seq_len=22, max_prompt_len=3) == ["<s>abcde⟦1234567</s>⟧", "<s>abcde⟦xyz</s>⟧"]
    assert shown(row, max_seq_len=15, max_prompt_len=3) == ["<s>de⟦1234567</s>⟧", "<s>de⟦xyz</s>⟧"]
    assert shown(row, max_seq_len=9, max_prompt_len=3) == ["<s>de⟦1234⟧", "<s>de⟦xy⟧"]
    assert "max_seq_len (7)" in encode(row, max_seq_len=7).reason


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "Q"}, "needs src, response and sort"),
        ({"src": "Q", "response": ["a", "b"]}, "no 'sort'"),
        ({"src": "Q", "response": ["a", "b"], "sort": [1, 1]}, "two different numbers"),
        ({"src": "Q", "response": ["a", "b"], "sort": ["1", "0"]}, "two different numbers"),
        ({"src": "Q", "response": ["a"], "sort": [1]}, "two answers"),
        ({"src": "Q", "response": ["a", " "], "sort": [1, 0]}, "a response is empty"),
        ({"src": "Q", "tgt": "A", "response": ["a", "b"], "sort": [1, 0]}, "one fewer"),
        ({"prompt": "Q", "chosen": "a"}, "no 'rejected'"),
        ({"chosen": chat("Q1", "a"), "rejected": chat("Q2", "b")}, "the same prompt"),
    ],
)
def test_a_bad_pair_is_named_with_file_and_line(row, message):
    with pytest.raises(UserError, match=f"a, line 7: .*{message}"):
        encode(row)
