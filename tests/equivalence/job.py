"""A script to launch: job.py LAYOUT FOLDER [killed | failed-save | slowSECONDS], which befalls the last rank."""

import json
import os
import resource
import signal
import sys
import time
from pathlib import Path

from paddletrainer import TrainerCallback
from paddletrainer.distributed.layout import launched
from tests.equivalence.decoder_runs import REFERENCE, build
from tests.equivalence.layouts import logged


class Mishap(TrainerCallback):
    def __init__(self, kind):
        self.kind = kind

    def on_step_end(self, args, state, control, **kwargs):
        if self.kind == "killed" and state.global_step == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    def on_evaluate(self, args, state, control, **kwargs):
        if self.kind == "failed-save":
            resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
        if self.kind.startswith("slow"):
            time.sleep(float(self.kind.removeprefix("slow")))


def main(layout, folder, mishap=""):
    place, folder = launched(), Path(folder)
    (folder / f"{place.rank}.pid").write_text(str(os.getpid()))
    mishap = mishap if place.rank == place.processes - 1 else ""
    if mishap.startswith("slow"):
        time.sleep(float(mishap.removeprefix("slow")))
    saving = {"save_strategy": "steps", "save_steps": 5, "evaluation_strategy": "steps", "eval_steps": 5}
    trainer = build(layout, REFERENCE / "llama", folder / "run", callbacks=[Mishap(mishap)], **saving)
    trainer.train()
    (folder / f"{place.rank}.json").write_text(json.dumps(logged(trainer, "loss")))


if __name__ == "__main__":
    main(*sys.argv[1:])
