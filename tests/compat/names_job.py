"""For PaddleFormers' interpreter: `python -m tests.compat.names_job FILE` lists what its trainer package offers."""

import importlib
import inspect
import json
import pkgutil
import sys
from pathlib import Path

from paddleformers import trainer
from paddleformers.trainer import trainer_utils

SCHEDULES = {
    "get_constant_schedule": [0.1],
    "get_constant_schedule_with_warmup": [0.1, 2],
    "get_linear_schedule_with_warmup": [0.1, 2, 6],
    "get_cosine_schedule_with_warmup": [0.1, 2, 6],
    "get_polynomial_decay_schedule_with_warmup": [0.1, 2, 6, 0.01, 2.0],
}


def defined_in(module):
    own = (name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__)
    return sorted(name for name in own if not name.startswith("_"))


def rates(name, arguments):
    schedule, found = getattr(trainer_utils, name)(*arguments), []
    for _ in range(6):
        found.append(schedule())
        schedule.step()
    return found


if __name__ == "__main__":
    paths = [each.name for each in pkgutil.walk_packages(trainer.__path__, f"{trainer.__name__}.")]
    names = {path.removeprefix(trainer.__name__): defined_in(importlib.import_module(path)) for path in paths}
    public = (name for name in set(trainer.__all__) if name.isidentifier() and not name.startswith("_"))
    names[""] = sorted(name for name in public if hasattr(trainer, name))
    answers = {
        "names": names,
        "parameters": list(inspect.signature(trainer.Trainer).parameters),
        "schedules": [[name, arguments, rates(name, arguments)] for name, arguments in SCHEDULES.items()],
    }
    Path(sys.argv[1]).write_text(json.dumps(answers, indent=1))
