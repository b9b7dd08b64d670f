"""A tiny model that has learned some answers of its dev rows, for the tests of evaluation by generation."""

import json

from tests.toy_text import TEMPLATE, chat, write_rows
from tests.tuning_runs import run, workspace

LEARNED = [chat("a?", "A"), chat("b?", "B B", "c?", "C"), chat("d?", "D D D D"), chat("e?", "E")]
#: The model answers the last two rows as it has learned, and so wrongly.
DEV = [*LEARNED, chat("a?", "A x"), chat("e?", "F")]
REFERENCES = ["A", "B B", "C", "D D D D", "E", "A x", "F"]
ANSWERS = [*REFERENCES[:5], "A", "E"]
GENERATING = {"do_eval": True, "eval_with_do_generation": True, "save_generation_output": True}


def learned_workspace(folder, family):
    """A workspace whose `learned` is the trained model. Its pairs prefer the last reply of each dev row."""
    workspace(folder, family, TEMPLATE)
    for split, rows in ("train", LEARNED), ("dev", DEV):
        write_rows(folder / "rows" / f"{split}.json", [{"messages": messages} for messages in rows])
        pairs = [{"prompt": row[:-1], "chosen": row[-1:], "rejected": chat("", "no")[1:]} for row in rows]
        write_rows(folder / "pairs" / f"{split}.jsonl", pairs)
    run("finetune", folder, "learned", max_steps=30, learning_rate=1e-2, lr_scheduler_type="constant")
    return folder


def evaluate(recipe, folder, output, **settings):
    """Evaluate the trained model, and return the output folder."""
    start = {"model_name_or_path": folder / "learned", "do_train": False, "generation_metrics": "exact_match"}
    return run(recipe, folder, output, **(GENERATING | start | settings))


def answers(output, name="generated_output.json"):
    return [json.loads(line) for line in (output / name).read_text(encoding="utf-8").splitlines()]
