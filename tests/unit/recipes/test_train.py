"""`paddletrainer train`: how a config of PaddleFormers becomes a recipe's run."""

import json
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file

from paddletrainer import cli
from paddletrainer.arguments import TrainingArguments, collecting, planning
from paddletrainer.errors import UserError
from paddletrainer.recipes.arguments import RowArguments
from paddletrainer.recipes.train import build_recipe
from tests.formers_runs import formers_workspace, train, write_config
from tests.tuning_runs import history, run
from tests.unit.recipes.pretraining import write_corpus

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return formers_workspace(tmp_path_factory.mktemp("train"))


def planned(folder, *flags, processes=1, **keys):
    with planning(processes):
        return build_recipe([write_config(folder, **keys), *flags])


def settings_of(recipe):
    return {name: value for group in recipe.parsed for name, value in group.to_dict().items()}


@pytest.mark.parametrize(
    ("keys", "name", "length"),
    [
        ({"stage": None}, "finetune", "max_length"),
        ({"stage": "sft"}, "finetune", "max_length"),
        ({"stage": "DPO"}, "dpo", "max_seq_len"),
        ({"stage": "PT"}, "pretrain_text", "max_seq_length"),
        ({"stage": "PT", "dataset_type": "pretrain", "input_dir": "1.0 a"}, "pretrain", "max_seq_length"),
    ],
)
def test_each_stage_runs_its_recipe_with_the_defaults_of_paddleformers(folder, keys, name, length):
    recipe = planned(folder, max_seq_len=None, **keys)
    found = settings_of(recipe)
    assert (recipe.name, found[length], recipe.start.loads_weights) == (name, 4096, True)
    expected = {"lora": True, "bf16": True, "learning_rate": 5e-5, "min_lr": 0, "router_aux_loss_coef": 0}
    assert {key: found[key] for key in expected} == expected
    assert (found.get("zero_padding", False), found.get("greedy_zero_padding", True)) == (False, True)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"fine_tuning": "full"}, {"lora": False}),
        ({"fine_tuning": "LoRA"}, {"lora": True}),
        ({"lora": "false"}, {"lora": False}),
        ({"bf16": "false"}, {"bf16": False, "amp_master_grad": False}),
        ({"fp16": "true"}, {"bf16": False, "fp16": True, "amp_master_grad": True}),
        ({"compute_type": "float32"}, {"bf16": False}),
        ({"compute_type": "wint8"}, {"bf16": True, "weight_quantize_algo": "weight_only_int8"}),
        ({"max_seq_len": 8192}, {"max_length": 8192, "src_length": 8192}),
        ({"recompute_granularity": "full"}, {"recompute": True}),
        ({"recompute_granularity": "selective"}, {"recompute": True, "recompute_granularity": "core_attn"}),
        ({"recompute_granularity": "null", "recompute_num_layers": "null"}, {"recompute": False}),
        ({"recompute_method": "uniform"}, {"recompute": False}),
        ({"recompute": "true"}, {"recompute": True, "recompute_granularity": "full"}),
        ({"do_eval": "false", "evaluation_strategy": "steps"}, {"do_eval": False, "evaluation_strategy": "no"}),
        ({"evaluation_strategy": "no"}, {"do_eval": False, "save_strategy": "no"}),
        ({"do_eval": "true", "evaluation_strategy": "no"}, {"do_eval": True, "evaluation_strategy": "no"}),
        ({"eval_iters": 10}, {"max_evaluate_steps": 10}),
        ({"global_batch_size": 6}, {"gradient_accumulation_steps": 3}),
        ({"token_balance_loss": "false"}, {"loss_weighting": "batches"}),
        ({"from_scratch": 1}, {"continue_training": False}),
        ({"moe_router_bias_update_rate": 0.001}, {"router_bias_update_rate": 0.001}),
        ({"moe_router_bias_update_rate": 0}, {"router_bias_update_rate": 0}),
        ({"packing": "true"}, {"binpacking": True}),
        ({"packing": "true", "greedy_intokens": "false"}, {"binpacking": False, "greedy_zero_padding": False}),
        ({"packing": "true", "stage": "DPO"}, {"binpacking": False, "greedy_zero_padding": True}),
        ({"use_template": "false"}, {"chat_template": "none"}),
        ({"template": "empty"}, {"chat_template": "none"}),
        ({"use_expert_parallel": "true", "expert_model_parallel_size": 4}, {"use_expert_parallel": False}),
        ({"logging_dir": "logs", "report_to": "none"}, {"report_to": []}),
    ],
    ids=str,
)
def test_a_key_becomes_the_settings_that_it_stands_for(folder, keys, expected):
    found = settings_of(planned(folder, **keys))
    assert {name: found[name] for name in expected} == expected


def test_a_flag_replaces_a_key_under_either_name(folder):
    recipe = planned(folder, "--max_length", "32", "--stage", "SFT", "--packing", stage="DPO")
    assert (recipe.name, recipe.row_length, recipe.settings(RowArguments).zero_padding) == ("finetune", 32, True)


def test_key_equals_value_replaces_a_key_as_in_paddleformers_unless_it_is_the_value_of_a_flag(folder):
    recipe = planned(folder, "stage=DPO", "--run_name", "lr=3", "max_seq_len=32", "--seed=5", "max_steps=7")
    assert (recipe.name, recipe.row_length, recipe.args.run_name, recipe.args.max_steps) == ("dpo", 32, "lr=3", 7)


