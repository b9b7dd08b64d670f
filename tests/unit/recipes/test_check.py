import json
import subprocess
import sys

import pytest

from paddletrainer import cli
from paddletrainer.data.tokenizer.training import train_characters
from paddletrainer.engine.sharding import stage3
from paddletrainer.models import AutoModelForCausalLM, LoRAConfig, lora
from paddletrainer.recipes import finetune
from paddletrainer.recipes.check import main, rows, weights
from tests import tuning_runs
from tests.conftest import ROOT
from tests.unit.models.tiny import REFERENCE
from tests.unit.recipes.pretraining import as_flags, logged, write_corpus

LLAMA_8B, LLAMA_70B = (ROOT / f"llm/config/models/llama-3-{size}" for size in ("8b", "70b"))
PARAMETERS = {LLAMA_8B: 8_030_261_248, LLAMA_70B: 70_553_706_496}  # as Meta's checkpoints have them
GIB = 2**30


@pytest.fixture
def settings(tmp_path):
    write_corpus(tmp_path)
    (tmp_path / "train.json").write_bytes((REFERENCE / "llama/rows.jsonl").read_bytes())
    (tmp_path / "pairs.json").write_text('{"prompt": "abcd", "chosen": "abcdefgh", "rejected": "abcd"}\n' * 20)
    common = {"model_name_or_path": LLAMA_8B, "output_dir": tmp_path / "out", "do_train": True}
    return {
        "pretrain": common | {"input_dir": tmp_path / "data", "max_steps": 100, "per_device_train_batch_size": 1},
        "finetune": common | {"dataset_name_or_path": tmp_path},
        "dpo": common | {"train_dataset_path": tmp_path / "pairs.json"},
    }


@pytest.fixture
def check(settings, capsys):
    def summary(recipe, **changes):
        status = main([recipe, "--json", *as_flags(settings[recipe] | changes)])
        found = json.loads(capsys.readouterr().out)
        assert status == bool(found["problems"])
        return found

    return summary


@pytest.mark.parametrize("model", PARAMETERS, ids=["8b", "70b"])
@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, (4, 4, 8)),
        ({"bf16": True}, (4, 4, 8)),
        ({"bf16": True, "fp16_opt_level": "O2"}, (2, 2, 12)),
        ({"bf16": True, "fp16_opt_level": "O2", "device": "cpu"}, (4, 4, 8)),
        ({"fp16": True, "fp16_opt_level": "O2", "amp_master_grad": True, "sharding": "stage1"}, (2, 4, 12 / 8)),
        ({"sharding": "stage2", "sharding_parallel_degree": 4}, (4, 4 / 4, 8 / 4)),
        ({"sharding": "stage3", "tensor_parallel_degree": 2}, (4 / 8, 4 / 8, 8 / 8)),
        ({"pipeline_parallel_degree": 2, "tensor_parallel_degree": 4}, (4 / 8, 4 / 8, 8 / 8)),
    ],
)
def test_bytes_per_parameter(check, model, changes, expected):
    found = check("pretrain", model_name_or_path=model, nproc=8, **changes)
    assert (found["parameters"], found["problems"]) == (PARAMETERS[model], [])
    sizes = [found["memory"][name] / PARAMETERS[model] for name in ("weights", "gradients", "optimizer")]
    assert sizes == pytest.approx(expected, rel=0.02)


def test_lora_trains_only_its_adapters(check):
    adapters = 32 * 8 * (2 * (4096 + 4096) + 2 * (4096 + 1024) + 3 * (4096 + 14336))
    found = check("finetune", lora=True)["memory"]
    assert [found[name] // 4 for name in ("weights", "gradients", "optimizer")] == [
        PARAMETERS[LLAMA_8B] + adapters,
        adapters,
        2 * adapters,
    ]


