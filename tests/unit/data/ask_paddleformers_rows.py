"""Has PaddleFormers' data sets mix two files, and cut text into rows.

usage: python -m tests.unit.data.ask_paddleformers_rows     (needs paddleformers 1.2.0)
"""

import json
import re
import tempfile
from itertools import islice
from pathlib import Path

from tests.toy_text import TEMPLATE, toy_tokenizer, write_rows

RECORDED = Path(__file__).parents[2] / "compat/recorded/paddleformers_rows.json"
SIZES = {"a": 600, "b": 200}
MIXTURES = [
    ("concat", "0.5,0.5"),
    ("concat", "1,0"),
    ("random", "1,3"),
    ("interleave_under", "0.5,0.5"),
    ("interleave_over", "0.5,0.5"),
    ("interleave_under", "0.9,0.1"),
    ("interleave_over", "0.9,0.1"),
]
POOL = 1000
TEXTS, TEXT_LENGTH = ["abc", "01234", "XY", "ABCDEFG"], 10
SETTINGS = {
    "processor": None, "random_seed": 1, "num_replicas": 1, "rank": 0, "num_samples_each_epoch": POOL,
    "random_shuffle": False, "greedy_intokens": False, "packing": False, "mix_strategy": "concat",
    "encode_one_turn": True, "use_template": True, "is_pretraining": False, "truncate_packing": False, "stage": "SFT",
    "is_valid": False, "template_backend": "jinja", "split_multi_turn": False, "template": None, "max_seq_len": 64,
    "template_instance": None, "dataset_type": "iterable", "binpacking": False, "packing_interval": 1000,
    "dataset_num_proc": 1, "truncation_strategy": "delete",
}  # fmt: skip


def ask(folder):
    import paddleformers
    from paddleformers.datasets.loader import create_dataset
    from paddleformers.transformers import AutoTokenizer

    toy_tokenizer(TEMPLATE, adds_bos=False).save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(str(folder))

    def stream(files, **settings):
        paths = {"task_group": ",".join(map(str, files)), "sub_dataset_type": ",".join(["erniekit"] * len(files))}
        return iter(create_dataset(**SETTINGS | paths | settings, tokenizer=tokenizer))

    def epoch(strategy, weights):
        """Its stream never ends, but it gives the last row of each epoch twice."""
        names = []
        for (row,) in stream(files, mix_strategy=strategy, task_group_prob=weights):
            name = re.search(r"[ab]\d+", toy_tokenizer().decode(row.token_ids))[0]
            if names[-1:] == [name]:
                break
            names.append(name)
        return {letter: sum(name[0] == letter for name in names) for letter in SIZES}

    rows = {letter: [{"src": [f"{letter}{n}"], "tgt": ["x"]} for n in range(size)] for letter, size in SIZES.items()}
    files = [write_rows(folder / f"{letter}.jsonl", rows[letter]) for letter in SIZES]
    text = write_rows(folder / "text.jsonl", [{"text": text} for text in TEXTS])
    pretraining = {"stage": "PT", "is_pretraining": True, "task_group_prob": "1", "max_seq_len": TEXT_LENGTH}
    packed = islice(stream([text], packing=True, **pretraining), 2)
    return {
        "paddleformers": paddleformers.__version__,
        "epochs": {" ".join(mixture): epoch(*mixture) for mixture in MIXTURES},
        "text": [[[each.token_ids, each.labels, each.position_ids] for each in row] for row in packed],
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        RECORDED.write_text(json.dumps(ask(Path(scratch))) + "\n")
