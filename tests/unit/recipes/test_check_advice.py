import json
import pkgutil

import pytest

from paddletrainer import cli
from paddletrainer.data.tokenizer.training import train_characters
from paddletrainer.models import AutoModelForCausalLM, LoRAConfig, lora
from paddletrainer.recipes import CATALOG
from paddletrainer.recipes.recipe import SPEED_METRICS
from tests.unit.models.tiny import REFERENCE
from tests.unit.recipes.pretraining import as_flags
from tests.unit.recipes.test_check import LLAMA_8B, LLAMA_70B, PARAMETERS, check, settings  # noqa: F401

pytestmark = pytest.mark.slow

# ruff: noqa: F811

LONG = {"prompt": "a" * 6000, "chosen": "b" * 4000, "rejected": "c" * 4000}


@pytest.mark.parametrize(
    ("recipe", "job", "first"),
    [
        ("pretrain", {"nproc": 8, "device_memory": "24GB", "per_device_train_batch_size": 96}, "a smaller micro-batch"),
        ("pretrain", {"nproc": 2, "device_memory": "80GB", "max_seq_length": 32768}, "16-bit weights"),
        ("pretrain", {"nproc": 8, "device_memory": "40GB", "model_name_or_path": LLAMA_70B}, "more devices"),
        ("finetune", {"device_memory": "24GB"}, "16-bit weights"),
        ("dpo", {"device_memory": "40GB", "per_device_train_batch_size": 2}, "a smaller micro-batch"),
    ],
)
def test_each_remedy_fits_when_it_is_checked(check, tmp_path, recipe, job, first):
    (tmp_path / "pairs.json").write_text((json.dumps(LONG) + "\n") * 4)
    found = check(recipe, **job)
    assert found["layouts"] == [] and found["remedies"][0]["changes"][0] == first
    assert "It would fit with --" in found["problems"][0]
    for remedy in found["remedies"]:
        again = check(recipe, **job | remedy["settings"])
        assert (again["layout"], again["remedies"]) == (remedy["layout"], None)
        assert again["memory"]["total"] <= remedy["memory"]["total"] <= found["device_memory"]
        assert not any("A rank needs" in problem for problem in again["problems"])
        assert again["global_batch"] == found["global_batch"] or "more devices" in remedy["changes"]


def test_a_remedy_changes_no_more_than_it_must(check):
    job = {"nproc": 8, "device_memory": "24GB", "per_device_train_batch_size": 96}
    remedies = {remedy["changes"][0]: remedy["settings"] for remedy in check("pretrain", **job)["remedies"]}
    size = remedies["a smaller micro-batch"]["per_device_train_batch_size"]
    larger = next(each for each in range(size + 1, 97) if 96 % each == 0)
    assert check("pretrain", **job | {"per_device_train_batch_size": larger})["layouts"] == []
    assert check("pretrain", **job, max_seq_length=2 * remedies["shorter rows"]["max_seq_length"])["layouts"] == []


@pytest.mark.parametrize(
    ("size", "kind"), [("10GiB", "quantized weights"), ("80GiB", "an offloaded optimizer"), ("80GiB", "8-bit AdamW")]
)
def test_a_full_run_is_told_how_to_fit_on_its_one_card(check, size, kind):
    job = {"device_memory": size, "bf16": True, "fp16_opt_level": "O2", "amp_master_grad": True}
    job |= {"qlora_weight_blocksize": 32, "qlora_weight_double_quant": True}  # These have had no effect so far.
    job |= {"bf16": False, "fp16_opt_level": "O1"} if kind == "8-bit AdamW" else {}
    remedy = next(each for each in check("finetune", **job)["remedies"] if kind in each["changes"])
    again = check("finetune", **job | remedy["settings"])
    assert "nproc" not in remedy["settings"] and again["problems"] == []
    assert (again["memory"], again["host_memory"]) == (remedy["memory"], remedy["host_memory"])


