"""Small runs of the fine-tuning and DPO recipes, through their command line."""

import json
import shutil
from pathlib import Path

from paddletrainer import cli
from tests.toy_text import toy_tokenizer, write_rows

REFERENCE = Path(__file__).parent / "reference"
WORDS = ["ant", "bee", "camel", "dingo", "eel", "ferret", "gnu", "heron", "ibis", "jackal", "kiwi", "lemur"]
ROWS = [{"src": f"{word}?", "tgt": word.upper()[: 2 + index % 4]} for index, word in enumerate(WORDS)]
PAIRS = [
    {"src": f"{word}?", "response": ["yes" + "!" * (index % 3), "no" + "." * (index % 4)], "sort": [1, 0]}
    for index, word in enumerate(WORDS)
]


def workspace(folder, family="llama", template=None):
    """A model with a tokenizer, rows to fine-tune on, and pairs of which the last four are held out."""
    (folder / "model").mkdir(parents=True)
    for name in ("config.json", "model.safetensors"):
        shutil.copy(REFERENCE / family / name, folder / "model")
    toy_tokenizer(template).save_pretrained(folder / "model")
    for split, part in (("train", slice(8)), ("dev", slice(8, None))):
        write_rows(folder / "rows" / f"{split}.json", ROWS[part])
        write_rows(folder / "pairs" / f"{split}.jsonl", PAIRS[part])
    return folder


def paths(recipe, folder, output="out"):
    places = {"model_name_or_path": "model", "output_dir": output, "data_cache": "cache"}
    if recipe in ("dpo", "reward"):
        places |= {"train_dataset_path": "pairs/train.jsonl", "dev_dataset_path": "pairs/dev.jsonl"}
    else:
        places |= {"dataset_name_or_path": "rows"}
    return {name: folder / place for name, place in places.items()}


def flags(settings):
    return [word for name, value in settings.items() for word in (f"--{name}", str(value))]


def command(recipe, folder, output="out", **settings):
    quick = {"do_train": True, "max_steps": 2, "per_device_train_batch_size": 4, "learning_rate": 3e-3}
    quiet = {"logging_steps": 1, "eval_steps": 1000, "save_strategy": "no", "disable_tqdm": True}
    return [recipe, *flags(paths(recipe, folder, output) | quick | quiet | settings)]


def run(recipe, folder, output="out", **settings):
    assert cli.main(command(recipe, folder, output, **settings)) == 0
    return folder / output


def history(output, key):
    return [log[key] for log in json.loads((output / "trainer_state.json").read_text())["log_history"] if key in log]


def results(output):
    return json.loads((output / "all_results.json").read_text())
