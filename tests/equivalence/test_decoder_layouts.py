"""The built-in decoder on awkward shapes and runs, against the run of one process."""

import functools

import numpy as np
import pytest
from safetensors.numpy import load_file

from paddletrainer import TrainerCallback, UserError
from paddletrainer.distributed import topology
from paddletrainer.distributed.placement import place_model
from paddletrainer.models import lora
from tests.equivalence.decoder_runs import (
    REFERENCE,
    assert_evaluated,
    assert_same_run,
    build,
    rows_of,
    train,
    write_model,
)
from tests.equivalence.layouts import logged, run_on, sweep

SHAPES = {
    # No degree divides this vocabulary, and the layers do not split evenly.
    "odd": {"vocab_size": 131, "num_hidden_layers": 5, "tie_word_embeddings": True},
    "deep": {"num_hidden_layers": 8, "tie_word_embeddings": True},
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return functools.cache(lambda shape: write_model(tmp_path_factory.mktemp(shape), **SHAPES[shape]))


@pytest.fixture(scope="module")
def alone(source, tmp_path_factory):
    @functools.cache
    def run(shape, job):
        folder = tmp_path_factory.mktemp("alone")
        return run_on("one", job, source(shape), folder)[0], folder

    return run


def ragged(layout, source, folder):
    """Half of the second update has no labels, and the third has one row."""
    rows = rows_of()[:17]
    for row in rows[12:16]:
        row["labels"] = [-100] * len(row["labels"])
    return train(layout, source, folder, rows=rows, max_steps=4, warmup_steps=0)


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ("odd", "dp2"),
        ("odd", "stage3+x2"),
        ("odd", "tp2+sp+x2"),
        ("odd", "pp2+x4"),
        ("odd", "pp3+x2+loader"),
        ("deep", "pp3+vpp2+x8"),
        ("deep", "pp4+vpp2+x8+recompute"),
        ("deep", "pp4+vpp2+x2+release"),
        ("odd", "dp2+tp2+sp"),
        ("odd", "dp2+pp2+x2"),
    ],
)
def test_ragged_shapes_and_batches(shape, layout, source, alone, tmp_path):
    results = run_on(layout, ragged, source(shape), tmp_path)
    assert_same_run(results, tmp_path, *alone(shape, ragged))
    assert_evaluated(results, tmp_path, rows_of()[:5])


def with_lora(layout, source, folder):
    return train(layout, source, folder, prepare=lambda model: lora.attach(model, lora.LoRAConfig(r=4)), max_steps=4)


@pytest.mark.parametrize("layout", ["tp2+sp+recompute", "pp2+x2+recompute", *sweep("tp2")])
def test_lora(layout, source, alone, tmp_path):
    results = run_on(layout, with_lora, source("odd"), tmp_path)
    assert_same_run(results, tmp_path, *alone("odd", with_lora), weights="adapter_model.safetensors")


class OverflowOnLastRank(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **kwargs):
        if args.process_index == args.world_size - 1:
            model.parameters()[-1].register_hook(lambda each: each * np.inf if state.global_step == 1 else each)


def overflowing(layout, source, folder):
    return train(layout + "+scaled", source, folder, callbacks=[OverflowOnLastRank()], max_steps=4)


@pytest.mark.parametrize("layout", ["tp2", "pp2+x2", "stage1+pp2+x2"])
def test_an_overflow_on_one_rank_is_skipped_by_all(layout, source, alone, tmp_path):
    expected, folder = alone("odd", overflowing)
    assert expected["learning_rate"][1] == expected["learning_rate"][2], "the schedule waits"
    assert_same_run(run_on(layout, overflowing, source("odd"), tmp_path), tmp_path, expected, folder)


def held(layout, source, folder):
    model = build(layout, source, folder).model
    return shards_of(model), sum(parameter.size for parameter in model.parameters())


