import json

import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file

from paddletrainer import Trainer, TrainingArguments
from paddletrainer.errors import UserError
from paddletrainer.io import tensor_file
from paddletrainer.models import AutoModelForCausalLM, LoRAConfig, lora
from paddletrainer.models.lora import adapter_files
from paddletrainer.models.weights import folder
from tests.unit.models import tiny

IDS, BASE_LOGITS = tiny.forward()
QUERY = "model.layers.0.self_attn.q_proj"


def weights(model):
    return {name: parameter.numpy() for name, parameter in model.named_parameters()}


def train(model, output, steps=3, resume=None, **arguments):
    arguments = {"learning_rate": 1e-2, "per_device_train_batch_size": 2, "save_strategy": "no"} | arguments
    args = TrainingArguments(output_dir=str(output), max_steps=steps, **arguments)
    Trainer(model=model, args=args, train_dataset=tiny.rows(), data_collator=tiny.pad).train(resume)
    model.eval()
    return model


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("qwen2", {"target_modules": ["v_proj", ".*layers.1.*up_proj"], "rslora": True}),
        ("gpt2", {"target_modules": ["c_attn", "down_proj"], "lora_alpha": 3}),
        ("mistral", {"pissa": True}),
    ],
)
def test_an_adapter_means_the_same_however_it_is_kept(tmp_path, family, settings):
    ids, base_logits = tiny.forward(family)
    model = lora.attach(tiny.load(family), LoRAConfig(r=4, **settings))
    tiny.assert_close(tiny.logits(model, ids), base_logits, 1e-4)
    adapted = tiny.logits(tiny.disturb(model), ids)
    assert np.abs(adapted - base_logits).max() > 0.1
    with lora.disabled(model):
        tiny.assert_close(tiny.logits(model, ids), base_logits, 1e-4)

    model.save_pretrained(tmp_path / "adapter")
    assert {file.name for file in (tmp_path / "adapter").iterdir()} == {
        "adapter_config.json",
        "adapter_model.safetensors",
    }
    tiny.assert_close(tiny.logits(AutoModelForCausalLM.from_pretrained(tmp_path / "adapter"), ids), adapted)
    again = lora.attach(tiny.load(family), model.lora_config)
    again.load_weights(again.read_pretrained(tmp_path / "adapter"))
    tiny.assert_close(weights(again), weights(model), 0)

    base = folder.read_weights(tiny.REFERENCE / family, model.config)
    folder.write_model(
        tmp_path / "exported", model.config, adapter_files.read_adapter(tmp_path / "adapter", model.config).merged(base)
    )
    lora.merge(model).save_pretrained(tmp_path / "merged")
    assert weights(model).keys() == weights(tiny.cached(family)).keys()
    for name in ("exported", "merged"):
        assert (
            load_file(tmp_path / name / "model.safetensors").keys()
            == load_file(tiny.REFERENCE / family / "model.safetensors").keys()
        )
        tiny.assert_close(tiny.logits(AutoModelForCausalLM.from_pretrained(tmp_path / name), ids), adapted)


def test_gradients_are_those_of_the_merged_weight_by_the_chain_rule():
    batch, name = tiny.pad(tiny.rows()[:2]), "model.layers.2.mlp.up_proj"
    model = tiny.disturb(lora.attach(tiny.load(dtype="float64"), LoRAConfig(r=2)))
    found, a, b = tiny.gradients(model, model(**batch)[0]), *(weights(model)[f"{name}.lora_{side}"] for side in "AB")
    of_up = tiny.gradients(model, lora.merge(model)(**batch)[0])[f"{name}.weight"][:, 64:]
    assert all(key.endswith(("lora_A", "lora_B")) for key in found)
    tiny.assert_close(found[f"{name}.lora_A"][:, 2:], 2 * of_up @ b[:, 64:].T, 1e-10)
    tiny.assert_close(found[f"{name}.lora_B"][:, 64:], 2 * a[:, 2:].T @ of_up, 1e-10)


@pytest.mark.parametrize("part", ["self_attn.o_proj", "mlp.down_proj"])
def test_pissa_starts_from_the_top_singular_vectors(part):
    found = weights(lora.attach(tiny.load(), LoRAConfig(r=3, pissa=True)))
    u, s, v = np.linalg.svd(found[f"model.layers.0.{part}.weight"])
    a, b = (found[f"model.layers.0.{part}.lora_{side}"] for side in "AB")
    tiny.assert_close(a @ b, u[:, :3] * s[:3] @ v[:3])
    tiny.assert_close(a.T @ a, b @ b.T)


