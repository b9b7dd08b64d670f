"""Expert parallel gives the run of one process, whichever other axes share its ranks."""

import functools

import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file

from paddletrainer import Trainer, UserError
from paddletrainer.models import lora
from tests import toys
from tests.equivalence.decoder_runs import (
    REFERENCE,
    assert_evaluated,
    assert_reference_run,
    assert_same_run,
    build,
    rows_of,
    train,
    write_model,
)
from tests.equivalence.layouts import arguments, run_on, sweep
from tests.equivalence.test_resuming import decoder_on

FAMILY = "qwen3_moe"
OTHER_FAMILIES = ("qwen3_moe-balanced", "glm4_moe", "ernie4_5_moe", "deepseek_v3", "qwen3_5_moe")


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        (FAMILY, "ep2"),
        (FAMILY, "ep2+stage3+x2+recompute"),
        (FAMILY, "ep2+tp2"),
        (FAMILY, "ep2+pp2+stage1+x2"),
        (FAMILY, "ep4+tp2+sp+stage2+main_grad"),
        *sweep(
            (FAMILY, "ep4+release"),
            (FAMILY, "ep2+tp2+stage3"),
            (FAMILY, "tp2"),
            (FAMILY, "tp2+sp+x2+recompute+main_grad"),
            (FAMILY, "stage1"),
            (FAMILY, "stage3"),
            (FAMILY, "ep2+stage2+x2+scaled"),
            (FAMILY, "ep2+cp2"),
            (FAMILY, "ep2+dp4+x2+main_grad"),
            (FAMILY, "ep2+dp2+stage2+release"),
            (FAMILY, "ep2+dp2+stage3"),
            (FAMILY, "ep4+dp2+stage1"),
            (FAMILY, "ep2+tp2+stage1+loader"),
            (FAMILY, "ep2+tp2+sp+stage2+x2"),
            (FAMILY, "ep4+cp2+stage2+recompute"),
            (FAMILY, "ep2+pp2+stage1+x4+sharding_first"),
            (FAMILY, "ep4+tp2+sp+pp2+stage1+x2+recompute"),
            *((family, "ep2+x2+recompute") for family in OTHER_FAMILIES),
            *((family, "ep4+tp2+sp+stage3") for family in OTHER_FAMILIES),
            *((family, "ep2+pp2+stage1+x2") for family in OTHER_FAMILIES),
        ),
    ],
)
def test_the_reference_run(family, layout, tmp_path):
    results = run_on(layout, train, REFERENCE / family, tmp_path, rows=rows_of(family))
    assert_reference_run(results, family, tmp_path)


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    """No degree divides its vocabulary, so the tensor ranks' parameters differ in size."""
    return write_model(tmp_path_factory.mktemp("odd"), FAMILY, vocab_size=131, tie_word_embeddings=True)


@pytest.fixture(scope="module")
def alone(odd, tmp_path_factory):
    @functools.cache
    def run(job):
        folder = tmp_path_factory.mktemp("alone")
        return job("one", odd, folder), folder

    return run


def ragged(layout, source, folder):
    """Half of the second update has no labels. The third has one token, so most ranks and experts get none."""
    rows = [*rows_of(FAMILY)[:16], {"input_ids": [5], "labels": [7]}]
    for row in rows[12:16]:
        row["labels"] = [-100] * len(row["labels"])
    return train(layout, source, folder, rows=rows, max_steps=4, warmup_steps=0)


@pytest.mark.parametrize(
    "layout",
    ["ep4+x2", "ep2+tp2+stage2", *sweep("dp2+tp2", "ep2+tp2+sp+stage3+x2", "ep2+pp2+x2", "ep4+tp2+stage1+x4")],
)
def test_ranks_and_experts_without_tokens(layout, odd, alone, tmp_path):
    results = run_on(layout, ragged, odd, tmp_path)
    assert_same_run(results, tmp_path, *alone(ragged))
    assert_evaluated(results, tmp_path, rows_of(FAMILY)[:5])


def with_lora(layout, source, folder):
    return train(layout, source, folder, prepare=lambda model: lora.attach(model, lora.LoRAConfig(r=2)), max_steps=4)


