"""Classifiers, reward models and hidden states on each layout, against the run of one process."""

import functools
import shutil

import numpy as np
import paddle
import pytest

from paddletrainer import Trainer
from paddletrainer.models import AutoModelForCausalLM, AutoModelForSequenceClassification, lora
from tests.equivalence.decoder_runs import REFERENCE, assert_same_run, collate, rows_of
from tests.equivalence.layouts import arguments, logged, parse, run_on, sweep
from tests.toy_text import TEMPLATE, write_rows
from tests.tuning_runs import PAIRS, history, results, run, workspace

#: A large epsilon keeps AdamW from magnifying the rounding of tiny gradients.
SETTINGS = {"max_steps": 3, "learning_rate": 1e-3, "adam_epsilon": 1e-4}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    @functools.cache
    def run_alone(job, family):
        folder = tmp_path_factory.mktemp("alone")
        return run_on("one", job, family, folder)[0], folder

    return run_alone


def packed(rows):
    """Each row is padded on the left, and every other one holds two samples. Some samples have no label."""
    width = max(len(row["input_ids"]) for row in rows)
    batch = {"input_ids": [], "position_ids": [], "attention_mask": []}
    for row in rows:
        length = len(row["input_ids"])
        positions = [0, 1, *range(length - 2)] if len(row["classes"]) == 2 else range(length)
        for column, values in zip(batch.values(), (row["input_ids"], positions, [1] * length), strict=True):
            column.append([0] * (width - length) + list(values))
    batch["labels"] = [label for row in rows for label in row["classes"]]
    return {name: np.array(values) for name, values in batch.items()}


def results_of(trainer):
    trainer.train()
    trainer.save_model()
    predicted = trainer.predict(trainer.train_dataset[:5])
    logs = {key: logged(trainer, key) for key in ("loss", "grad_norm", "learning_rate")}
    return logs | {"eval_loss": predicted.metrics["test_loss"], "predictions": predicted.predictions}


def classify(layout, family, folder, adapts=False):
    args = arguments(layout, folder, 8, **SETTINGS)
    paddle.seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(REFERENCE / family, num_labels=3)
    model.disable_dropout()
    model = lora.attach(model, lora.LoRAConfig(r=4)) if adapts else model
    rows = [
        {"input_ids": row["input_ids"], "classes": [-100 if 8 <= index < 13 else index % 3, 1][: 1 + (index % 4 == 2)]}
        for index, row in enumerate(rows_of()[:17])
    ]
    return results_of(Trainer(model, None, args, packed, rows))


def classify_with_lora(layout, family, folder):
    return classify(layout, family, folder, adapts=True)


class StateTrainer(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False):
        outputs = model(**inputs, output_hidden_states=True)
        states = paddle.stack(outputs.hidden_states, axis=1)
        is_labelled = paddle.to_tensor(np.asarray(inputs["labels"]) >= 0).astype(states.dtype)
        loss = outputs.loss + (states.sin().mean(axis=[1, 3]) * is_labelled).sum() / is_labelled.sum()
        return (loss, (loss, states.sum(axis=2))) if return_outputs else loss


def train_on_states(layout, family, folder):
    args = arguments(layout, folder, 8, **SETTINGS)
    model = AutoModelForCausalLM.from_pretrained(REFERENCE / family)
    return results_of(StateTrainer(model, None, args, collate, rows_of()[:17]))


def assert_as_alone(job, family, layout, alone, folder, weights="model.safetensors"):
    found, (expected, expected_folder) = run_on(layout, job, family, folder), alone(job, family)
    assert_same_run(found, folder, expected, expected_folder, weights)
    for result in found:
        np.testing.assert_allclose(result["predictions"], expected["predictions"], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama3-tied", "pp2+x2"),
        ("llama3-tied", "tp2+sp"),
        ("qwen3_moe-balanced", "cp2+ep2"),
        *sweep(*(("llama3-tied", layout) for layout in ("dp2", "stage1", "stage2+x2", "stage3+x2", "tp2", "cp2"))),
        *sweep(("llama", "pp2+vpp2+x4+recompute"), ("llama", "tp2+sp+cp2"), ("llama", "stage1+pp2+x2")),
        *sweep(*(("qwen3_moe-balanced", layout) for layout in ("ep2+x2", "pp2+x2", "tp2", "stage3+ep2"))),
        *sweep(("gpt2", "tp2+sp"), ("qwen3_5_moe", "tp2"), ("deepseek_v3", "ep2"), ("gemma3", "stage3")),
    ],
)
def test_a_classifier(family, layout, alone, tmp_path):
    assert_as_alone(classify, family, layout, alone, tmp_path)


@pytest.mark.parametrize("layout", sweep("tp2+sp", "pp2+x2+recompute", "stage3"))
def test_a_classifier_with_lora(layout, alone, tmp_path):
    assert_as_alone(classify_with_lora, "llama3-tied", layout, alone, tmp_path, "adapter_model.safetensors")


@pytest.mark.parametrize(
    "layout", ["pp2+x2+recompute", *sweep("tp2+sp", "tp2", "cp2", "stage3+recompute", "ep2", "tp2+sp+cp2")]
)
def test_a_loss_on_hidden_states(layout, alone, tmp_path):
    assert_as_alone(train_on_states, "qwen3_moe-balanced", layout, alone, tmp_path)


@pytest.mark.sweep
def test_hidden_states_pass_through_virtual_stages(alone, tmp_path):
    assert_as_alone(train_on_states, "llama", "pp2+vpp2+x4", alone, tmp_path)


def reward(layout, folder, output, **settings):
    _, replicas, flags = parse(layout)
    batch = 4 // (replicas * flags.get("gradient_accumulation_steps", 1))
    sizes = {"per_device_train_batch_size": batch, "per_device_eval_batch_size": 1, "max_seq_len": 44}
    schedule = {"save_strategy": "steps", "save_steps": 2, "do_eval": True, "center_rewards_coefficient": 0.1}
    return run("reward", folder, output, **SETTINGS | flags | sizes | schedule | settings)


@pytest.mark.parametrize(
    ("layout", "adapts"),
    [
        ("pp2+x2", False),
        *sweep(("stage3", False), ("stage3", True), ("ep2+x2", False), ("tp2+sp", True), ("cp2", False)),
    ],
)
def test_a_reward_model_and_its_exact_resume(layout, adapts, tmp_path):
    folder = workspace(tmp_path, "qwen3_moe-balanced", TEMPLATE)
    write_rows(folder / "pairs/train.jsonl", [pair | {"margin": index % 3} for index, pair in enumerate(PAIRS[:8])])
    expected, output = (
        reward("one", folder, "alone", lora=adapts),
        run_on(layout, reward, folder, "out", lora=adapts)[0],
    )
    for key in ("loss", "grad_norm", "balance_loss", "margin", "eval_loss", "eval_accuracy"):
        assert history(output, key) == pytest.approx(history(expected, key), rel=1e-4, abs=1e-5) != []
    shutil.copytree(output / "checkpoint-2", folder / "resumed" / "checkpoint-2")
    resumed = run_on(layout, reward, folder, "resumed", lora=adapts)[0]
    (weights,) = output.glob("*model.safetensors")
    assert (resumed / weights.name).read_bytes() == weights.read_bytes()
    start = {"lora_path" if adapts else "model_name_or_path": output}
    evaluated = run_on(layout, reward, folder, "evaluated", do_train=False, lora=adapts, **start)[0]
    assert results(evaluated)["eval_loss"] == pytest.approx(results(output)["eval_loss"], rel=1e-5)
