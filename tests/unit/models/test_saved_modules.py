"""The weights of the base that are trained beside an adapter, new tokens, and the limits of DoRA."""

import json

import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file, save_file

from paddletrainer import Trainer, TrainingArguments, UserError, cli
from paddletrainer.models import AutoModelForCausalLM, LoRAConfig, lora
from tests import toys
from tests.unit.models import tiny
from tests.unit.models.test_lora import BASE_LOGITS, IDS, train, weights

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
BASE = load_file(tiny.REFERENCE / "llama" / "model.safetensors")


def write_peft_adapter(folder, wholes, **settings):
    """Write an adapter of rank 4 and scale 2 on each q_proj. Returns the weights that merging must give."""
    draw, tensors, merged = np.random.default_rng(0), dict(wholes), BASE | wholes
    for path in (name.removesuffix(".weight") for name in BASE if "q_proj" in name):
        a, b = (draw.normal(0, 0.1, shape).astype("float16") for shape in ((4, 32), (32, 4)))
        tensors |= {f"{path}.lora_A.weight": a, f"{path}.lora_B.weight": b}
        merged[f"{path}.weight"] = BASE[f"{path}.weight"] + 2 * b.astype("float32") @ a.astype("float32")
    folder.mkdir(exist_ok=True)
    save_file(
        {f"base_model.model.{name}": each for name, each in tensors.items()}, folder / "adapter_model.safetensors"
    )
    config = {"peft_type": "LORA", "base_model_name_or_path": str(tiny.REFERENCE / "llama"), "r": 4, "lora_alpha": 8}
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))
    return merged


def test_export_merges_an_adapter_that_holds_the_embedding_and_the_head(tmp_path):
    wholes = {name: BASE[name] + np.float32(0.25) for name in (EMBEDDING, HEAD)}
    expected = write_peft_adapter(tmp_path / "adapter", wholes, modules_to_save=["embed_tokens", "lm_head"])
    assert cli.main(["export", str(tmp_path / "adapter"), str(tmp_path / "merged")]) == 0
    tiny.assert_close(load_file(tmp_path / "merged" / "model.safetensors"), expected, 1e-6)


def test_a_part_of_a_fused_matrix_is_loaded_and_kept_but_not_trained(tmp_path, caplog):
    wholes = {name: each + np.float32(0.25) for name, each in BASE.items() if "k_proj" in name}
    expected = write_peft_adapter(tmp_path, wholes, modules_to_save=["k_proj", "classifier"])
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert "further training leaves them frozen" in caplog.text
    assert all("lora_" in name for name, each in model.named_parameters() if not each.stop_gradient)
    model.save_pretrained(tmp_path / "again")
    lora.merge(AutoModelForCausalLM.from_pretrained(tmp_path / "again")).save_pretrained(tmp_path / "merged")
    tiny.assert_close(load_file(tmp_path / "merged" / "model.safetensors"), expected, 1e-6)


@pytest.mark.parametrize(
    ("wholes", "message"),
    [
        ({"model.norm.weight": np.ones(31, "float32")}, r"model.norm.weight is \[31\], not \[32\]"),
        ({HEAD: np.ones((130, 32), "float32")}, "has 128 rows and lm_head.weight has 130 rows"),
    ],
)
def test_whole_tensors_must_fit_the_base(tmp_path, wholes, message):
    write_peft_adapter(tmp_path, wholes)
    with pytest.raises(UserError, match=message):
        AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("family", ["llama", "llama3-tied"])
def test_a_disabled_adapter_gives_the_base_its_own_modules_back(family, tmp_path):
    ids, base_logits = tiny.forward(family)
    model = lora.attach(tiny.load(family), LoRAConfig(modules_to_save=["lm_head", ".*norm"], use_dora=True))
    tiny.assert_close(tiny.logits(model, ids), base_logits, 1e-4)
    tiny.disturb(model).resize_token_embeddings(130)
    adapted = tiny.logits(model, ids)
    with lora.disabled(model):
        tiny.assert_close(tiny.logits(model, ids)[..., :128], base_logits, 1e-4)
        with pytest.raises(UserError, match="Save it outside"):
            model.save_pretrained(tmp_path)
    tiny.assert_close(tiny.logits(model, ids), adapted, 0)
    model.save_pretrained(tmp_path)
    tiny.assert_close(tiny.logits(AutoModelForCausalLM.from_pretrained(tmp_path), ids), adapted)
    assert weights(lora.merge(model)).keys() == weights(tiny.cached(family)).keys()


