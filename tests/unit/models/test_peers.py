"""What we write opens in transformers and peft, and what they and PaddleNLP write opens here."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from paddletrainer.errors import UserError
from paddletrainer.models import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LoRAConfig, hub, lora
from tests.unit.models import tiny

pytestmark = pytest.mark.slow

IDS = [[3, 14, 15, 9, 26, 5, 35, 8, 9, 7, 9, 32]]
VARIANTS = {
    "biases": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    ),
    "windows": ("qwen3", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 2}),
    "untied": ("gpt2", {"activation_function": "gelu", "tie_word_embeddings": False, "n_inner": 40}),
}
ADAPTERS = {
    "plain": ("llama", {}),
    "some": ("qwen2", {"target_modules": ["q_proj", ".*layers.1.*down_proj"], "rslora": True}),
    "pissa": ("qwen3", {"pissa": True}),
    "joint": ("gpt2", {}),
}


def ask(python, script, request, folder):
    """Runs one of the scripts beside this file on a peer, which answers in a JSON file."""
    (folder / "request.json").write_text(json.dumps(request, default=str))
    done = subprocess.run(
        [python, Path(__file__).with_name(script), folder], capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads((folder / "answer.json").read_text())


def logits_of(folder):
    return tiny.logits(AutoModelForCausalLM.from_pretrained(folder), IDS)


def test_folders_and_adapters_with_transformers(transformers_python, tmp_path):
    expected = {}
    for name, (family, settings) in VARIANTS.items():
        config = AutoConfig.from_pretrained(tiny.REFERENCE / family, **settings)
        expected[name] = AutoModelForCausalLM.from_config(config)
    for name, (family, settings) in ADAPTERS.items():
        expected[name] = lora.attach(tiny.load(family), LoRAConfig(r=4, **settings))
    for name, model in expected.items():
        tiny.disturb(model).save_pretrained(tmp_path / name)
    request = {
        "ids": IDS,
        "load": list(expected),
        "adapt": {family: tiny.REFERENCE / family for family in ("llama", "gpt2")},
    }
    answer = ask(transformers_python, "ask_transformers.py", request, tmp_path)
    for name, model in expected.items():
        tiny.assert_close(answer[name], tiny.logits(model, IDS), 1e-4)
    for name in request["adapt"]:
        tiny.assert_close(logits_of(tmp_path / name), answer[name], 1e-4)


def test_real_models_generate_what_transformers_does(transformers_python, tmp_path):
    try:
        folders = [hub.resolve(name) for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2")]
    except UserError as error:
        pytest.skip(str(error))
    texts = ["The capital of France is", "Once upon a time, in a small village by the sea,"]
    prompts = {str(folder): AutoTokenizer.from_pretrained(folder).encode_batch(texts) for folder in folders}
    answer = ask(transformers_python, "ask_transformers.py", {"generate": prompts, "tokens": 12}, tmp_path)
    for folder, rows in prompts.items():
        found = AutoModelForCausalLM.from_pretrained(folder).generate(rows, max_new_tokens=12).ids.tolist()
        assert [row[: len(theirs)] for row, theirs in zip(found, answer[folder], strict=True)] == answer[folder]


def test_folders_and_adapters_of_paddlenlp(paddlenlp_python, tmp_path):
    answer = ask(paddlenlp_python, "ask_paddlenlp.py", {"ids": IDS}, tmp_path)
    for name, expected in answer.items():
        base, _, adapter = name.partition("+")
        model = AutoModelForCausalLM.from_pretrained(tmp_path / base)
        found = tiny.logits(lora.load(model, tmp_path / name) if adapter else model, IDS)
        np.testing.assert_allclose(found, expected, atol=1e-4, err_msg=name)
    assert len(answer) == 8
