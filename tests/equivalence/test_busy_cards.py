"""An update reads the device once, its uploads do not block, and a pipeline's transfers overlap with its passes."""

import dataclasses
import functools
from unittest import mock

import numpy as np
import paddle
import pytest

from paddletrainer import Trainer, TrainerCallback
from paddletrainer.distributed import topology
from paddletrainer.engine.pipeline import links, passes
from paddletrainer.recipes.dpo.trainer import DPOTrainer
from tests import simulator, tuning_runs
from tests.equivalence import decoder_runs, own_model
from tests.equivalence.layouts import arguments, parse, run_on
from tests.toy_text import TEMPLATE

pytestmark = pytest.mark.simulator


def lengthy(*values):
    return [pytest.param(value, marks=pytest.mark.lengthy) for value in values]


class Counting(TrainerCallback):
    """Counts over one whole turn of the loop, after the first update has allocated the optimizer's state."""

    def __init__(self):
        self.seen = []

    def on_step_end(self, args, state, control, **kwargs):
        self.seen.append(dataclasses.asdict(simulator.counters()))

    def second_update(self):
        return {name: count - self.seen[0][name] for name, count in self.seen[1].items()}


def count_decoder(layout, folder):
    counting, extras = Counting(), {"count_trained_tokens": True, "pad_token_id": 0, "grad_spike_factor": 5}
    source = decoder_runs.REFERENCE / "llama"
    decoder_runs.build(layout, source, folder, callbacks=[counting], max_steps=2, warmup_steps=0, **extras).train()
    return counting.second_update()


@pytest.mark.parametrize(
    "layout",
    ["dp2+x2", "pp2+x4+loader", *lengthy("stage1+x2", "stage2+x2", "stage3+x2", "tp2+sp+loader", "dp2+pp2+x2")],
)
def test_an_update_reads_the_device_once(layout, tmp_path):
    for counts in run_on(layout, count_decoder, tmp_path):
        assert counts["downloads"] == 1


def count_own_pipeline(layout, folder):
    counting, args = Counting(), arguments(layout, folder, own_model.GLOBAL_BATCH, max_steps=2)
    Trainer(own_model.pipeline(), None, args, own_model.collate, own_model.make_rows(), callbacks=[counting]).train()
    return counting.second_update()


@pytest.mark.parametrize("layout", ["pp2+x4", *lengthy("pp4+vpp2+x8")])
def test_a_pipeline_layer_with_tied_weights_reads_the_device_once(layout, tmp_path):
    for counts in run_on(layout, count_own_pipeline, tmp_path):
        assert counts["downloads"] == 1


def count_dpo(layout, folder):
    counting, train = Counting(), DPOTrainer.train

    def train_and_count(trainer, *args, **kwargs):
        trainer.add_callback(counting)
        return train(trainer, *args, **kwargs)

    with mock.patch.object(DPOTrainer, "train", train_and_count):
        sizes = {"max_seq_len": 44, "max_steps": 2, "per_device_train_batch_size": 1}
        tuning_runs.run("dpo", folder, "output", **sizes, **parse(layout)[2])
    return counting.second_update()


@pytest.mark.parametrize("layout", ["pp2+x2+loader", *lengthy("dp2+x2")])
def test_dpo_reads_the_device_once(layout, tmp_path):
    for counts in run_on(layout, count_dpo, tuning_runs.workspace(tmp_path, "llama3-tied", TEMPLATE)):
        assert counts["downloads"] == 1


class ThreeInputs(paddle.nn.Linear):
    def forward(self, x, mask, labels):
        return ((super().forward(x) * mask - labels) ** 2).mean()


def test_a_micro_batch_of_any_model_makes_one_upload(tmp_path):
    def count(steps):
        counting, row = Counting(), dict.fromkeys(("x", "mask", "labels"), np.ones(2, "float32"))
        args = arguments(f"one+x{steps}", tmp_path, steps, max_steps=2)
        Trainer(ThreeInputs(2, 2), args=args, train_dataset=[row] * 8, callbacks=[counting]).train()
        return counting.second_update()

    one, four = count(1), count(4)
    assert [four[name] - one[name] for name in ("uploads", "downloads", "stalls")] == [3, 0, 0]


def time_pipeline(layout, folder, stages, blocks, receives_early):
    """Return the simulated seconds of eight micro-batches. If `blocks`, each transfer is waited for at once."""
    arguments(layout, folder, 1)
    groups, size, timetable = topology.current(), 4096, passes.timetable
    simulator.configure(skip_arithmetic=True)
    weight, stage_links = paddle.create_parameter([size, size], "float32"), links.StageLinks(groups)

    def forward(stage, position, hidden):
        output = (hidden if stage else paddle.ones([size, size])) @ weight @ weight
        return output if stage < stages - 1 else output.sum()

    def start(call, *args):
        task = call(*args)
        if blocks:
            task.wait()
        return task

    calls = {name: functools.partial(start, getattr(paddle.distributed, name)) for name in ("isend", "irecv")}
    with (
        mock.patch.multiple(paddle.distributed, **calls),
        mock.patch.object(passes, "timetable", lambda *args: timetable(*args[:-1], receives_early and args[-1])),
        simulator.measure() as report,
    ):
        passes.PipelinePasses(groups.pipeline, stage_links, stages, forward).run(8)
    simulator.configure()
    assert (report.downloads, report.stalls, report.faults) == (0, 1, 0)
    return report.seconds


@pytest.mark.parametrize(
    ("layout", "stages", "share"),
    [("pp2", 2, 0.9), ("pp2", 4, 0.7), pytest.param("pp4", 8, 0.75, marks=pytest.mark.lengthy)],
)
def test_transfers_overlap_with_passes_and_do_not_hang_if_they_block(layout, stages, share, tmp_path):
    def seconds(blocks, receives_early):
        return max(run_on(layout, time_pipeline, tmp_path, stages, blocks, receives_early))

    assert seconds(False, True) < share * min(seconds(True, False), seconds(True, True))
