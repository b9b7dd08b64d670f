"""How the preparation of fine-tuning data scales.

    python -m tests.benchmarks.tuning_data TRAIN_JSON [COPIES]

Prepares COPIES of the file's `src` and `tgt` rows and then ten times as many, each in a process of its own.
"""

import csv
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from paddletrainer.arguments import PdArgumentParser, planning
from paddletrainer.recipes import finetune

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write(file, rows, copies):
    repeated = (row for _ in range(copies) for row in rows)
    with file.open("w", encoding="utf-8", newline="") as stream:
        if file.suffix == ".jsonl":
            stream.writelines(json.dumps(row) + "\n" for row in repeated)
        elif file.suffix == ".json":
            stream.writelines(("," if index else "[") + json.dumps(row) for index, row in enumerate(repeated))
            stream.write("]")
        else:
            table = csv.DictWriter(stream, ["src", "tgt"])
            table.writeheader()
            table.writerows(repeated)


def prepare(file):
    """Print the rows, the CPU seconds and the peak MiB."""
    flags = ["--model_name_or_path", MODEL, "--dataset_name_or_path", str(file), "--data_cache", f"{file}.cache"]
    with planning(1):
        parsed = PdArgumentParser(finetune.ARGUMENTS).parse_command(
            [
                *flags,
                "--output_dir",
                "unused",
                "--do_train",
                "--dataset_num_proc",
                "1",
                "--zero_padding",
                "--greedy_zero_padding",
            ]
        )
    started = time.process_time()
    (recipe := finetune.Finetune(parsed)).prepare()
    rows = recipe.splits["train"].counts.rows
    print(rows, time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


def measure(name, rows, copies):
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder, name), rows, copies)
        command = [sys.executable, "-m", __spec__.name, "--prepare", Path(folder, name)]
        return map(float, subprocess.check_output(command).split())


def main(source, copies=2):
    rows = [json.loads(line) for line in Path(source).read_text(encoding="utf-8").splitlines()]
    for name in ("lines.jsonl", "array.json", "table.csv"):
        (few, seconds, peak), (many, more_seconds, higher_peak) = (
            measure(name, rows, int(copies) * n) for n in (1, 10)
        )
        print(
            f"{name:12} {few:.0f} -> {many:.0f} rows: CPU {seconds:.1f} s -> {more_seconds:.1f} s "
            f"(x{more_seconds / seconds:.1f}), peak {peak:.0f} MiB -> {higher_peak:.0f} MiB"
        )


if __name__ == "__main__":
    prepare(sys.argv[2]) if sys.argv[1] == "--prepare" else main(*sys.argv[1:])