def test_the_advice_for_an_adapter_that_is_named_as_the_model_is_accepted(check, tmp_path):
    model = lora.attach(AutoModelForCausalLM.from_pretrained(REFERENCE / "llama"), LoRAConfig(r=2))
    model.save_pretrained(tmp_path / "adapter")
    job = {"model_name_or_path": tmp_path / "adapter", "per_device_train_batch_size": 1, "recompute": True}
    job["device_memory"] = f"{check('finetune', **job)['memory']['total'] * 0.99 / 2**20:.6f}MiB"
    remedy = next(each for each in check("finetune", **job)["remedies"] if "quantized weights" in each["changes"])
    again = check("finetune", **job | remedy["settings"])
    assert again["problems"] == [] and again["memory"] == remedy["memory"]


def test_the_host_memory_of_offloading_is_counted(check, settings, capsys):
    job = {"bf16": True, "fp16_opt_level": "O2", "recompute": True, "max_seq_length": 2048}
    assert check("pretrain", **job)["host_memory"] == 0
    assert check("pretrain", **job, offload_optim=True, device="cpu")["host_memory"] == 0
    # AdamW has two moments and a master weight. The input of the last of the 32 layers stays on the device.
    assert check("pretrain", **job, offload_optim=True)["host_memory"] == 12 * PARAMETERS[LLAMA_8B]
    assert check("pretrain", **job, offload_recompute_inputs=True)["host_memory"] == 31 * 2048 * 4096 * 2
    cli.main(["check", "pretrain", *as_flags(settings["pretrain"] | job | {"offload_optim": True})])
    assert "on the host    89.75 GiB" in capsys.readouterr().out


def test_a_hopeless_job_is_told_so(check):
    found = check("pretrain", device_memory="10MB")
    assert found["remedies"] == [] and "Use a smaller model" in found["problems"][0]


def test_the_readers_warnings_are_part_of_the_report(check, tmp_path):
    (tmp_path / "train.json").rename(tmp_path / "train-00000-of-00002.json")
    assert any("missing 1 of 2 shards" in warning for warning in check("finetune")["warnings"])


@pytest.fixture
def evaluating(settings, tmp_path):
    train_characters(["abcdefgh"]).save_pretrained(tmp_path / "tokenizer")
    common = {"model_name_or_path": REFERENCE / "llama", "do_eval": True, "max_steps": 1, "eval_steps": 1}
    own = {
        "pretrain": {"max_seq_length": 8, "eval_iters": 1},
        "finetune": {"dev_dataset_path": tmp_path / "train.json"},
        "dpo": {"dev_dataset_path": tmp_path / "pairs.json", "tokenizer_name_or_path": tmp_path / "tokenizer"},
    }
    return {recipe: common | own[recipe] | {"data_cache": tmp_path / "cache"} for recipe in own}


@pytest.mark.parametrize(("recipe", "metric"), [("pretrain", "accuracy"), ("finetune", "eval_f1"), ("dpo", "ppl")])
def test_a_metric_that_no_evaluation_gives_is_refused_at_once(check, settings, evaluating, capsys, recipe, metric):
    changes = evaluating[recipe] | {"metric_for_best_model": metric}
    (problem,) = check(recipe, **changes)["problems"]
    assert f"{metric!r}, which no evaluation of {recipe} gives. Use one of: loss" in problem
    assert cli.main([recipe, *as_flags(settings[recipe] | changes)]) != 0
    assert problem in capsys.readouterr().err and not settings[recipe]["output_dir"].exists()
    unevaluated = check(recipe, **changes | {"do_eval": False})
    assert not unevaluated["problems"] and any(problem in warning for warning in unevaluated["warnings"])


@pytest.mark.parametrize("recipe", ["pretrain", "finetune", "dpo"])
def test_the_known_metrics_are_those_of_a_run(settings, evaluating, recipe):
    assert not cli.main([recipe, *as_flags(settings[recipe] | evaluating[recipe])])
    logs = json.loads((settings[recipe]["output_dir"] / "trainer_state.json").read_text())["log_history"]
    given = {name.removeprefix("eval_") for log in logs for name in log if name.startswith("eval_")}
    kind = pkgutil.resolve_name(CATALOG[recipe][0])
    assert given == {*kind(kind.parse(as_flags(settings[recipe] | evaluating[recipe]))).metrics, *SPEED_METRICS}