@pytest.mark.parametrize(
    ("shape", "layout"), [("odd", "dp2+tp2"), ("odd", "tp2+pp2"), ("odd", "pp4"), ("deep", "pp4+vpp2")]
)
def test_owners_tile_each_tensor_once_and_no_rank_holds_the_model(shape, layout, source, tmp_path):
    shards, sizes = zip(*run_on(layout, held, source(shape), tmp_path), strict=True)
    covered = {}
    for box in (box for rank in shards for shard in rank.values() if shard.owner for box in shard.pieces()):
        covered.setdefault(box.name, np.zeros(box.whole_shape, int))[box.slices] += 1
    whole = sum(weight.size for weight in load_file(source(shape) / "model.safetensors").values())
    assert all((counts == 1).all() for counts in covered.values())
    assert sum(counts.size for counts in covered.values()) == whole
    assert max(sizes) < 0.55 * whole


def shards_of(model):
    return {name: shard for name, (_, shard) in place_model(model, topology.current()).items()}


def with_dropout(layout, source, folder):
    """Every row is the same, so only dropout can make the replicas' losses differ."""
    trainer = build(layout, source, folder, rows=rows_of()[:1] * 24, max_steps=3)
    trainer.train()
    shards, tensors = shards_of(trainer.model), trainer.model.state_dict()
    batch = trainer._prepare_inputs(trainer.data_collator(rows_of()[:1]))
    return {
        "loss": logged(trainer, "loss"),
        "unsplit": {name: tensors[name].numpy() for name, shard in shards.items() if not shard.is_split},
        "own_loss": trainer.compute_loss(trainer.model_wrapped, batch).item(),
    }


@pytest.mark.parametrize("layout", ["dp2+tp2", "dp2+tp2+sp"])
def test_dropout_differs_between_replicas_and_agrees_within_a_tensor_group(layout, tmp_path):
    source = write_model(tmp_path / "source", "gpt2", resid_pdrop=0.2, embd_pdrop=0.2, attn_pdrop=0.2)
    results = run_on(layout, with_dropout, source, tmp_path / "plain")
    losses = [result["own_loss"] for result in results]
    assert losses[0] == losses[1] != losses[2] == losses[3]
    for result in results:
        np.testing.assert_equal(result["unsplit"], results[0]["unsplit"])
    recomputed = run_on(f"{layout}+recompute", with_dropout, source, tmp_path / "recomputed")
    np.testing.assert_allclose(recomputed[0]["loss"], results[0]["loss"], rtol=1e-6)


def timings(layout, folder):
    trainer = build(layout, REFERENCE / "llama3-tied", folder, max_steps=2)
    trainer.train()
    return {key: value for key, value in trainer.state.log_history[1].items() if key.startswith("time/")}


@pytest.mark.parametrize("layout", ["dp2", "stage3", "tp2", "pp2+x2"])
def test_timers_show_communication_and_waiting_apart(layout, tmp_path):
    phases = ["read-data", "forward-backward", "all-reduce", "optimizer-step"] + ["pipeline-wait"] * ("pp" in layout)
    for milliseconds in run_on(f"{layout}+timers", timings, tmp_path):
        assert {key for key, value in milliseconds.items() if value > 0} == {f"time/{phase}" for phase in phases}


def saved_and_resumed(layout, folder):
    every_step = {"max_steps": 3, "save_strategy": "steps", "save_steps": 1, "evaluation_strategy": "steps"}
    first = build(layout, REFERENCE / "llama3-tied", folder / "first", eval_steps=1, **every_step)
    first.train()
    second = build(layout, REFERENCE / "llama3-tied", folder / "second", eval_steps=1, **every_step)
    second.train(str(folder / "first" / "checkpoint-1"))
    return logged(first, "eval_loss"), logged(second, "eval_loss")


@pytest.mark.parametrize("layout", ["dp2", "stage2", "tp2", "pp2+x2+loader"])
def test_saving_and_evaluating_at_every_step_leaves_checkpoints_that_load(layout, tmp_path):
    for uninterrupted, resumed in run_on(layout, saved_and_resumed, tmp_path):
        assert len(set(uninterrupted)) > 1
        assert resumed == uninterrupted


def refusal(layout, folder):
    with pytest.raises(UserError) as caught:
        build(layout, REFERENCE / "llama", folder)
    return str(caught.value)


@pytest.mark.parametrize(("layout", "words"), [("tp3", "1, 2 or 4"), ("pp4+vpp2", "at most 4 stages")])
def test_a_model_that_does_not_fit_the_layout_is_refused(layout, words, tmp_path):
    for message in run_on(layout, refusal, tmp_path):
        assert words in message