def test_a_weight_that_is_unfrozen_for_a_while_is_saved_and_resumed(tmp_path, caplog):
    def run(resume=None):
        def thaw_for_the_second_step(event):
            model.lm_head.weight.stop_gradient = event.state.global_step != 1

        paddle.seed(0)
        model, callbacks = lora.attach(tiny.load(), LoRAConfig(r=2)), [toys.on(step_begin=thaw_for_the_second_step)]
        args = TrainingArguments(str(tmp_path / str(bool(resume))), max_steps=4, save_steps=3, learning_rate=1e-2)
        trainer = Trainer(model, None, args, tiny.pad, tiny.rows(), callbacks=callbacks)
        trainer.train(resume)
        trainer.save_model()
        return weights(model)

    whole = run()
    assert np.abs(whole[HEAD] - BASE[HEAD]).max() > 1e-3 and "is lost" not in caplog.text
    tiny.assert_close(run(str(tmp_path / "False" / "checkpoint-3")), whole, 0)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "True")
    tiny.assert_close(weights(loaded)[HEAD], whole[HEAD], 0)
    with lora.disabled(loaded):
        tiny.assert_close(tiny.logits(loaded, IDS), BASE_LOGITS, 1e-4)


def test_a_checkpoint_from_before_a_weight_was_unfrozen_still_resumes(tmp_path, caplog):
    train(lora.attach(tiny.load()), tmp_path, steps=1, save_strategy="steps", save_steps=1)
    model = lora.attach(tiny.load())
    model.lm_head.weight.stop_gradient = False
    train(model, tmp_path / "resumed", steps=2, resume=str(tmp_path / "checkpoint-1"))
    assert "The checkpoint lacks lm_head.weight" in caplog.text
    with lora.disabled(model):
        assert "they keep what they have learned" in caplog.text


def test_a_model_that_trains_more_than_it_saves_gets_a_warning(tmp_path, caplog):
    model = tiny.load()
    model.checkpoint_names = lambda: set(model.weight_boxes()) - {HEAD}
    train(model, tmp_path, steps=1)
    assert "whatever they learn is lost: lm_head.weight. " in caplog.text


def test_new_rows_start_as_the_mean_of_the_known_ones():
    model = tiny.load()
    model.resize_token_embeddings(129, pad_to_multiple_of=8, new_token_ids=[126])
    for name in EMBEDDING, HEAD:
        expected = np.concatenate([BASE[name], np.zeros((8, 32), "float32")])
        expected[[126, *range(128, 136)]] = BASE[name][:126].mean(axis=0)
        tiny.assert_close(weights(model)[name], expected, 1e-7)
    assert model.config.vocab_size == model.config.to_dict()["vocab_size"] == 136


def test_dora_starts_as_the_base_in_16_bits_and_on_quantized_weights():
    for keywords in {"dtype": "bfloat16"}, {"weight_quantize_algo": "nf4"}:
        model = tiny.load(**keywords)
        before = tiny.logits(model, IDS)
        tiny.assert_close(tiny.logits(lora.attach(model, LoRAConfig(use_dora=True)), IDS), before)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {"modules_to_save": ["head"]}, "matches no module. Use embed_tokens, "),
        ("llama", {"modules_to_save": ["k_proj"]}, "only a part of .*q_proj.weight"),
        ("llama", {"modules_to_save": [3]}, "must be a list of names"),
        ("llama", {"modules_to_save": "mlp", "target_modules": "up_proj"}, "nothing gets an adapter"),
        ("llama", {"target_modules": ["q_proj", "lm_head"]}, "name it in modules_to_save"),
        ("qwen3_moe", {"modules_to_save": ["mlp"]}, "routed experts can only be adapted"),
        ("qwen3_moe", {"use_dora": True}, r"other projections \(q_proj, k_proj, v_proj, o_proj\)"),
    ],
)
def test_settings_that_cannot_be_honoured_leave_the_model_as_it_is(family, settings, message):
    with pytest.raises(UserError, match=message):
        lora.attach(tiny.cached(family), LoRAConfig(**settings))
    assert not tiny.cached(family).lm_head.weight.stop_gradient


def test_other_bad_calls_are_named():
    model = tiny.load(weight_quantize_algo="nf4")
    with pytest.raises(UserError, match="the projections are quantized"):
        lora.attach(model, LoRAConfig(modules_to_save=["o_proj"]))
    with pytest.raises(UserError, match="sets new_num_tokens to 0"):
        model.resize_token_embeddings(0)
    with pytest.raises(UserError, match="holds 128, but the ids run from 0 to 127"):
        model.resize_token_embeddings(new_token_ids=[128])


def test_an_adapter_on_merged_weights_is_told_that_its_base_lacks_them(caplog):
    model = lora.attach(AutoModelForCausalLM.from_pretrained(tiny.REFERENCE / "llama"))
    assert "merged" not in caplog.text
    lora.attach(lora.merge(model))
    assert "lacks the adapter that you have merged" in caplog.text


def test_tables_that_are_newer_than_the_optimizer_are_pointed_out(tmp_path, caplog):
    model = AutoModelForCausalLM.from_pretrained(tiny.REFERENCE / "llama")
    args = TrainingArguments(str(tmp_path), max_steps=1, report_to="none", disable_tqdm=True)
    trainer = Trainer(model, args=args, train_dataset=[{"input_ids": [1, 5], "labels": [5, 9]}])
    for rows, is_late in (130, False), (132, True):
        model.resize_token_embeddings(rows)
        trainer.train()
        assert ("optimizer is older than model.embed_tokens.weight" in caplog.text) == is_late