def test_scales():
    assert (LoRAConfig(r=16).scale, LoRAConfig(r=16, rslora=True).scale, LoRAConfig(pissa=True).scale) == (2, 1, 1)
    assert (LoRAConfig(r=16, lora_alpha=8).scale, LoRAConfig(r=16, lora_alpha=8, rslora=True).scale) == (0.5, 2)


def test_dropout_acts_in_training_alone():
    model = tiny.disturb(lora.attach(tiny.load(), LoRAConfig(lora_dropout=0.5)))
    assert (tiny.logits(model, IDS) == tiny.logits(model, IDS)).all()
    model.train()
    assert (tiny.logits(model, IDS) != tiny.logits(model, IDS)).any()


def test_lora_plus_raises_the_rate_of_b(tmp_path):
    model = train(lora.attach(tiny.load(), LoRAConfig(lora_plus_scale=4)), tmp_path, steps=1)
    assert np.abs(weights(model)["model.layers.0.mlp.down_proj.lora_B"]).max() == pytest.approx(4e-2, rel=1e-3)


def test_recompute_trains_adapters_behind_a_frozen_embedding(tmp_path):
    def run(recompute):
        paddle.seed(0)
        return weights(train(lora.attach(tiny.load()), tmp_path / str(recompute), steps=2, recompute=recompute))

    found = run(True)
    assert {bool(value.all()) for name, value in found.items() if name.endswith("lora_B")} == {True}
    tiny.assert_close(found, run(False), 1e-6)


@pytest.mark.parametrize("pissa", [False, True])
def test_a_checkpoint_holds_the_adapter_alone_and_resumes(tmp_path, pissa):
    def fresh():
        return lora.attach(tiny.load(), LoRAConfig(r=2, pissa=pissa))

    whole = train(fresh(), tmp_path, steps=4, save_strategy="steps", save_steps=2)
    resumed = train(fresh(), tmp_path / "again", steps=4, resume=str(tmp_path / "checkpoint-2"))
    tiny.assert_close(weights(resumed), weights(whole), 0)
    base = weights(tiny.cached("llama"))
    tiny.assert_close({name: weights(whole)[name] for name in base}, base, 0)
    stored = [
        name for file in (tmp_path / "checkpoint-4").rglob("*.safetensors") for name in tensor_file.TensorFile(file)
    ]
    assert not [name for name in stored if "embed_tokens" in name or "proj.weight" in name]
    tiny.assert_close(
        tiny.logits(AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-4"), IDS), tiny.logits(whole, IDS)
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "lacks .*lora_magnitude_vector"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"rank_pattern": {"q_proj": 4}}, "rank_pattern"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"r": 3}, r"is \[32, 8\], not \[32, 3\]"),
    ],
)
def test_adapters_of_other_kinds_are_refused(tmp_path, changes, message):
    lora.attach(tiny.load()).save_pretrained(tmp_path)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(UserError, match=message):
        lora.load(tiny.load(), tmp_path)


def test_an_adapter_must_be_whole_and_fit(tmp_path):
    lora.attach(tiny.load(), LoRAConfig(target_modules="q_proj")).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="no place"):
        lora.load(tiny.load("gpt2"), tmp_path)
    with pytest.raises(UserError, match="scale 2, but the model's has 1"):
        lora.attach(tiny.load(), LoRAConfig(lora_alpha=8)).read_pretrained(tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    tensor_file.save(file, {name: value for name, value in load_file(file).items() if f"{QUERY}.lora_B" not in name})
    with pytest.raises(UserError, match=f"lacks .*{QUERY}.lora_B"):
        lora.load(tiny.load(), tmp_path)
    file.unlink()
    with pytest.raises(UserError, match=r"adapter_model\.safetensors is missing"):
        lora.load(tiny.load(), tmp_path)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: LoRAConfig(r=0), "sets r to 0"),
        (lambda model: lora.attach(model, LoRAConfig(target_modules=["query"])), "matches no projection. Use q_proj"),
        (lambda model: lora.attach(model, LoRAConfig(target_modules=["*q_proj("])), "not a regular expression"),
        (lambda model: lora.attach(model, LoRAConfig(target_modules=[])), "is empty"),
        (lambda model: lora.attach(model, LoRAConfig(r=17, pissa=True)), "at most 16"),
        (lambda model: lora.attach(lora.attach(model)), "already has an adapter"),
        (lambda model: lora.attach(paddle.nn.Linear(1, 1)), "this is a Linear"),
        (lambda model: lora.load(model, tiny.REFERENCE), "holds no adapter_config"),
        (lora.merge, "no adapter to merge"),
    ],
)
def test_bad_calls_are_named(call, message):
    with pytest.raises(UserError, match=message):
        call(tiny.load())
