"""Hidden states and classifiers of every family, against transformers and peft."""

import functools
import json
from pathlib import Path

import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file

from paddletrainer.models import AutoModelForSequenceClassification, LoRAConfig, lora
from tests.compat.recording import RECORDED, ROOT, layout_of, recording, run_peer
from tests.unit.models import tiny

pytestmark = pytest.mark.peer

MULTIMODAL = RECORDED / "transformers_whole_folders" / "theirs"
FAMILIES = [name for name in tiny.FAMILIES if "-" not in name]
SOURCES = {name: tiny.REFERENCE / name for name in (*FAMILIES, "llama3-tied")}
SOURCES |= {f"whole_{name}": MULTIMODAL / name for name in ("gemma3", "qwen3_5")}
WITHOUT_CLASS = ["ernie4_5", "ernie4_5_moe", "glm4_moe", "qwen3_5_moe"]
#: The recording keeps these of the folders that transformers saved. Each stores its tensors in another way.
KEPT = ["gpt2", "qwen3_moe", "whole_gemma3", "whole_qwen3_5"]
ADAPTED = ["llama", "gpt2", "whole_gemma3"]
PAD = 1
IDS = np.array([[5, 9, 30, 7, 12, 4], [8, 3, 21, PAD, PAD, PAD], [17, PAD, PAD, PAD, PAD, PAD]])
LOSSES = {
    "single": ({}, [2, -100, 0]),
    "multi": ({}, [[1.0, 0.0, 1.0], [0.0, 0.0, 0.0], [0.5, 1.0, 0.0]]),
    "regression": ({"problem_type": "regression"}, [[1.5, -2.0, 0.0], [3.0, 0.1, 0.2], [0.0, 0.0, 7.0]]),
}


def classifier(name, **settings):
    names = dict(enumerate(["bad", "fair", "good"]))
    model = AutoModelForSequenceClassification.from_pretrained(
        SOURCES[name], id2label=names, pad_token_id=PAD, **settings
    )
    model.load_weights({"score.weight": np.random.default_rng(0).normal(size=model.score.weight.shape)})
    return model


def adapted(name):
    model = lora.attach(classifier(name), LoRAConfig(r=2))
    for parameter in model.parameters():  # The adapter's start follows the generator of the device.
        if not parameter.stop_gradient:
            parameter.set_value(paddle.zeros_like(parameter))
    return tiny.disturb(model)


def scores(model):
    return tiny.logits(model, IDS, attention_mask=IDS != PAD)


@recording(
    "transformers",
    keep=[
        *["answers.safetensors", "without_class.json", "*/*/config.json", "lora/*/*.json"],
        *["peft/*/adapter_*", *(f"theirs/{name}/model.safetensors" for name in KEPT)],
    ],
)
def transformers_heads(python, folder):
    for name in SOURCES:
        classifier(name).save_pretrained(folder / "ours" / name)
    for name in ADAPTED:
        adapted(name).save_pretrained(folder / "lora" / name)
    request = {
        "ids": IDS.tolist(),
        "pad": PAD,
        "language_models": {name: str(SOURCES[name]) for name in FAMILIES},
        "classifiers": list(SOURCES),
        "losses": LOSSES,
        "adapters": {name: str(SOURCES[name]) for name in ADAPTED},
    }
    (folder / "request.json").write_text(json.dumps(request))
    run_peer(python, Path(__file__).with_name("ask_transformers_heads.py"), folder)


@functools.cache
def answers(folder):
    return load_file(folder / "answers.safetensors")


@pytest.mark.parametrize("family", FAMILIES)
def test_hidden_states_and_their_gradient(transformers_heads, family):
    model, expected = tiny.load(family), answers(transformers_heads)
    states = paddle.stack(model(IDS[:1], return_logits=False, output_hidden_states=True).hidden_states)
    tiny.assert_close(states.numpy(), expected[f"{family} states"], 1e-4)
    states.sin().sum().backward()
    gradient, theirs = model.model.embed_tokens.weight.grad.numpy(), expected[f"{family} gradient"]
    np.testing.assert_allclose(gradient[IDS[0]], theirs, atol=1e-4 * np.abs(theirs).max())


@pytest.mark.parametrize("name", SOURCES)
def test_transformers_gives_our_classifier_the_same_scores(transformers_heads, name, tmp_path):
    model = classifier(name)
    model.save_pretrained(tmp_path)
    assert layout_of(tmp_path, ["config.json"]) == layout_of(transformers_heads / "ours" / name, ["config.json"])
    tiny.assert_close(scores(AutoModelForSequenceClassification.from_pretrained(tmp_path)), scores(model))
    assert json.loads((transformers_heads / "without_class.json").read_text()) == WITHOUT_CLASS
    if name not in WITHOUT_CLASS:
        tiny.assert_close(scores(model), answers(transformers_heads)[f"{name} ours"], 1e-4)
    if name in KEPT:
        theirs = layout_of(transformers_heads / "theirs" / name, ["model.safetensors"])["model.safetensors"]
        ours = layout_of(tmp_path, ["model.safetensors"])["model.safetensors"]
        # Transformers drops the layers for multi-token prediction, which we carry along.
        assert {key: spec for key, spec in ours[1].items() if not key.startswith("mtp.")} == theirs[1]


@pytest.mark.parametrize("name", KEPT)
def test_their_classifier_gives_their_scores(transformers_heads, name):
    model = AutoModelForSequenceClassification.from_pretrained(transformers_heads / "theirs" / name)
    assert model.config.label2id == {"bad": 0, "fair": 1, "good": 2}
    tiny.assert_close(scores(model), answers(transformers_heads)[f"{name} theirs"], 1e-4)


@pytest.mark.parametrize("name", LOSSES)
def test_losses(transformers_heads, name):
    settings, labels = LOSSES[name]
    loss = classifier("llama", **settings)(IDS, attention_mask=IDS != PAD, labels=labels).loss
    tiny.assert_close(float(loss), answers(transformers_heads)[f"{name} loss"][0])


@pytest.mark.parametrize("name", ADAPTED)
def test_adapters_go_both_ways(transformers_heads, name, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)  # The recorded adapters name their bases from here.
    model, expected = adapted(name), answers(transformers_heads)
    model.save_pretrained(tmp_path)
    assert layout_of(tmp_path, ["*.json"]) == layout_of(transformers_heads / "lora" / name, ["*.json"])
    for each in model, AutoModelForSequenceClassification.from_pretrained(tmp_path):
        assert (each.config.id2label[2], each.config.pad_token_id) == ("good", PAD)
        tiny.assert_close(scores(each), expected[f"{name} our adapter"], 1e-4)
    theirs = AutoModelForSequenceClassification.from_pretrained(transformers_heads / "peft" / name)
    tiny.assert_close(scores(theirs), expected[f"{name} their adapter"], 1e-4)
