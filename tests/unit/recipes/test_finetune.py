import json
import math
import os
import shutil
import signal

import numpy as np
import pytest
from safetensors.numpy import load_file

from llm import demo
from paddletrainer import Trainer, cli
from paddletrainer.models import AutoModelForCausalLM, AutoTokenizer
from tests.toy_text import TEMPLATE, chat, write_rows
from tests.tuning_runs import REFERENCE, ROWS, command, flags, history, paths, results, run, workspace

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(tmp_path):
    return workspace(tmp_path)


def weights(output, name="model.safetensors"):
    return load_file(output / name)


def assert_same(one, other):
    assert one.keys() == other.keys()
    for name in one:
        np.testing.assert_array_equal(one[name], other[name], err_msg=name)


@pytest.mark.parametrize("unshifted", [False, True])
def test_tokenized_rows_give_the_reference_run_without_a_tokenizer(tmp_path, unshifted):
    expected = json.loads((REFERENCE / "llama" / "training.json").read_text())
    rows = [json.loads(line) for line in (REFERENCE / "llama" / "rows.jsonl").read_text().splitlines()]
    if unshifted:
        rows = [{"input_ids": row["input_ids"] + row["labels"][-1:], "labels": [-100, *row["labels"]]} for row in rows]
    write_rows(tmp_path / "rows" / "train.json", rows)
    settings = {"model_name_or_path": REFERENCE / "llama", "gradient_accumulation_steps": 2, "lazy": True}
    output = run("finetune", tmp_path, **settings, **expected["arguments"])
    for key in ("loss", "grad_norm", "learning_rate"):
        assert history(output, key) == pytest.approx([step[key] for step in expected["steps"]], rel=1e-4)


def test_the_results_are_those_of_the_saved_model(folder):
    shutil.copy(folder / "rows" / "dev.json", folder / "rows" / "test.json")
    output = run("finetune", folder, do_eval=True, do_predict=True, max_steps=6)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(output), AutoTokenizer.from_pretrained(output)
    losses, hits = [], []
    for row in ROWS[8:]:
        answer = tokenizer.encode(row["tgt"] + "</s>", add_special_tokens=False)
        logits = model(np.array([tokenizer.encode(row["src"] + row["tgt"])]))[0].numpy()[0, -len(answer) :]
        losses += list(np.log(np.exp(logits).sum(axis=1)) - logits[range(len(answer)), answer])
        hits += list(logits.argmax(axis=1) == answer)
    found = results(output)
    assert [found["eval_loss"], found["test_loss"]] == pytest.approx([np.mean(losses)] * 2, rel=1e-5)
    assert found["eval_accuracy"] == pytest.approx(np.mean(hits))
    assert found["eval_ppl"] == pytest.approx(math.exp(found["eval_loss"]))
    assert history(output, "ppl") == pytest.approx(np.exp(history(output, "loss")))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_packing_changes_no_loss(tmp_path, family):
    folder = workspace(tmp_path, family, TEMPLATE)
    whole = {"do_eval": True, "per_device_train_batch_size": 8, "max_length": 200}
    plain, packed = run("finetune", folder, "plain", **whole), run("finetune", folder, zero_padding=True, **whole)
    for key in ("loss", "grad_norm", "eval_loss"):
        assert history(packed, key) == pytest.approx(history(plain, key), rel=1e-5)


def test_another_tokenizer_and_template_are_used_and_saved(folder, caplog):
    (folder / "template.jinja").write_text(TEMPLATE)
    write_rows(folder / "rows" / "train.json", [{"messages": chat("Q", "A")}])
    sources = {"model_name_or_path": REFERENCE / "llama", "tokenizer_name_or_path": folder / "model"}
    output = run("finetune", folder, chat_template=folder / "template.jinja", **sources)
    assert "<|assistant|>⟦A<|end|>⟧" in caplog.text
    assert AutoTokenizer.from_pretrained(output).chat_template == TEMPLATE
    run(
        "finetune",
        folder,
        "plain",
        model_name_or_path=output,
        chat_template="none",
        train_dataset_path=folder / "rows/dev.json",
    )
    assert "<s>ibis?⟦IB</s>⟧" in caplog.text


def test_lora_saves_an_adapter_that_a_later_run_takes_up(folder):
    first = run("finetune", folder, "first", lora=True, lora_rank=4, rslora=True, do_eval=True)
    settings = json.loads((first / "adapter_config.json").read_text())
    assert (settings["r"], settings["lora_alpha"], settings["use_rslora"]) == (4, 4, True)
    assert not (first / "model.safetensors").exists()
    only_evaluate = {"do_train": False, "do_eval": True}
    for source in ({"lora": True, "lora_path": first}, {"model_name_or_path": first}):
        again = run("finetune", folder, **only_evaluate, **source)
        assert results(again)["eval_loss"] == pytest.approx(results(first)["eval_loss"], rel=1e-6)


@pytest.mark.parametrize(
    ("recipe", "lora", "file"),
    [
        ("finetune", False, "model.safetensors"),
        ("finetune", True, "adapter_model.safetensors"),
        ("dpo", False, "model.safetensors"),
        ("dpo", True, "adapter_model.safetensors"),
    ],
)
def test_after_preemption_the_same_command_ends_as_an_uninterrupted_run(tmp_path, monkeypatch, recipe, lora, file):
    folder = workspace(tmp_path, "gpt2")
    settings = {"lora": lora, "max_steps": 5, "per_device_train_batch_size": 3, "zero_padding": False, "do_eval": True}
    settings |= {"hidden_dropout_prob": 0.1} if recipe == "finetune" else {}
    whole = run(recipe, folder, "whole", **settings)
    log = Trainer.log

    def log_and_preempt(trainer, logs, **keywords):
        log(trainer, logs, **keywords)
        if trainer.state.global_step == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(Trainer, "log", log_and_preempt)
        run(recipe, folder, **settings)
    assert not (folder / "out" / file).exists()
    resumed = run(recipe, folder, **settings)
    assert_same(weights(resumed, file), weights(whole, file))
    assert history(resumed, "loss") == history(whole, "loss")
    assert results(resumed)["eval_loss"] == results(whole)["eval_loss"]


