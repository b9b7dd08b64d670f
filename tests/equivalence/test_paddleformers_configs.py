"""PaddleFormers' official configs train a tiny model of their family, alone and at their own degrees."""

import json
import math
import shutil
from pathlib import Path

import pytest
import yaml

from paddletrainer import cli
from tests.equivalence.ranks import run_ranks
from tests.formers_runs import formers_workspace, places, train
from tests.toy_text import write_rows
from tests.tuning_runs import flags, history

pytestmark = pytest.mark.sweep

SHARED = Path(__file__).parents[3] / "shared/paddleformers"
FILES = {file.stem: file for file in sorted(SHARED.glob("configs/*.yaml"))}
CONFIGS = {name: yaml.safe_load(file.read_text(encoding="utf-8")) for name, file in FILES.items()}
DEGREES = [f"{axis}_parallel_size" for axis in ("tensor_model", "pipeline_model", "sharding", "expert_model")]
FAMILIES = {"Qwen3": "qwen3", "21B-A3B": "ernie4_5_moe", "ERNIE": "ernie4_5", "DeepSeek": "deepseek_v3"}


def ranks_of(config):
    tensor, pipeline, sharding, expert = (config.get(name, 1) for name in DEGREES)
    return math.lcm(tensor * sharding, expert) * pipeline


def family_of(config):
    return next(family for mark, family in FAMILIES.items() if mark in config["model_name_or_path"])


def cases():
    """The examples of expert parallel name a dense model, so they also get one with experts."""
    for name, config in sorted(CONFIGS.items(), key=lambda item: ranks_of(item[1])):
        if "stage" in config:
            yield name, family_of(config)
            if family_of(config) == "qwen3" and config.get("use_expert_parallel"):
                yield name, "qwen3_moe"


def pointed_at(folder, name, family):
    """The flags that give a config its model and data. The tokenizer has no template, and must get one."""
    config = CONFIGS[name]
    formers_workspace(folder, family, template=None)
    paths = places(folder, config["stage"])
    if config["stage"] != "PT":
        sample = f"{config['stage'].lower()}-{'function-call-' * ('function' in name)}train.jsonl"
        shutil.copy(SHARED / "data" / sample, paths["train_dataset_path"])
        if "function" not in name:  # Each character of the samples would be the toy tokenizer's unknown token.
            rows = paths["train_dataset_path"].read_text(encoding="utf-8").splitlines()
            write_rows(paths["train_dataset_path"], [romanized(json.loads(row)) for row in rows])
    # Only a machine with that card could honour a `device`.
    return paths | {"logging_dir": folder / "logs", "max_steps": 2} | ({"device": "cpu"} if "device" in config else {})


def romanized(value):
    if isinstance(value, dict):
        return {key: romanized(item) for key, item in value.items()}
    if isinstance(value, list):
        return [romanized(item) for item in value]
    return "".join(chr(97 + ord(letter) % 26) for letter in value) if isinstance(value, str) else value


@pytest.mark.parametrize(("name", "family"), list(cases()))
def test_a_config_trains_two_updates_alone_and_the_same_at_its_degrees(tmp_path, name, family):
    config, settings = CONFIGS[name], pointed_at(tmp_path, name, family)
    ranks = ranks_of(config)
    replicas = ranks // math.prod(config.get(degree, 1) for degree in DEGREES[:2]) if ranks <= 8 else 1
    same_batch = {"gradient_accumulation_steps": config["gradient_accumulation_steps"] * replicas}
    train(FILES[name], **settings, **dict.fromkeys(DEGREES, 1), **same_batch)
    losses = history(tmp_path / "out", "loss")
    assert len(losses) == 2
    assert all(map(math.isfinite, losses))
    if 1 < ranks <= 8:
        run_ranks(ranks, train, FILES[name], **settings | {"output_dir": tmp_path / "parallel"})
        for key in ("loss", "grad_norm"):
            assert history(tmp_path / "parallel", key) == pytest.approx(history(tmp_path / "out", key), rel=1e-4)


@pytest.mark.parametrize("name", [name for name, config in CONFIGS.items() if "stage" not in config])
def test_a_config_for_export_merges_an_adapter(tmp_path, name):
    settings = pointed_at(tmp_path, "metax-ERNIE-4.5-0.3B-sft-lora", family_of(CONFIGS[name]))
    train(FILES["metax-ERNIE-4.5-0.3B-sft-lora"], **settings)
    paths = {key: settings[key] for key in ("model_name_or_path", "output_dir")}
    assert cli.main(["export", str(FILES[name]), *flags(paths)]) == 0
    assert (tmp_path / "out/export/model.safetensors").exists()