def test_an_adapter_that_is_named_as_the_model_counts_as_lora_of_its_own_rank(check, tmp_path):
    base, folder = REFERENCE / "llama", tmp_path / "adapter"
    lora.attach(AutoModelForCausalLM.from_pretrained(base), LoRAConfig(r=2)).save_pretrained(folder)
    expected = check("finetune", model_name_or_path=base, lora=True, lora_rank=2)["memory"]
    assert check("finetune", model_name_or_path=folder)["memory"] == expected
    assert check("finetune", model_name_or_path=folder, lora=True)["memory"] == expected
    assert check("finetune", model_name_or_path=base, lora=True, lora_path=folder)["memory"] == expected
    from_scratch = check("finetune", model_name_or_path=folder, continue_training=False)["memory"]
    assert from_scratch["gradients"] == from_scratch["weights"]


def test_a_job_that_only_evaluates_is_not_held_to_the_memory_of_training(check, tmp_path):
    only_evaluation = {"do_train": False, "do_eval": True, "dev_dataset_path": tmp_path / "train.json"}
    found = check("finetune", device_memory="80GB", **only_evaluation)
    assert (found["problems"], found["memory"], found["steps"], found["steps_are_estimated"]) == ([], None, 0, False)


def test_what_stage_3_leaves_whole_follows_the_engine():
    assert weights.LARGEST_UNSLICED == stage3.LARGEST_UNSLICED


@pytest.mark.slow
def test_each_listed_layout_is_valid_fits_and_keeps_the_global_batch(check):
    job = {"nproc": 8, "device_memory": "80GB", "bf16": True, "fp16_opt_level": "O2", "max_seq_length": 8192}
    found = check("pretrain", gradient_accumulation_steps=2, virtual_pp_degree=1, **job)
    assert "Take one of the layouts that fit" in found["problems"][0]
    assert len(found["layouts"]) > 10 and "data 8" not in [option["layout"] for option in found["layouts"]]
    for option in found["layouts"]:
        again = check("pretrain", **job, **option["settings"])
        assert (again["problems"], again["layout"], again["global_batch"]) == ([], option["layout"], 16)
        assert again["memory"] == option["memory"] and again["memory"]["total"] <= 80 * GIB
    too_few = check("pretrain", model_name_or_path=LLAMA_70B, **job)
    assert too_few["layouts"] == [] and "No layout fits" in too_few["problems"][0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes", [{"num_train_epochs": 1.5}, {"dataloader_drop_last": True}, {"zero_padding": True, "max_length": 64}]
)
def test_the_steps_are_those_of_the_run(check, settings, tmp_path, changes):
    changes |= {"model_name_or_path": REFERENCE / "llama", "per_device_train_batch_size": 10, "logging_steps": 1}
    changes |= {"data_cache": tmp_path / "cache"}
    found = check("finetune", **changes)
    assert not (tmp_path / "out").exists() and not (tmp_path / "cache").exists()
    finetune.main(as_flags(settings["finetune"] | changes))
    assert (found["steps"], found["steps_are_estimated"]) == (len(logged(tmp_path / "out", "loss")), False)


def test_all_problems_are_listed_at_once(check, tmp_path):
    (tmp_path / "train.json").write_text('{"src": "a", "tgt": "b"}\n{"src": "a"}\n{"src": 1, "tgt": "b"}\n{"src"')
    found = check(
        "finetune",
        nproc=3,
        tensor_parallel_degree=3,
        learning_rat=1,
        warmup_steps="many",
        weight_quantize_algo="nf4",
        report_to="nowhere",
        do_eval=True,
        use_flash_attention=True,
    )
    causes = ["learning_rat", "warmup_steps", "weight_quantize_algo", "nowhere", "32 attention heads"]
    causes += ["line 2", "line 3", "line 4", "dev.json"]
    assert [sum(cause in problem for problem in found["problems"]) for cause in causes] == [1] * len(causes)
    assert len(found["problems"]) == len(causes)
    assert (found["inert"], found["memory"]) == (["use_flash_attention"], None)


