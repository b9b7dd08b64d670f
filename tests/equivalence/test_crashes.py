"""SIGKILL at random moments. CRASH_KILLS sets the kills of each case; 25 makes the full hundred."""

import os
import random
import signal
import threading
import time

import numpy as np
import pytest

from paddletrainer import Trainer, get_last_checkpoint
from paddletrainer.checkpoint.manifest import Manifest
from tests import resuming, toys
from tests.equivalence.layouts import arguments, run_on
from tests.equivalence.ranks import RankError

KILLS = int(os.environ.get("CRASH_KILLS", 2))
STEPS = 4 * KILLS + 4


def attempt(layout, folder, in_background, victim=None, delay=0.0):
    """On a rank: go on from the last checkpoint. The victim dies `delay` times a step's length after its first save."""
    settings = {"max_steps": STEPS, "save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
    args = arguments(layout, folder, 4, dataloader_shuffle=True, use_async_save=in_background, **settings)
    times = []

    def note_save(event):
        times.append(time.perf_counter())
        if args.process_index == 0:
            (folder / f"saved-{event.state.global_step}").touch()
        if args.process_index == victim and len(times) == 2:
            threading.Timer(delay * (times[1] - times[0]), die).start()
        if args.process_index == victim and len(times) == 4:
            die()

    trainer = Trainer(toys.Net(dropout=0.3), None, args, None, toys.points(14), callbacks=[toys.on(save=note_save)])
    trainer.train(get_last_checkpoint(folder) is not None)
    return resuming.outcome(trainer)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("in_background", [False, True], ids=["foreground", "background"])
@pytest.mark.parametrize(("layout", "ranks"), [("one", 1), ("stage1", 2)])
def test_a_killed_run_ends_as_the_uninterrupted_one(tmp_path, layout, ranks, in_background):
    draws, folder, inside_saves = random.Random(f"{layout} {in_background}"), tmp_path / "killed", 0
    for _ in range(KILLS):
        with pytest.raises(RankError, match=r"It died|onnection"):
            run_on(layout, attempt, folder, in_background, draws.randrange(ranks), draws.uniform(0, 1.2))
        inside_saves += any(folder.glob(".unfinished-*"))
        for checkpoint in folder.glob("checkpoint-*"):
            Manifest.read(checkpoint).verify()
        announced = max(int(path.name.removeprefix("saved-")) for path in folder.glob("saved-*"))
        assert resuming.steps_in(folder)[-1] >= announced - in_background
    print(f"{inside_saves} of {KILLS} kills fell inside a save")
    ended = run_on(layout, attempt, folder, in_background)
    np.testing.assert_equal(ended, run_on(layout, attempt, tmp_path / "whole", in_background))
    assert [path.name for path in folder.iterdir() if path.is_dir()] == [f"checkpoint-{STEPS}"]
