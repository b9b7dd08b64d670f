import json
import os
import shutil
import tracemalloc

import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file

from paddletrainer.data.tokenizer.training import train_characters
from paddletrainer.errors import UserError
from paddletrainer.models import AutoConfig, AutoModelForCausalLM, LoRAConfig, lora
from paddletrainer.recipes.export import main
from tests import toys
from tests.equivalence.layouts import parse, run_on
from tests.unit.models import tiny
from tests.unit.recipes.pretraining import run, write_corpus

pytestmark = pytest.mark.slow


def export(*words):
    main(list(map(str, words)))


def pretrain_on(layout, place, family):
    run(place, model_name_or_path=tiny.REFERENCE / family, max_steps=1, save_steps=1, **parse(layout)[2])


def train(place, model, rows, **settings):
    toys.build(place, model, rows, max_steps=2, save_strategy="steps", save_steps=2, **settings).train()
    return place / "checkpoint-2"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    place = tmp_path_factory.mktemp("finished")
    write_corpus(place)
    train_characters(["abc"]).save_pretrained(place / "tokenizer")
    return run(place, max_steps=2, save_steps=1, tokenizer_name_or_path=place / "tokenizer")


@pytest.mark.parametrize(("layout", "family"), [("tp2+pp2", "llama3-tied"), ("stage3", "gpt2")])
def test_a_checkpoint_of_a_split_model_gives_the_final_model(tmp_path, layout, family):
    write_corpus(tmp_path)
    run_on(layout, pretrain_on, tmp_path, family)
    export(tmp_path / "out/checkpoint-1", tmp_path / "whole")
    for name in ("model.safetensors", "config.json"):
        assert (tmp_path / "whole" / name).read_bytes() == (tmp_path / "out" / name).read_bytes()
    assert (
        load_file(tmp_path / "whole/model.safetensors").keys()
        == load_file(tiny.REFERENCE / family / "model.safetensors").keys()
    )


def test_an_unfinished_run_gives_its_last_checkpoint_without_the_training_state(finished, tmp_path):
    for name in ("checkpoint-1", "checkpoint-2"):
        shutil.copytree(finished / name, tmp_path / "run" / name)
    export(tmp_path / "run", tmp_path / "whole")
    expected = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json", "training_args.json"]
    assert sorted(os.listdir(tmp_path / "whole")) == expected
    assert (tmp_path / "whole/model.safetensors").read_bytes() == (finished / "model.safetensors").read_bytes()


def test_a_model_is_converted_to_16_bits(finished, tmp_path):
    export(finished, tmp_path, "--dtype", "float16")
    found, original = load_file(tmp_path / "model.safetensors"), load_file(finished / "model.safetensors")
    tiny.assert_close(found, {name: array.astype("float16") for name, array in original.items()}, 0)
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "float16"
    assert (tmp_path / "tokenizer.json").exists()


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_merging_an_adapter_keeps_the_outputs(tmp_path, family):
    model, ids = tiny.load(family), tiny.forward(family)[0]
    lora.attach(model, LoRAConfig(r=2))
    checkpoint = train(tmp_path / "run", model, tiny.rows(), data_collator=tiny.pad, learning_rate=0.01)
    model.save_pretrained(tmp_path / "adapter")
    model.eval()
    assert np.abs(tiny.logits(model, ids) - tiny.forward(family)[1]).max() > 0.1
    for source in (checkpoint, tmp_path / "adapter"):
        export(source, merged := tmp_path / f"merged-{source.name}")
        tiny.assert_close(tiny.logits(AutoModelForCausalLM.from_pretrained(merged), ids), tiny.logits(model, ids))


def test_an_adapter_beside_a_whole_model_is_not_merged_in_silence(tmp_path, caplog):
    model = tiny.load()
    lora.attach(model, LoRAConfig(r=2))
    model.save_pretrained(tmp_path / "both")
    lora.merge(model)
    model.save_pretrained(tmp_path / "both")
    export(tmp_path / "both", tmp_path / "out")
    assert "has been merged already" in caplog.text


def test_a_base_that_has_moved_is_given_by_flag(tmp_path):
    model = tiny.load()
    lora.attach(model, LoRAConfig(r=2))
    model.save_pretrained(tmp_path / "adapter")
    file = tmp_path / "adapter/adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": "/gone/base"}))
    with pytest.raises(UserError, match="--base"):
        export(tmp_path / "adapter", tmp_path / "merged")
    export(tmp_path / "adapter", tmp_path / "merged", "--base", tiny.REFERENCE / "llama")
    tiny.assert_close(
        *(load_file(path / "model.safetensors") for path in (tmp_path / "merged", tiny.REFERENCE / "llama"))
    )


class Tied(toys.Line):
    def __init__(self):
        super().__init__()
        self.again = self.w
        self.register_buffer("count", paddle.to_tensor([3]))


def test_a_plain_layer_gives_a_state_dict(tmp_path):
    model = Tied()
    export(train(tmp_path / "run", model, toys.line_rows(4)), tmp_path / "whole")
    found = paddle.load(str(tmp_path / "whole/model_state.pdparams"), return_numpy=True)
    tiny.assert_close(dict(found), toys.weights(model), 0)
    assert found["again"] != 0
    with pytest.raises(UserError, match="--dtype is for the built-in"):
        export(tmp_path / "run", tmp_path / "half", "--dtype", "float16")


def test_only_a_few_tensors_are_in_memory_at_once(tmp_path):
    config = AutoConfig.from_pretrained(tiny.REFERENCE / "llama", hidden_size=256, intermediate_size=1024)
    checkpoint = train(tmp_path, AutoModelForCausalLM.from_config(config), tiny.rows(), data_collator=tiny.pad)
    tracemalloc.start()
    export(checkpoint, tmp_path / "b")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "b/model.safetensors").stat().st_size / 2


def test_a_failure_names_its_cause_and_leaves_nothing(finished, tmp_path):
    shutil.copytree(finished / "checkpoint-2", tmp_path / "damaged")
    file = tmp_path / "damaged/weights-00000.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + b"ruin")
    (tmp_path / "empty").mkdir()
    for words, message in {
        (tmp_path / "damaged", tmp_path / "out"): file.name,
        (tmp_path / "missing", tmp_path / "out"): "no folder",
        (tmp_path / "empty", tmp_path / "out"): "holds no",
        (finished, tmp_path / "damaged"): "not an empty folder",
        (finished, file / "out"): "failed",
        (finished, tmp_path / "out", "--base", finished): "--base is for an adapter",
    }.items():
        with pytest.raises(UserError, match=message):
            export(*words)
        assert sorted(os.listdir(tmp_path)) == ["damaged", "empty"]
