"""The splits that a recipe prepares, as text."""

import re

from paddletrainer.arguments import planning
from paddletrainer.recipes.finetune import Finetune
from tests.toy_text import toy_tokenizer
from tests.tuning_runs import flags


def named(letter, count):
    """Rows whose prompts are a0, a1 and so on."""
    return [{"src": f"{letter}{number}", "tgt": "x"} for number in range(count)]


def recipe_of(folder, kind=Finetune, **settings):
    places = {"model_name_or_path": folder / "model", "output_dir": folder / "out", "data_cache": folder / "cache"}
    with planning(1):
        return kind.from_command(flags(places | {"do_train": True} | settings))


def prepared(folder, kind=Finetune, **settings):
    (recipe := recipe_of(folder, kind, **settings)).prepare()
    return recipe.splits


def prompts(rows):
    """Return the prompts of `named` rows, in the order of the tokenized rows."""
    decode = toy_tokenizer().decode
    return [name for row in rows for name in re.findall(r"<s>([a-w]\d+)", decode(row["input_ids"]))]
