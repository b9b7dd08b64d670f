"""SIGKILL in each phase of a save, and at random moments.

CRASH_KILLS sets the kills of each of the four cases, so 25 makes a hundred.
"""

import itertools
import os
import random
import signal
import sys
import threading
import time

import numpy as np
import pytest

from paddletrainer import Trainer, get_last_checkpoint
from paddletrainer.checkpoint.manifest import Manifest
from tests import resuming, toys
from tests.equivalence.layouts import arguments, run_on, sweep
from tests.equivalence.ranks import RankError

# A run dies at the second file operation of a phase, so that the phase is half done. A checkpoint gets its name in
# one operation, so there the run dies just before it. The operations are Python's audit events.
PHASES = {
    "writing": (2, lambda event, path, mode: event == "open" and ".unfinished-" in path and "w" in mode),
    "naming": (1, lambda event, path, target: event == "os.rename" and is_checkpoint(path) and is_checkpoint(target)),
    "removing": (2, lambda event, path, _: event == "os.remove" and path.endswith(".safetensors")),
}
KILLS = max(int(os.environ.get("CRASH_KILLS", 0)), len(PHASES) + 1)
STEPS = 4 * KILLS + 4


def is_checkpoint(path):
    return os.path.basename(path).startswith("checkpoint-")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_in(phase, folder):
    """Leaves a file as proof that the process did reach this phase."""
    (fatal_count, is_part_of_phase), counts = PHASES[phase], itertools.count(1)

    def watch(event, values):
        if len(values) > 1 and event.startswith(("open", "os.")):
            is_fatal = is_part_of_phase(event, str(values[0]), str(values[1])) and next(counts) == fatal_count
            if is_fatal:
                (folder / f"killed-while-{phase}").touch()
                die()

    sys.addaudithook(watch)


def attempt(layout, folder, in_background, moment=None, victim=None, delay=0.0):
    """On a rank: go on from the last checkpoint, and die after the second save. Returns the outcome and the saves.

    At a random moment, the victim dies `delay` times a step's length after its second save. Any rank may be the one
    that names or removes a checkpoint, so in those phases that one dies.
    """
    settings = {"max_steps": STEPS, "save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
    args = arguments(layout, folder, 4, dataloader_shuffle=True, use_async_save=in_background, **settings)
    is_victim, times = args.process_index == victim, []

    def note_save(event):
        times.append(time.perf_counter())
        if args.process_index == 0:
            (folder / f"saved-{event.state.global_step}").touch()
        if moment in PHASES and len(times) == 2 and (is_victim or moment != "writing"):
            die_in(moment, folder)
        if moment == "random" and len(times) == 2 and is_victim:
            threading.Timer(delay * (times[1] - times[0]), die).start()
        if len(times) == 4 and is_victim:
            die()

    trainer = Trainer(toys.Net(dropout=0.3), None, args, None, toys.points(14), callbacks=[toys.on(save=note_save)])
    trainer.train(get_last_checkpoint(folder) is not None)
    return resuming.outcome(trainer), len(times)


@pytest.mark.parametrize(
    ("layout", "ranks", "in_background"),
    [("one", 1, False), ("one", 1, True), ("stage1", 2, True), *sweep(("stage1", 2, False))],
)
def test_a_killed_run_ends_as_the_uninterrupted_one(tmp_path, layout, ranks, in_background):
    draws, folder = random.Random(f"{layout} {in_background}"), tmp_path / "killed"
    for moment in [*PHASES, *["random"] * (KILLS - len(PHASES))]:
        with pytest.raises(RankError, match=r"It died|onnection"):
            run_on(layout, attempt, folder, in_background, moment, draws.randrange(ranks), draws.uniform(0, 1.2))
        if moment in PHASES:
            assert (folder / f"killed-while-{moment}").exists(), f"No process reached the phase {moment}."
            assert ranks > 1 or any(folder.glob(".unfinished-*"))  # a surviving rank may have cleaned up
        for checkpoint in folder.glob("checkpoint-*"):
            Manifest.read(checkpoint).verify()
        announced = max(int(path.name.removeprefix("saved-")) for path in folder.glob("saved-*"))
        last_step = resuming.steps_in(folder)[-1]
        assert last_step >= announced - in_background
    ended, saves = zip(*run_on(layout, attempt, folder, in_background), strict=True)
    # A run that started again from step 0 would end with the same weights too.
    assert saves == (STEPS - last_step,) * ranks
    whole, _ = zip(*run_on(layout, attempt, tmp_path / "whole", in_background), strict=True)
    np.testing.assert_equal(ended, whole)
    assert [path.name for path in folder.iterdir() if path.is_dir()] == [f"checkpoint-{STEPS}"]
