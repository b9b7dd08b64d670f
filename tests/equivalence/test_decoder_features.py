"""Adapters, generation, sample scores and random weights of the built-in decoder are the same on every layout."""

import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file

from paddletrainer import Trainer
from paddletrainer.errors import UserError
from paddletrainer.models import AutoConfig, AutoModelForCausalLM, LoRAConfig, lora
from tests.equivalence import decoder_runs
from tests.equivalence.layouts import arguments, logged, run_on

PROMPTS = [[5, 9, 33, 7, 90], [17], [40, 41, 130]]
ADAPTERS = {"qwen3": LoRAConfig(r=2, pissa=True), "gpt2": LoRAConfig(r=40, lora_plus_scale=2)}


def exercise(layout, family, folder):
    """A random model with sizes that two ranks cannot split evenly, and an adapter that is trained on it."""
    args = arguments(layout, folder, 4, max_steps=2, learning_rate=1e-2, adam_epsilon=1e-4)
    sizes = {"vocab_size": 131, "intermediate_size": 45, "num_hidden_layers": 3, "tie_word_embeddings": True}
    paddle.seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(decoder_runs.REFERENCE / family, **sizes))
    lora.attach(model, ADAPTERS[family]).report_accuracy = True
    rows = decoder_runs.rows_of()
    trainer = Trainer(model, None, args, decoder_runs.collate, rows)
    trainer.train()
    trainer.save_model()
    labelled = [{"input_ids": row["input_ids"], "labels": row["input_ids"]} for row in rows[:3]]
    results = {
        "loss": logged(trainer, "loss"),
        "grad_norm": logged(trainer, "grad_norm"),
        "accuracy": trainer.evaluate(labelled)["eval_accuracy"],
        "sampled": model.generate(PROMPTS, max_new_tokens=3, do_sample=True, seed=1).ids.numpy(),
    }
    if args.layout.pipeline == 1 and args.layout.sharding_stage < 3:
        batch = decoder_runs.collate(rows[:3])
        results["scores"] = model(**batch, per_sample=True).sample_log_probs.numpy()
        results["merged"] = lora.merge(model)(batch["input_ids"]).logits.numpy()
    return results


@pytest.fixture(scope="module", params=list(ADAPTERS))
def alone(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return request.param, exercise("one", request.param, folder), load_file(folder / "adapter_model.safetensors")


@pytest.mark.parametrize("layout", ["tp2", "tp2+sp+recompute", "pp2+x2", "stage3"])
def test_a_layout_gives_what_one_process_does(layout, alone, tmp_path):
    family, expected, adapter = alone
    for results in run_on(layout, exercise, family, tmp_path):
        for name, value in results.items():
            np.testing.assert_allclose(value, expected[name], rtol=1e-4, atol=1e-5, err_msg=name)
    saved = load_file(tmp_path / "adapter_model.safetensors")
    assert saved.keys() == adapter.keys()
    for name, value in adapter.items():
        np.testing.assert_allclose(saved[name], value, atol=1e-5, err_msg=name)


def use_a_part_as_a_whole(layout, folder):
    arguments(layout, folder, 4)
    model = AutoModelForCausalLM.from_pretrained(decoder_runs.REFERENCE / "llama")
    with pytest.raises(UserError, match="only its own stages"):
        model([[1, 2]])
    with pytest.raises(UserError, match=r"Trainer\.save_model"):
        model.save_pretrained(folder)


def test_a_stage_does_not_pass_for_the_whole_model(tmp_path):
    run_on("pp2", use_a_part_as_a_whole, tmp_path)