@pytest.mark.parametrize("layout", ["ep2+tp2+stage1", *sweep("ep2+stage3", "ep4+recompute", "ep2+pp2+x2")])
def test_lora(layout, odd, alone, tmp_path):
    results = run_on(layout, with_lora, odd, tmp_path)
    assert_same_run(results, tmp_path, *alone(with_lora), weights="adapter_model.safetensors")


def test_one_run_moves_across_layouts(tmp_path):
    settings = {"family": FAMILY, "averaged": True}
    expected = decoder_on("one", tmp_path / "alone", save_steps=0, **settings)
    for stop, layout in zip([2, 3, 5, 6, 8], ["ep4", "one", "ep4", "ep2+tp2+stage3", "ep2+dp2+stage1"], strict=True):
        result = decoder_on(layout, tmp_path / "moved", stop > 2, stop, **settings)
    np.testing.assert_allclose(np.hstack(result), np.hstack(expected), atol=1e-5)
    moved, alone = (load_file(tmp_path / run / "model.safetensors") for run in ("moved", "alone"))
    for name, weight in alone.items():
        np.testing.assert_allclose(moved[name], weight, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("layout", ["ep2+tp2+stage2", *sweep("ep4", "ep2+pp2+x2")])
def test_the_same_layout_resumes_to_the_bit(layout, tmp_path):
    settings = {"family": FAMILY, "max_steps": 4, "save_steps": 2}
    whole = decoder_on(layout, tmp_path / "a", **settings)
    assert decoder_on(layout, tmp_path / "b", tmp_path / "a/checkpoint-2", **settings) == whole
    np.testing.assert_equal(*(load_file(tmp_path / run / "model.safetensors") for run in "ab"))


def expert_elements(layout, folder):
    """The elements of routed experts that this rank's model has, and those whose optimizer state it keeps."""
    trainer = build(layout, REFERENCE / FAMILY, folder, max_steps=1)
    trainer.train()
    held = sum(each.size for name, each in trainer.model.named_parameters() if ".experts." in name)
    slots = trainer.engine.stored.slots()
    return held, sum(slots[name]["moment1"].tensor.size for name in slots if ".experts." in name)


@pytest.mark.parametrize(("layout", "degree"), [("ep4", 4), ("ep2+tp2+stage1", 2)])
def test_a_rank_holds_its_share_of_the_experts(layout, degree, tmp_path):
    weights = load_file(REFERENCE / FAMILY / "model.safetensors")
    whole = sum(weight.size for name, weight in weights.items() if ".experts." in name)
    held, with_state = zip(*run_on(layout, expert_elements, tmp_path), strict=True)
    assert held == (whole // degree,) * 4
    assert sum(with_state) == whole


def generated(layout, folder):
    """Each rank has a prompt and a length of its own."""
    trainer = build(layout, REFERENCE / FAMILY, folder)
    ranks = [trainer.args.dataset_rank] if layout != "one" else range(2)
    prompts = {rank: np.array([rows_of(FAMILY)[rank]["input_ids"][: 3 + rank]]) for rank in ranks}
    return [trainer.model.generate(ids, max_new_tokens=2 + 3 * rank)[0].tolist() for rank, ids in prompts.items()]


def test_ranks_generate_different_lengths(tmp_path):
    assert [ids for [ids] in run_on("ep2", generated, tmp_path)] == generated("one", tmp_path)


def refusal(layout, folder, family=None, optimizer=None):
    try:
        args = arguments(layout, folder, 4, max_steps=1)
        trainer = build(layout, REFERENCE / family, folder) if family else Trainer(toys.Net(), args=args)
        trainer.optimizer = optimizer and getattr(paddle.optimizer, optimizer)(parameters=trainer.model.parameters())
        trainer.train()
    except UserError as error:
        return str(error)


@pytest.mark.parametrize(
    ("layout", "settings", "words"),
    [
        ("ep2", {"family": "llama"}, "has no routed experts"),
        ("ep2", {}, "Net has no routed experts"),
        ("cp2", {}, "only the built-in models divide their tokens"),
        ("ep2", {"family": FAMILY, "optimizer": "Lamb"}, "Lamb needs whole parameters"),
    ],
)
def test_all_ranks_refuse_what_the_layout_cannot_train(layout, settings, words, tmp_path):
    assert [words in message for message in run_on(layout, refusal, tmp_path, **settings)] == [True, True]
