"""Small pretraining runs of the reference models."""

import json

import numpy as np

from paddletrainer.recipes import pretrain
from tests.unit.data.token_fixtures import write_pair
from tests.unit.models.tiny import REFERENCE


def write_corpus(folder, sequences=60):
    random = np.random.RandomState(0)
    (folder / "data").mkdir(exist_ok=True)
    return write_pair(folder / "data/a", [random.randint(3, 128, random.randint(5, 30)) for _ in range(sequences)])


def as_flags(settings):
    return [word for name, value in settings.items() for word in (f"--{name}", str(value))]


def flags(folder, out="out", **changes):
    """For the corpus that `write_corpus` has put in the folder."""
    settings = {
        "model_name_or_path": REFERENCE / "llama",
        "input_dir": folder / "data",
        "output_dir": folder / out,
        "split": "8,1,1",
        "max_seq_length": 16,
        "per_device_train_batch_size": 4,
        "max_steps": 4,
        "learning_rate": 1e-2,
        "logging_steps": 1,
        "do_train": True,
        "disable_tqdm": True,
    }
    return as_flags(settings | changes)


def run(folder, out="out", **changes):
    pretrain.main(flags(folder, out, **changes))
    return folder / out


def logged(out, key):
    return [log[key] for log in json.loads((out / "trainer_state.json").read_text())["log_history"] if key in log]


def results(out):
    return json.loads((out / "all_results.json").read_text())
