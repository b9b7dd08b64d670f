"""DoRA, modules_to_save and new tokens mean the same here and in peft: in files, both ways, and in training."""

import json
from pathlib import Path

import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file

from paddletrainer import cli
from paddletrainer.models import AutoModelForCausalLM, LoRAConfig, lora
from paddletrainer.models.layers.region import Region
from tests.compat.recording import ROOT, layout_of, recording, run_peer
from tests.unit.models import tiny

pytestmark = pytest.mark.peer

IDS, RATE, STEPS = np.array([[3, 14, 15, 9, 26, 5]]), 0.05, 3
TABLES, Q = ["embed_tokens", "lm_head"], ["q_proj"]
# Each case has a family, the rows of the resized tables, and the settings.
OURS = {
    "dora": ("qwen2", None, {"use_dora": True, "target_modules": ["q_proj", "v_proj", "down_proj"]}),
    "dora-pissa": ("gpt2", None, {"use_dora": True, "pissa": True, "target_modules": "c_attn"}),
    "tied": ("llama3-tied", 131, {"target_modules": Q}),
    "modules": (
        "llama",
        None,
        {"modules_to_save": ["lm_head", "norm", "layers.0.mlp"], "target_modules": "all-linear"},
    ),
    "router": ("deepseek_v3", None, {"modules_to_save": ["gate"], "target_modules": ["o_proj"]}),
    "unfrozen": ("qwen2", None, {"target_modules": Q}),
}
THEIRS = {
    "dora": ("qwen2", None, {"use_dora": True, "target_modules": ["q_proj", "v_proj", "down_proj"]}),
    "dora-dropout": ("phi3", None, {"use_dora": True, "lora_dropout": 0.5, "target_modules": "all-linear"}),
    "dropout": ("llama", None, {"lora_dropout": 0.5, "target_modules": r".*\.1\..*(k|o)_proj"}),
    "new-tokens": ("llama", 131, {"target_modules": Q, "modules_to_save": TABLES}),
    "only-resized": ("llama3-tied", 120, {"target_modules": Q}),
    "tied": ("llama3-tied", None, {"target_modules": Q, "modules_to_save": TABLES, "ensure_weight_tying": True}),
    "untied": ("llama3-tied", None, {"target_modules": Q, "modules_to_save": ["embed_tokens"]}),
    "modules": ("gpt2", None, {"target_modules": ["c_attn"], "modules_to_save": ["ln_f", "h.0.mlp.c_fc"]}),
}


@pytest.fixture(autouse=True)
def in_the_checkout(monkeypatch):
    """A recorded adapter names its base by a path from the root of the checkout."""
    monkeypatch.chdir(ROOT)


def our_model(name):
    family, rows, settings = OURS[name]
    paddle.seed(0)
    model = tiny.load(family)
    model.resize_token_embeddings(rows)
    lora.attach(model, LoRAConfig(r=2, **settings))
    if name == "unfrozen":
        for parameter in model.model.norm.weight, model.model.layers["0"].self_attn.qkv_proj.bias:
            parameter.stop_gradient = False
    return tiny.disturb(model)


@recording("transformers", keep=["*/*/adapter_*", "answer.safetensors"])
def peft_variants(python, folder):
    for name in OURS:
        our_model(name).save_pretrained(folder / "ours" / name)
    request = {"ids": IDS.tolist(), "rate": RATE, "steps": STEPS}
    for side, cases in ("ours", OURS), ("theirs", THEIRS):
        request[side] = {
            name: {"base": str(tiny.REFERENCE / family), "rows": rows, "settings": settings}
            for name, (family, rows, settings) in cases.items()
        }
    (folder / "request.json").write_text(json.dumps(request))
    run_peer(python, Path(__file__).with_name("ask_peft_variants.py"), folder)


@pytest.mark.parametrize("name", OURS)
def test_peft_gets_our_logits_from_what_we_write(peft_variants, name, tmp_path):
    model = our_model(name)
    model.save_pretrained(tmp_path)
    assert layout_of(tmp_path, ["adapter_*"]) == layout_of(peft_variants / "ours" / name)
    expected = load_file(peft_variants / "answer.safetensors")[f"ours/{name}"]
    tiny.assert_close(tiny.logits(model, IDS), expected, 1e-4)
    tiny.assert_close(tiny.logits(AutoModelForCausalLM.from_pretrained(tmp_path), IDS), expected, 1e-4)


@pytest.mark.parametrize("name", THEIRS)
def test_an_adapter_of_peft_loads_merges_and_trains_as_there(peft_variants, name, tmp_path, monkeypatch):
    def every_other_channel(self, x, rate, is_split):
        return x * 2 * (paddle.arange(x.shape[-1]) % 2).astype(x.dtype) if rate == 0.5 else x

    monkeypatch.setattr(Region, "dropout", every_other_channel)
    answer, folder = load_file(peft_variants / "answer.safetensors"), peft_variants / "theirs" / name
    model = AutoModelForCausalLM.from_pretrained(folder)
    assert cli.main(["export", str(folder), str(tmp_path / "merged")]) == 0
    for each in model, AutoModelForCausalLM.from_pretrained(tmp_path / "merged"):
        tiny.assert_close(tiny.logits(each, IDS), answer[f"theirs/{name}"], 1e-4)

    model.train()
    optimizer, losses = paddle.optimizer.SGD(RATE, model.parameters()), []
    for _ in range(STEPS):
        optimizer.clear_grad()
        losses.append(model(IDS[:, :-1], labels=IDS[:, 1:])[0])
        losses[-1].backward()
        optimizer.step()
    model.eval()
    tiny.assert_close([loss.item() for loss in losses], answer[f"losses/{name}"], 1e-4)
    model.save_pretrained(tmp_path / "trained")
    for each in AutoModelForCausalLM.from_pretrained(tmp_path / "trained"), lora.merge(model):
        tiny.assert_close(tiny.logits(each, IDS), answer[f"trained/{name}"], 1e-4)
