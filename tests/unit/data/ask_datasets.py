"""Has the library `datasets` say which files belong to each subset and split, in layouts that are common on the hub.

usage: python -m tests.unit.data.ask_datasets     (needs datasets)
"""

import json
import tempfile
from pathlib import Path

RECORDED = Path(__file__).parents[2] / "compat/recorded/datasets_layouts.json"
BY_SPLIT = [{"split": split, "path": f"data/{split}-*"} for split in ("train_sft", "test_sft")]
# Each layout has its files and the `configs` of its card.
LAYOUTS = {
    "one file": ("alpaca_data_cleaned.json", []),
    "unnamed parts": ("part-1.jsonl more/part-0.jsonl .hidden/train.jsonl dataset_infos.json", []),
    "named files": ("my_train.csv validation.csv test-2.csv contest.csv", []),
    "named folders": ("train/0.jsonl train/test.jsonl valid/0.jsonl", []),
    "shards": (
        "data/train-00001-of-00002-9f.jsonl data/train-00000-of-00002-a0.jsonl data/ood-00000-of-00001.jsonl",
        [],
    ),
    "several formats": ("train-0.jsonl train-1.jsonl train-labels.csv", []),
    "own splits": (
        "data/train_sft-0.jsonl data/train_gen-0.jsonl data/test_sft-0.jsonl",
        [{"config_name": "default", "data_files": BY_SPLIT}],
    ),
    "subsets": (
        "main/train-0.jsonl main/test-0.jsonl socratic/train-0.jsonl socratic/deep/train-1.jsonl",
        [
            {"config_name": "main", "data_dir": "main", "default": True},
            {"config_name": "socratic", "data_files": [{"split": "train", "path": ["socratic/train-*"]}]},
            {"config_name": "all", "data_files": "**/train-[0-9].jsonl"},
            {"config_name": "two", "data_dir": "main", "data_files": ["train-?.jsonl", "test-0.jsonl"]},
        ],
    ),
}


def ask(folder, files, configs):
    import datasets

    for file in files.split():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text("{}" if "infos" in file else "text\na\n" if "csv" in file else '{"text": "a"}\n')
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n" if configs else "")
    found = {}
    for subset in ("", *(config["config_name"] for config in configs)):
        splits = datasets.load_dataset_builder(str(folder), subset or None, cache_dir=folder.parent).config.data_files
        found[subset] = {str(name): [str(Path(f).relative_to(folder)) for f in own] for name, own in splits.items()}
    return found


if __name__ == "__main__":
    from datasets import __version__

    with tempfile.TemporaryDirectory() as scratch:
        layouts = {name: ask(Path(scratch, f"set{n}").resolve(), *LAYOUTS[name]) for n, name in enumerate(LAYOUTS)}
    RECORDED.write_text(json.dumps({"datasets": __version__, "layouts": layouts}, indent=1) + "\n")
