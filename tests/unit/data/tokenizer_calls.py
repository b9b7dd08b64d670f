"""Calls that our tokenizer and that of transformers must answer alike. As a script, it asks transformers."""

import json
import sys
from pathlib import Path

TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}{{ add_generation_prompt }}"

TEXTS = ["a cat", "", "the longest text"]
ROWS = [{"input_ids": [1, 9, 8], "label": 1}, {"input_ids": [1], "label": 0}]
CHATS = [[{"role": "user", "content": text}] for text in TEXTS]
KEYWORDS = [
    {},
    {"padding": True},
    {"padding": "longest", "padding_side": "left"},
    {"padding": True, "pad_to_multiple_of": 5},
    {"padding": True, "max_length": 4},
    {"padding": "max_length", "max_length": 8},
    {"padding": "max_length", "max_length": 7, "pad_to_multiple_of": 4},
    {"padding": "max_length", "truncation": True},
    {"padding": "max_length", "truncation": True, "max_length": 8, "return_tensors": "np"},
    {"padding": True, "truncation": True, "max_length": 4, "add_special_tokens": False},
    {"padding": True, "return_attention_mask": False},
    {"truncation": "longest_first", "max_length": 3},
    {"truncation": False, "max_length": 3},
    {"max_length": 3},
]


def add_tokens(tokenizer):
    tokenizer.add_tokens(["a", "<s>"])  # transformers counts these too, although they get no new id.
    return [
        tokenizer.add_tokens(["<tool>", "zebra"]),
        tokenizer.add_tokens("zebra"),
        tokenizer.add_tokens(["<think>"], special_tokens=True),
        tokenizer.add_special_tokens({"pad_token": "<pad>", "additional_special_tokens": ["<x>", "<y>"]}),
    ]


def added(tokenizer):
    ids = tokenizer("a zebra<tool><think><x><pad><s>")["input_ids"]
    names = tokenizer.convert_ids_to_tokens(ids)
    looked_up = tokenizer.convert_tokens_to_ids(["<y>", "nothing"])
    return [
        len(tokenizer),
        tokenizer.pad_token_id,
        ids,
        names,
        looked_up,
        tokenizer.decode(ids, skip_special_tokens=True),
    ]


def batches(tokenizer):
    tokenizer.pad_token, tokenizer.model_max_length, tokenizer.chat_template = "</s>", 10, TEMPLATE
    found = {}
    for side in ("right", "left"):
        tokenizer.padding_side = tokenizer.truncation_side = side
        for keywords in KEYWORDS:
            found[f"{side} {keywords}"] = [dict(tokenizer(text, **keywords)) for text in (TEXTS, TEXTS[0])]
        rows = tokenizer(TEXTS, padding=True, return_tensors="np")["input_ids"]
        as_batch = {"add_generation_prompt": True, "padding": True, "return_dict": True}
        found[side] = {
            "pairs": dict(tokenizer(TEXTS, text_pair=TEXTS[::-1], padding=True, truncation=True)),
            "rows": dict(tokenizer.pad(ROWS, return_tensors="np")),
            "columns": dict(tokenizer.pad(dict(tokenizer(TEXTS)), pad_to_multiple_of=4)),
            "row": dict(tokenizer.pad({"input_ids": [1, 9]}, padding="max_length", max_length=4)),
            "encode": tokenizer.encode(TEXTS[2], truncation=True, max_length=4),
            "decoded": [tokenizer.batch_decode(rows, skip_special_tokens=skips) for skips in (False, True)],
            "token": tokenizer.decode(20),
            "chats": dict(tokenizer.apply_chat_template(CHATS, **as_batch)),
            "chat": dict(tokenizer.apply_chat_template(CHATS[0], return_tensors="np", **as_batch)),
        }
    return json.loads(json.dumps(found, default=lambda array: array.tolist()))


if __name__ == "__main__":
    from transformers import AutoTokenizer

    folder = Path(sys.argv[1])
    extended = AutoTokenizer.from_pretrained(folder / "plain")
    answers = {
        "batches": batches(AutoTokenizer.from_pretrained(folder / "plain")),
        "counts": add_tokens(extended),
        "added there": added(extended),
        "added here": added(AutoTokenizer.from_pretrained(folder / "extended")),
    }
    lines = (f"{json.dumps(name)}: {json.dumps(answer)}" for name, answer in answers.items())
    (folder / "answers.json").write_text("{" + ",\n".join(lines) + "}\n")
