"""How much faster several cores tokenize than one. Run it on an idle machine.

python -m tests.benchmarks.tokenizing_cores TRAIN_JSON [COPIES]
"""

import sys
import tempfile
import time

from paddletrainer.backend.runtime import usable_cores
from paddletrainer.recipes.finetune import Finetune
from tests.benchmarks.tuning_data import MODEL


def prepare(files, processes):
    """Return the seconds and the rows."""
    with tempfile.TemporaryDirectory() as cache:
        flags = ["--model_name_or_path", MODEL, "--train_dataset_path", files, "--do_train", "--output_dir", "unused"]
        recipe = Finetune(Finetune.parse([*flags, "--data_cache", cache, "--dataset_num_proc", str(processes)]))
        started = time.perf_counter()
        recipe.prepare()
        return time.perf_counter() - started, recipe.splits["train"]


def main(file, copies=20):
    files = ",".join([file] * int(copies))
    prepare(file, 1)  # The first call fetches the tokenizer.
    (alone, expected), (together, rows) = prepare(files, 1), prepare(files, usable_cores())
    assert rows.digest == expected.digest
    print(
        f"{len(rows)} rows: {alone:.1f} s on one core, {together:.1f} s on {usable_cores()} (x{alone / together:.2f})"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
