"""Running a training command, and watching it from outside, the same way for us and for the peers."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from paddletrainer import runtime
from tests.benchmarks import workloads

POLL_SECONDS = 0.02


@dataclass
class Run:
    #: For each update, its log, and the seconds from the command to its end.
    logs: list
    ends: list
    peak_gib: float

    @property
    def losses(self):
        return [log["loss"] for log in self.logs]

    def speed(self, tokens_of_updates):
        """Tokens a second. The first update is warm-up."""
        return sum(tokens_of_updates[1:]) / (self.ends[-1] - self.ends[0])


def watch(command, output, threads=None, **environment):
    """Run a command that logs its updates to `output`/metrics.jsonl."""
    environment = os.environ | {"OMP_NUM_THREADS": str(threads or runtime.usable_cores())} | environment
    with tempfile.TemporaryFile("w+") as printed:
        started, ends = time.perf_counter(), []
        process = subprocess.Popen(list(map(str, command)), env=environment, stdout=printed, stderr=subprocess.STDOUT)
        while process.returncode is None:
            time.sleep(POLL_SECONDS)
            ended, status, usage = os.wait4(process.pid, os.WNOHANG)
            logs = _logs(output / "metrics.jsonl")
            ends += [time.perf_counter() - started] * (len(logs) - len(ends))
            if ended:
                process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            printed.seek(0)
            sys.exit(f"{' '.join(map(str, command))} failed:\n{printed.read()[-4000:]}")
    return Run(logs, ends, usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20))


def finetune(model, data, rows_per_step, steps, *flags, processes=1, threads=None):
    """Our fine-tuning command. `data` is a folder, or rows of ids and shifted labels."""
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch) / "output"
        if isinstance(data, list):
            (Path(scratch) / "train.json").write_text("".join(json.dumps(row) + "\n" for row in data))
            data = scratch
        settings = {
            "model_name_or_path": model,
            "dataset_name_or_path": data,
            "output_dir": output,
            "data_cache": Path(scratch) / "cache",  # so that each run tokenizes its data, as the peers do
            "do_train": True,
            "per_device_train_batch_size": rows_per_step,
            "max_steps": steps,
            "learning_rate": workloads.LEARNING_RATE,
            "lr_scheduler_type": "constant",
            "seed": workloads.SEED,
            "save_strategy": "no",
            "logging_steps": 1,
        }
        command = [sys.executable, "-m", "paddletrainer"]
        command += ["launch", "--nproc", processes, "-m", "paddletrainer"] if processes > 1 else []
        command += ["finetune", *(word for key, value in settings.items() for word in (f"--{key}", value)), *flags]
        return watch(command, output, threads)


def _logs(path):
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [log for log in map(json.loads, lines) if "loss" in log]