def test_a_checkpoint_is_passed_over_on_request_or_evaluated_by_name(folder):
    first = run("finetune", folder, save_strategy="steps", save_steps=2, do_eval=True)
    checkpoint = {"resume_from_checkpoint": first / "checkpoint-2", "do_train": False, "do_eval": True}
    assert results(run("finetune", folder, "scored", **checkpoint))["eval_loss"] == results(first)["eval_loss"]
    afresh = run("finetune", folder, overwrite_output_dir=True, learning_rate=1e-5)
    assert history(afresh, "learning_rate")[0] == 1e-5


@pytest.mark.parametrize("lora", [False, True])
def test_a_model_and_an_adapter_never_share_output_dir(folder, capsys, lora):
    run("finetune", folder, lora=not lora)
    assert cli.main(command("finetune", folder, lora=lora)) == 1
    assert "set overwrite_output_dir" in capsys.readouterr().err
    output = run("finetune", folder, lora=lora, overwrite_output_dir=True, do_eval=True)
    assert [file.name for file in output.glob("*.safetensors")] == ["adapter_" * lora + "model.safetensors"]
    loaded = run("finetune", folder, "scored", model_name_or_path=output, do_train=False, do_eval=True)
    assert results(loaded)["eval_loss"] == pytest.approx(results(output)["eval_loss"], rel=1e-6)


def test_an_adapters_base_is_not_overwritten(folder, capsys):
    adapter = run("finetune", folder, lora=True)
    assert cli.main(command("finetune", folder, "model", model_name_or_path=adapter, overwrite_output_dir=True)) == 1
    assert "the model's own folder" in capsys.readouterr().err


def test_a_benchmark_trial_starts_from_random_weights_and_saves_no_model(folder):
    (folder / "model" / "model.safetensors").unlink()
    output = run("finetune", folder, autotuner_benchmark=True, do_eval=True, save_strategy="steps", save_steps=1)
    assert len(history(output, "train_tokens_per_second")) == 5 + 1
    assert not [*output.glob("*.safetensors"), *output.glob("checkpoint-*"), *history(output, "eval_loss")]


def test_the_demo_shows_the_loss_and_an_answer_before_and_after(folder, capsys):
    places = {name: place for name, place in paths("finetune", folder).items() if name != "dataset_name_or_path"}
    demo.demo(flags(places | {"max_steps": 2, "learning_rate": 1e-2, "warmup_steps": 0}))
    shown = capsys.readouterr().out
    before, after = (float(line.split()[-1]) for line in shown.splitlines() if "evaluation loss" in line)
    assert after < before
    assert shown.count("answer:") == 2


def edit_config(folder, **settings):
    file = folder / "model" / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


BAD_INPUT = {
    "Did you mean --max_length?": {"max_lenght": 9},
    "learning_rate is": {"learning_rate": "fast"},
    "weight_quantize_algo is": {"weight_quantize_algo": "nf4"},
    "vera is": {"vera": True},
    "nothing to do": {"do_train": False},
    "lora is false": {"lora_path": "adapter"},
    "adapter_config.json": {"lora": True, "lora_path": "model"},
    "--tokenizer_name_or_path": {"tokenizer_name_or_path": "./nowhere"},
    "chat_template is": {"chat_template": "nowhere"},
    "report_to": {"report_to": "abacus"},
    "the model's own folder": {"output_dir": "model"},
    "dev.json is a file": {"output_dir": "rows/dev.json/out"},
    "or its adapter's": {"lora": True, "lora_path": "out"},
    "resume_from_checkpoint is 'nowhere'": {"resume_from_checkpoint": "nowhere"},
    "max_length (3)": {"max_length": 3},
    "dev.json does not exist": lambda folder: (folder / "rows" / "dev.json").unlink(),
    "dev.json, line 2: the row has no 'tgt'": lambda folder: write_rows(
        folder / "rows/dev.json", [ROWS[0], {"src": "Q"}]
    ),
    "train.json, line 1: the row is not valid JSON": lambda folder: (folder / "rows" / "train.json").write_text(
        "{'a'}"
    ),
    "has no tokenizer.json": lambda folder: (folder / "model" / "tokenizer.json").unlink(),
    "sets eos_token to 2": lambda folder: write_rows(folder / "model/tokenizer_config.json", [{"eos_token": 2}]),
    "mamba": lambda folder: edit_config(folder, model_type="mamba"),
}


@pytest.mark.parametrize("message", BAD_INPUT)
def test_bad_input_is_found_before_the_model_loads_and_overwrites_nothing(folder, monkeypatch, capsys, message):
    monkeypatch.chdir(folder)
    (folder / "model" / "model.safetensors").write_text("Loading this would give another error.")
    earlier = write_rows(folder / "out" / "all_results.json", [{}])
    fault = BAD_INPUT[message]
    if callable(fault):
        fault(folder)
    settings = {} if callable(fault) else fault
    assert cli.main(command("finetune", folder, **{"do_eval": "do_train" not in settings, **settings})) == 1
    error = capsys.readouterr().err
    assert message in error
    assert error.count("error:") == 1
    assert [*earlier.parent.iterdir(), earlier.read_text()] == [earlier, "{}\n"]