@pytest.mark.parametrize(("recipe", "key"), [("pretrain", "input_dir"), ("dpo", "train_dataset_path")])
def test_the_data_is_looked_at_though_the_model_and_the_layout_fail(check, recipe, key):
    found = check(recipe, model_name_or_path="/no/model", pipeline_parallel_degree=2, **{key: "/no/data"})
    assert len(found["problems"]) == 3 and "/no/model" in found["problems"][1] and "/no/data" in found["problems"][2]
    assert found["layout"] is found["model"] is None


@pytest.mark.parametrize("recipe", ["pretrain", "finetune", "dpo"])
def test_an_empty_command_lists_what_is_required(recipe, capsys):
    assert main([recipe]) == 1
    printed = capsys.readouterr().out
    assert "model_name_or_path is required" in printed and "<" not in printed


def test_text_is_measured_roughly_only_where_there_is_nothing_but_a_config(check, tmp_path):
    rough = check("dpo", zero_padding=False)
    assert (rough["problems"], rough["steps"], rough["steps_are_estimated"]) == ([], 3, True)
    assert "no tokenizer" in check("dpo", model_name_or_path=REFERENCE / "llama")["problems"][0]
    train_characters(["abcdefgh"]).save_pretrained(tmp_path / "tokenizer")
    exact = check("dpo", zero_padding=False, tokenizer_name_or_path=tmp_path / "tokenizer")
    assert "400 tokens (280 trained)" in exact["data"][0] and not exact["warnings"]


def test_the_length_that_is_assumed_without_rows_is_named(check, tmp_path):
    found = check("finetune", train_dataset_path=tmp_path / "missing.json", max_length=1234)
    assert found["problems"] and any("rows of 1,234 tokens" in warning for warning in found["warnings"])


def test_a_large_set_is_read_whole_but_tokenized_in_part(check, tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "TOKENIZED_AT_MOST", 100)
    found = check("finetune")
    assert found["data"][0].startswith("train: 64 rows; in the first ")
    assert (found["steps"], found["steps_are_estimated"]) == (8, True)
    assert "Memory is counted for rows of 2,048 tokens" in found["warnings"][-1]
    with (tmp_path / "train.json").open("a") as file:
        file.write('{"input_ids": [1]}')
    assert "line 65" in check("finetune")["problems"][0]


@pytest.mark.parametrize("flags", [["--nproc", "0"], ["--device_memory", "80"], ["--device_memory", "0GB"]])
def test_a_bad_flag_of_its_own_is_named(flags, capsys):
    with pytest.raises(SystemExit):
        main(["pretrain", *flags])
    assert flags[0] in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.slow
def test_the_command_prints_a_plan_without_paddle(settings):
    script = "import sys; sys.modules['paddle'] = None; from paddletrainer.cli import main; sys.exit(main())"
    changes = as_flags({"input_dir": settings["pretrain"]["input_dir"], "nproc": 8, "device_memory": "80GB"})
    command = ["check", "pretrain", "llm/config/pretrain_8gpu.json", "--tokenizer_name_or_path", "", *changes]
    printed = subprocess.check_output([sys.executable, "-c", script, *command], cwd=ROOT, text=True, timeout=60)
    expected = [
        "sharding 8 (stage 1)",
        "128 rows",
        "20,000",
        "activations",
        "fit in 80.00 GiB",
        "No problems",
    ]
    assert [text for text in expected if text not in printed] == []


def test_a_device_is_judged_by_its_name(tmp_path, capsys):
    check = ["check", *tuning_runs.command("finetune", tuning_runs.workspace(tmp_path), bf16=True)]
    assert cli.main([*check, "--device", "gcu"]) == 0
    assert "does not allow bfloat16 on gcu" in capsys.readouterr().out
    assert cli.main([*check, "--device", "npu:3", "--nproc", "2"]) == 1
    assert "cannot share one card" in capsys.readouterr().out