def test_sharding_takes_the_ranks_that_remain_and_the_experts_keep_their_degree(tmp_path):
    degrees = {"tensor_model_parallel_size": 2, "expert_model_parallel_size": 4, "use_expert_parallel": "true"}
    layout = planned(formers_workspace(tmp_path, "qwen3_moe"), processes=8, **degrees).args.layout
    assert str(layout) == "sharding 4 (stage 1) x tensor 2 with expert parallel 4"


def test_nothing_is_ignored_or_replaced_silently(folder):
    keys = {"fine_tuning": "full", "lora": "true", "num_nextn_predict_layers": 1, "beta": 0.3}
    with collecting() as found:
        planned(folder, data_parallel_size=2, **keys)
    assert {"attn_impl", "beta", "save_checkpoint_format"} <= set(found.inert)
    for part in (
        "lora is false and not true, because fine_tuning is",
        "multi-token prediction is not trained",
        "data_parallel_size is 2, but",
    ):
        assert sum(part in warning for warning in found.warnings) == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"stage": "VL-SFT"}, "trains on images.*set stage to SFT"),
        ({"stage": "ernie_pretrain", "unheard_of": 1}, "a script of PaddleFormers.*stage set to PT"),
        ({"stage": None, "trainer_args": "{max_steps: 1}"}, "section trainer_args"),
        ({"stage": "RM"}, "one of SFT, DPO, PT"),
        ({"template": "qwen3_nothnik"}, "Did you mean qwen3_nothink"),
        ({"fine_tunning": "full"}, "Did you mean fine_tuning"),
        ({"using_fake_gate": "true"}, "using_fake_gate is true, which is not supported"),
        ({"lr_scheduler": "cosine"}, "Set lr_scheduler_type"),
        ({"stage": "DPO", "num_hidden_layers": 2}, "num_hidden_layers is 2.*config.json"),
        ({"stage": "DPO", "continue_training": "false"}, "DPO needs a trained model"),
        ({"global_batch_size": 5}, "read 2 rows at once"),
        ({"global_batch_size": 8, "gradient_accumulation_steps": 2}, "gradient_accumulation_steps=4, not 2"),
        ({"max_seq_len": "long", "eval_iters": "all", "bf16": "maybe"}, "3 problems"),
    ],
    ids=str,
)
def test_what_cannot_be_done_is_refused_with_its_reason(folder, keys, message):
    with pytest.raises(UserError, match=message):
        planned(folder, **keys)


def test_a_bare_no_that_another_yaml_reader_has_made_false_is_a_strategy():
    with planning(1):
        assert TrainingArguments("o", **yaml.safe_load("save_strategy: no")).save_strategy.value == "no"


def test_check_and_schema_take_the_same_files(folder, capsys):
    config = write_config(folder, "DPO", fine_tuning="LoRA", pipeline_model_parallel_size=2, device="xpu")
    assert cli.main(["check", "train", config, "--nproc", "4", "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["layout"], summary["global_batch"]) == ("sharding 2 (stage 1) x pipeline 2", 4)
    assert cli.main(["schema", "train"]) == 0
    validator = jsonschema.Draft7Validator(json.loads(capsys.readouterr().out))
    for file in (config, ROOT / "llm/config/paddleformers_laptop.yaml"):
        validator.validate(yaml.safe_load(Path(file).read_text()))
    assert not validator.is_valid({"stage": "VL-SFT"})


@pytest.mark.slow
def test_sft_is_the_run_of_finetune_and_export_merges_its_adapter(folder, capsys):
    config = write_config(folder, learning_rate=3e-3, template="qwen3", compute_type="float32")
    train(config)
    assert capsys.readouterr().err.count("The tokenizer's own chat template is used") == 1
    ours = {"lora": True, "per_device_train_batch_size": 2, "train_dataset_path": folder / "sft.jsonl"}
    assert history(folder / "out", "loss") == history(run("finetune", folder, "ours", **ours), "loss")

    (folder / "export.yaml").write_text("fine_tuning: LoRA\nmodel_name_or_path: gone\noutput_dir: gone\ndevice: xpu\n")
    paths = [f"output_dir={folder / 'out'}", "--model_name_or_path", str(folder / "model")]
    assert cli.main(["export", str(folder / "export.yaml"), *paths]) == 0
    assert cli.main(["export", config, str(folder / "elsewhere")]) == 0
    assert cli.main(["export", str(folder / "out"), str(folder / "usual")]) == 0
    expected = load_file(folder / "usual/model.safetensors")
    for exported in ("out/export", "elsewhere"):
        np.testing.assert_equal(load_file(folder / exported / "model.safetensors"), expected)
    assert cli.main(["export", config, "--output_dri", "x"]) == 1
    assert "Did you mean --output_dir" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["DPO", "PT", "tokens"])
def test_the_other_stages_train_and_evaluate(folder, kind):
    tokens = {"stage": "PT", "dataset_type": "pretrain", "input_dir": folder / "data", "split": '"9,1"'}
    keys = tokens if kind == "tokens" else {"stage": kind, "packing": "true"}
    write_corpus(folder)
    train(write_config(folder, output=kind, do_eval="true", eval_steps=2, **keys))
    assert len(history(folder / kind, "loss")) == 2
    assert np.isfinite(history(folder / kind, "eval_loss")).all()
    assert (folder / kind / "adapter_model.safetensors").exists()


@pytest.mark.simulator
def test_one_process_beside_idle_cards_is_told_how_to_use_them(folder, capsys):
    train(write_config(folder, output="cards"))
    assert "launch --nproc 16 -m paddletrainer train" in capsys.readouterr().err
