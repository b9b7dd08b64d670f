"""QLoRA on every layout is the one-process run of LoRA on a float model that holds the quantized values."""

import functools
import json

import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file

from paddletrainer import PruningCallback, Trainer, UserError
from paddletrainer.models import AutoConfig, AutoModelForCausalLM, LoRAConfig, lora
from paddletrainer.models.auto import build_random
from paddletrainer.models.specs.quantization import Quantization
from tests import toys
from tests.equivalence.decoder_runs import RECIPE, REFERENCE, assert_same_run, collate, rows_of, write_model
from tests.equivalence.layouts import arguments, logged, run_on, sweep
from tests.quantized import write_rounded

ADAPTER, INT8 = "adapter_model.safetensors", "weight_only_int8"
# Two tensor ranks cut the rows of down_proj inside a block, and each gets an odd number of gate_proj's columns.
MODELS = {"llama": {"intermediate_size": 150}, "wide": {"intermediate_size": 192}}


def train(layout, source, folder, algorithm, resume=None, pissa=False, **settings):
    args = arguments(layout, folder, 8, **RECIPE["arguments"] | {"max_steps": 3, "warmup_steps": 0} | settings)
    model = AutoModelForCausalLM.from_pretrained(source, weight_quantize_algo=algorithm)
    paddle.seed(0)
    trainer = Trainer(lora.attach(model, LoRAConfig(r=2, pissa=pissa)), None, args, collate, rows_of(), rows_of()[:5])
    trainer.train(resume)
    trainer.save_model()
    logs = {key: logged(trainer, key) for key in ("loss", "grad_norm", "learning_rate")}
    return logs | {"eval_loss": trainer.evaluate()["eval_loss"]}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @functools.cache
    def folder(name):
        return write_model(tmp_path_factory.mktemp(name), **MODELS[name]) if name in MODELS else REFERENCE / name

    return folder


@pytest.fixture(scope="module")
def alone(models, tmp_path_factory):
    @functools.cache
    def run(name, algorithm):
        folder = tmp_path_factory.mktemp("alone")
        return train("one", write_rounded(models(name), folder / "model", algorithm), folder, None), folder

    return run


@pytest.mark.parametrize(
    ("name", "algorithm", "layout"),
    [
        ("wide", "nf4", "tp2+stage3+recompute"),
        *sweep(
            ("qwen3_moe", "nf4", "ep2+stage2+release"),
            ("llama", "nf4", "tp2+sp+pp2+x2"),
            ("llama", INT8, "tp2+stage1"),
            ("wide", INT8, "stage3+x2+release+main_grad"),
            ("wide", "nf4", "dp2+cp2+scaled"),
            ("qwen3_moe", INT8, "ep2+tp2+stage3"),
            ("deepseek_v3", "nf4", "ep2+pp2+x2+recompute"),
            ("qwen3_5_moe", "nf4", "ep2+tp2+sp"),
            ("gpt2", "nf4", "tp2"),
        ),
    ],
)
def test_the_run_of_one_process(name, algorithm, layout, models, alone, tmp_path):
    results = run_on(layout, train, models(name), tmp_path, algorithm)
    assert_same_run(results, tmp_path, *alone(name, algorithm), weights=ADAPTER)


@pytest.mark.sweep
def test_pissa_starts_from_the_whole_quantized_matrix(models, tmp_path):
    expected = train("one", write_rounded(models("wide"), tmp_path / "model", "nf4"), tmp_path, None, pissa=True)
    for result in run_on("tp2", train, models("wide"), tmp_path / "split", "nf4", pissa=True):
        np.testing.assert_allclose(result["loss"], expected["loss"], rtol=1e-4)


@pytest.mark.sweep
def test_a_run_resumes_on_other_layouts(models, alone, tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 1}
    whole = run_on("tp2+stage3", train, models("wide"), tmp_path, "nf4", **saving)
    same, other = (
        run_on(layout, train, models("wide"), tmp_path / layout, "nf4", tmp_path / "checkpoint-1")
        for layout in ("tp2+stage3", "pp2+x2")
    )
    assert same == whole
    assert_same_run(other, tmp_path / "pp2+x2", *alone("wide", "nf4"), weights=ADAPTER)


