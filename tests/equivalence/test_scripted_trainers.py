"""A script's `DPOTrainer` scores new pairs against its starting weights, and does so alike on every layout."""

import numpy as np
import pytest

from paddletrainer import DPOConfig, DPOTrainer, Trainer
from paddletrainer.models import AutoConfig, AutoModelForCausalLM
from paddletrainer.models.lora import attach
from paddletrainer.recipes.scripting.live_weights import adapter_weights, current_fingerprint
from tests.equivalence.layouts import arguments, logged, parse, run_on, sweep
from tests.tuning_runs import PAIRS, REFERENCE, workspace


def train_and_predict(layout, folder, lora, has_ref_model):
    _, replicas, flags = parse(layout)
    batch = 4 // (replicas * flags.get("gradient_accumulation_steps", 1))
    config = DPOConfig(
        str(folder / layout),
        data_cache=str(folder / "cache"),
        max_steps=1,
        learning_rate=3e-3,
        adam_epsilon=1e-4,
        per_device_train_batch_size=batch,
        lora=lora,
        zero_padding=False,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        **flags,
    )
    model = AutoModelForCausalLM.from_pretrained(folder / "model")
    trainer = DPOTrainer(model, folder / "model" if has_ref_model else None, config, train_dataset=PAIRS[:8])
    trainer.train()
    policy, reference, metrics = trainer.predict(PAIRS[7:])
    config.max_steps = 2
    trainer.train()
    return policy, reference, metrics["test_loss"], logged(trainer, "loss")


@pytest.mark.parametrize(
    ("layout", "lora", "has_ref_model"),
    [
        ("stage3", False, False),
        *sweep(
            ("stage2", False, False), ("stage3", True, False), ("tp2", False, False), ("pp2+x2+loader", False, False)
        ),
        *sweep(("stage3", False, True), ("tp2", True, True)),
    ],
)
def test_the_run_is_that_of_one_process(layout, lora, has_ref_model, tmp_path):
    expected = train_and_predict("one", workspace(tmp_path), lora, False)
    assert np.abs(expected[0] - expected[1]).max() > 0.01
    for found in run_on(layout, train_and_predict, tmp_path, lora, has_ref_model):
        for ours, alone in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours, alone, rtol=1e-4)


def read_object(layout, folder):
    args = arguments(layout, folder / layout, 4)
    model = AutoModelForCausalLM.from_pretrained(folder / "model")
    Trainer(model, args=args)  # Under stage 3, it takes the weights away.
    base = current_fingerprint(model)
    return base, model.weights_fingerprint, adapter_weights(attach(model))


@pytest.mark.parametrize("layout", ["tp2", *sweep("stage3", "pp2", "ep2", "tp2+ep2", "dp2+tp2")])
def test_an_objects_weights_are_identified_as_its_files_are(layout, tmp_path):
    config = AutoConfig.from_pretrained(REFERENCE / "qwen3_moe", vocab_size=5001)  # Its embedding is only sampled.
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "model")
    expected = read_object("one", tmp_path)[2]
    for of_object, of_files, adapter in run_on(layout, read_object, tmp_path):
        assert of_object == of_files
        np.testing.assert_equal(adapter, expected)
