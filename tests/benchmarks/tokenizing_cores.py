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
    """Return the seconds, the CPU seconds of this process, and the rows."""
    with tempfile.TemporaryDirectory() as cache:
        flags = ["--model_name_or_path", MODEL, "--train_dataset_path", files, "--do_train", "--output_dir", "unused"]
        recipe = Finetune(Finetune.parse([*flags, "--data_cache", cache, "--dataset_num_proc", str(processes)]))
        started, cpu = time.perf_counter(), time.process_time()
        recipe.prepare()
        return time.perf_counter() - started, time.process_time() - cpu, recipe.splits["train"]


def main(file, copies=20):
    files = ",".join([file] * int(copies))
    prepare(file, 1)  # The first call fetches the tokenizer.
    (alone, all_work, expected), (together, own_work, rows) = prepare(files, 1), prepare(files, usable_cores())
    assert rows.digest == expected.digest
    print(
        f"{len(rows)} rows: {alone:.1f} s on one core, {together:.1f} s on {usable_cores()} (x{alone / together:.2f})"
    )
    print(f"The main process keeps {own_work / all_work:.0%} of the work, which limits the gain.")


if __name__ == "__main__":
    main(*sys.argv[1:])