def test_a_resume_is_exact_and_notices_another_quantization(tmp_path):
    source, checkpoint = REFERENCE / "llama", tmp_path / "checkpoint-2"
    whole = train("one", source, tmp_path, "nf4", save_strategy="steps", save_steps=2)
    assert train("one", source, tmp_path / "resumed", "nf4", checkpoint) == whole
    np.testing.assert_equal(load_file(tmp_path / "resumed" / ADAPTER), load_file(tmp_path / ADAPTER))
    for other, shown in (None, "null"), (INT8, json.dumps(INT8)):
        with pytest.raises(UserError, match=f'uantization was "nf4 in blocks of 64" and is now {shown}'):
            train("one", source, tmp_path / "other", other, checkpoint)


def test_the_trainer_refuses_a_quantized_model_without_an_adapter(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(REFERENCE / "llama", weight_quantize_algo="nf4")
    with pytest.raises(UserError, match=r"Give it one with lora\.attach"):
        Trainer(model, None, arguments("one", tmp_path, 8), collate, rows_of()).train()


def one_update(folder, algorithm, callbacks=(), **settings):
    model = lora.attach(AutoModelForCausalLM.from_pretrained(REFERENCE / "llama", weight_quantize_algo=algorithm))
    args = arguments("one", folder, 2, max_steps=1, **settings)
    return Trainer(model, None, args, collate, rows_of(), callbacks=list(callbacks))


@pytest.mark.parametrize("moment", ["train", "checkpoint", "save_model"])
def test_an_unfrozen_weight_of_the_base_is_saved_with_the_adapter(moment, tmp_path, caplog):
    def unfreeze(_=None):
        trainer.model.lm_head.weight.stop_gradient = False

    saving = {"save_strategy": "steps" if moment == "checkpoint" else "no", "save_steps": 1}
    trainer = one_update(tmp_path, "nf4", [toys.on(step_end=unfreeze)], **saving)
    if moment == "train":
        unfreeze()
    trainer.train()
    trainer.save_model()
    saved = load_file(tmp_path / ("checkpoint-1" if moment == "checkpoint" else "") / ADAPTER)
    np.testing.assert_equal(saved["base_model.model.lm_head.weight"], trainer.model.lm_head.weight.numpy())
    assert "is lost" not in caplog.text


def test_pruning_the_base_is_refused_if_quantized_and_otherwise_said_to_be_lost(tmp_path, caplog):
    def prune(algorithm, words):
        trainer = one_update(tmp_path, algorithm, [PruningCallback(0.5, select=lambda name: words in name)])
        trainer.train()
        return trainer.model.model.layers["0"].mlp.down_proj

    for words in "down_proj", "scales":
        with pytest.raises(UserError, match="quantized weights cannot be pruned"):
            prune("nf4", words)
    assert (prune("nf4", "lora_A").lora_A.numpy() == 0).mean() == 0.5 and "is lost" not in caplog.text
    assert (prune(None, "down_proj.weight").weight.numpy() == 0).mean() == 0.5 and "pruning is lost" in caplog.text


def deferred_loss(layout, folder, family):
    """The loss of random weights. Under stage 3 each rank loads only its share of them, as in a recipe."""
    args, config = arguments(layout, folder, 8), AutoConfig.from_pretrained(REFERENCE / family, **MODELS["wide"])
    paddle.seed(0)
    model = lora.attach(build_random(config, "float32", "stage3" in layout, Quantization("nf4")))
    trainer = Trainer(model, None, args, collate, None, rows_of()[:5])
    if model.deferred_weights is not None:
        model.load_deferred(trainer.engine.stored.weights().values())
    held = trainer.engine.stored.weights()
    return trainer.evaluate()["eval_loss"], sum(
        held[name].tensor.size for name in held if "up_proj.quantized.codes" in name
    )


@pytest.mark.parametrize(("layout", "family"), [("stage3", "llama"), *sweep(("ep2+tp2+stage3", "qwen3_moe"))])
def test_stage_3_loads_and_keeps_only_a_share_of_the_codes(layout, family, tmp_path):
    loss, codes = deferred_loss("one", tmp_path, family)
    losses, shares = zip(*run_on(layout, deferred_loss, tmp_path, family), strict=True)
    np.testing.assert_allclose(losses, loss, rtol=1e-6)
    assert sum(shares) == codes > 0
