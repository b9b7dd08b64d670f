"""`paddletrainer train` against PaddleFormers' own command, each on the same YAML file, model and rows."""

import csv
import json

import pytest

from paddletrainer.arguments import TrainingArguments
from paddletrainer.arguments.fields import describe
from paddletrainer.arguments.names import own_name
from paddletrainer.models import AutoConfig
from paddletrainer.recipes.train.keys import argument_classes
from paddletrainer.recipes.train.stages import RECIPES
from paddletrainer.recipes.train.templates import TEMPLATE_NAMES
from tests.compat.recording import ROOT, recording, run_peer
from tests.formers_runs import formers_workspace, train
from tests.toy_text import toy_tokenizer, write_rows
from tests.tuning_runs import WORDS, history, results

pytestmark = pytest.mark.peer

JOB = ROOT / "tests/compat/paddleformers_job.py"
# On a single turn this writes what PaddleFormers' ernie_nothink does, which ends the last reply with EOS.
TEMPLATE = (
    "<|begin_of_sentence|>{% for m in messages %}"
    "{{ 'User: ' ~ m.content ~ '\\n' if m.role == 'user' else 'Assistant: ' ~ m.content ~ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}Assistant: {% endif %}"
)
CONFIG = """
stage: SFT
fine_tuning: full
model_name_or_path: ./model
template: ernie_nothink
train_dataset_type: erniekit
train_dataset_path: ./sft.jsonl
train_dataset_prob: "1.0"
random_shuffle: false
max_seq_len: 96
do_train: true
per_device_train_batch_size: 2
max_steps: 6
warmup_steps: 1
learning_rate: 3.0e-3
weight_decay: 0.1
recompute_granularity: full
recompute_method: uniform
recompute_num_layers: 1
logging_steps: 1
save_strategy: "no"
device: cpu
compute_type: float32
amp_master_grad: false
_attn_implementation: eager
"""
PACKED = {"packing": "true", "max_seq_len": 160, "per_device_train_batch_size": 1}
SAME_ROOM = {"max_seq_len": 157}  # An example's last token is only a label, and takes no room here. A row has three.
# What each run changes in the file, and the flags that only we are given.
RUNS = {
    "sft": ({}, {}),
    "accumulated": (
        {"gradient_accumulation_steps": 2, "lr_scheduler_type": "cosine", "min_lr": 0.001},
        {"loss_weighting": "batches"},
    ),
    "pt": ({"stage": "PT", "train_dataset_path": "./text.jsonl", "packing": "false"}, {}),
    "packed": (PACKED | {"packing_interval": 10}, SAME_ROOM),
    "greedy": (PACKED | {"binpacking": "false"}, SAME_ROOM),
    **{name: ({"truncation_strategy": name, "max_seq_len": 53}, {}) for name in ("delete", "right", "left")},
}
SWEPT = ("greedy", "right", "accumulated")
LORA = {"fine_tuning": "lora", "lora_rank": 2, "learning_rate": 0.05, "do_eval": "true", "eval_steps": 6}
LORA |= {"eval_dataset_path": "./sft.jsonl", "per_device_eval_batch_size": 24, "evaluation_strategy": "steps"}


def write_run(folder, name, changes):
    if not (folder / "model").exists():
        file = formers_workspace(folder, "ernie4_5") / "model/config.json"
        config = json.loads(file.read_text())
        # PaddleFormers has no fused norm on a CPU, and reads the older spelling of RoPE's base.
        file.write_text(
            json.dumps(config | {"fuse_rms_norm": False, "rope_theta": config["rope_parameters"]["rope_theta"]})
        )
        toy_tokenizer(TEMPLATE, adds_bos=False).save_pretrained(file.parent)  # Its stage PT would leave BOS out.
        # Enough rows for one epoch, because the two order a second one differently.
        write_rows(folder / "sft.jsonl", [{"src": [f"{a} {b}?"], "tgt": [b.upper()]} for a in "ab" for b in WORDS])
    keys = dict(line.split(": ") for line in CONFIG.strip().splitlines()) | changes | {"output_dir": name}
    (folder / f"{name}.yaml").write_text("".join(f"{key}: {value}\n" for key, value in keys.items()))
    return f"{name}.yaml"


@recording("paddleformers", keep=["*.json", "sft/config.json", "lora/lora_config.json", "lora/peft_model*"])
def paddleformers_runs(python, folder):
    run_peer(python, JOB, "fields", folder / "keys.json")
    losses = {}
    for name, (changes, _) in [*RUNS.items(), ("lora", (LORA, {}))]:
        run_peer(python, JOB, "train", write_run(folder, name, changes), cwd=folder)
        losses[name] = json.loads((folder / name / "losses.json").read_text())
    (folder / "losses.json").write_text(json.dumps(losses, indent=1))


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.sweep] * (name in SWEPT)) for name in RUNS])
@pytest.mark.slow
def test_a_tiny_ernie_gets_its_losses(paddleformers_runs, tmp_path, monkeypatch, name):
    expected = json.loads((paddleformers_runs / "losses.json").read_text())[name]
    monkeypatch.chdir(tmp_path)
    train(write_run(tmp_path, name, RUNS[name][0]), data_cache="cache", **RUNS[name][1])
    assert len(expected) == 6
    assert history(tmp_path / name, "loss") == pytest.approx(expected, abs=1e-4)


def test_the_adapter_that_it_saved_has_its_loss_here(paddleformers_runs, tmp_path, monkeypatch):
    first, *_, evaluated = json.loads((paddleformers_runs / "losses.json").read_text())["lora"]
    monkeypatch.chdir(tmp_path)
    train(write_run(tmp_path, "lora", LORA), lora_path=paddleformers_runs / "lora", do_train=False, data_cache="cache")
    assert evaluated < first - 0.5
    assert results(tmp_path / "lora")["eval_loss"] == pytest.approx(evaluated, abs=1e-4)


def test_the_config_of_a_model_that_it_saved_is_read(paddleformers_runs):
    assert AutoConfig.from_pretrained(paddleformers_runs / "sft").model_type == "ernie4_5"


def unknown(keys, *classes):
    known = {name for each in classes for name in describe(each)}
    return [key for key in keys if not own_name(key, known)]


def test_all_its_fields_and_templates_are_declared(paddleformers_runs):
    theirs = json.loads((paddleformers_runs / "keys.json").read_text())
    assert unknown(theirs["TrainingArguments"], TrainingArguments) == []
    assert theirs["templates"] == sorted(TEMPLATE_NAMES)
    for recipe in RECIPES:
        assert unknown(theirs["train"], *argument_classes(recipe)) == [], recipe.name


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_key_of_its_official_configs_is_declared(shared, recipe):
    with open(shared / "paddleformers/keys.tsv", encoding="utf-8") as table:
        keys = [row["key"] for row in csv.DictReader(table, delimiter="\t")]
    # A config with one of these sections is refused before its keys are read.
    assert unknown(keys, *argument_classes(recipe)) == ["env", "model_args", "trainer_args"]
