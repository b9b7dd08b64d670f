"""The recipes' settings for LoRA's variants and for new tokens."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from paddletrainer import UserError, cli
from paddletrainer.models import AutoModelForCausalLM, AutoTokenizer
from paddletrainer.recipes.arguments import LoRAArguments, ModelArguments
from paddletrainer.recipes.new_tokens import NewTokens
from tests.toy_text import write_rows
from tests.tuning_runs import command, history, results, run, workspace
from tests.unit.models import tiny

# The tokenizer has 107 tokens and the model 128 rows, so these take the spare rows and need three more.
MANY = [f"<t{index}>" for index in range(24)]
ROWS = [{"src": "a<t0>?", "tgt": "<t23>b"}, {"src": "<t23>c", "tgt": "d<t0>"}] * 2


@pytest.fixture
def folder(tmp_path):
    write_rows(workspace(tmp_path) / "rows" / "train.json", ROWS)
    (tmp_path / "tokens.txt").write_text("\ufeff# ours\r\n" + " \r\n\r\n".join(MANY), encoding="utf-8")
    return tmp_path


def tables(output):
    model = AutoModelForCausalLM.from_pretrained(output)
    return model.model.embed_tokens.weight.numpy(), model.lm_head.weight.numpy()


@pytest.mark.parametrize("lora", [False, True])
def test_a_new_token_takes_a_spare_row_and_is_trained(folder, lora, caplog):
    output = run("finetune", folder, new_tokens="<t0>", additional_special_tokens="</s>", lora=lora, weight_decay=0)
    assert AutoTokenizer.from_pretrained(output).encode("<t0>", add_special_tokens=False) == [107]
    assert "<t0> (107)" in caplog.text and "has </s> already" in caplog.text
    for found, base in zip(tables(output), tables(folder / "model"), strict=True):
        assert found.shape == base.shape
        assert 1e-3 < np.abs(found[107] - base[:107].mean(axis=0)).max() < 1e-2


def test_an_adapter_with_a_larger_vocabulary_serves_every_command(folder, capsys, caplog):
    settings = {"new_special_tokens_path": folder / "tokens.txt", "lora": True, "do_eval": True}
    output = run("finetune", folder, target_modules="q_proj,v_proj", use_dora=True, lora_dropout=0.1, **settings)
    stored = json.loads((output / "adapter_config.json").read_text())
    assert (stored["target_modules"], stored["use_dora"], stored["lora_dropout"]) == (["q_proj", "v_proj"], True, 0.1)
    assert [len(table) for table in tables(output)] == [131, 131] and "are comments: # ours" in caplog.text

    assert cli.main(["export", str(output), str(folder / "merged")]) == 0
    adapted, merged = (AutoModelForCausalLM.from_pretrained(each) for each in (output, folder / "merged"))
    tiny.assert_close(tiny.logits(merged, [[1, 130, 107]]), tiny.logits(adapted, [[1, 130, 107]]), 1e-4)
    capsys.readouterr()
    for model in [output], [folder / "model", "--lora_path", output], [folder / "merged"]:
        assert cli.main(["generate", *map(str, model), "--prompt", "<t23>", "--max_new_tokens", "2", "--json"]) == 0
    assert len(set(capsys.readouterr().out.splitlines())) == 1

    again = run("finetune", folder, "again", lora_path=output, do_train=False, **settings)
    assert results(again)["eval_loss"] == pytest.approx(results(output)["eval_loss"])
    more = run("finetune", folder, "more", lora_path=output, new_tokens="<more>", modules_to_save="norm", **settings)
    assert [len(table) for table in tables(more)] == [132, 132] and "no effect: modules_to_save" in caplog.text


def test_the_reference_of_dpo_has_the_modules_of_the_base(folder, caplog):
    settings = {"lora": True, "modules_to_save": "norm", "new_tokens": "ye", "lora_dropout": 0.1, "do_eval": True}
    trained = run("dpo", folder, **settings)
    assert history(trained, "loss")[0] == pytest.approx(np.log(2)) and "turns off all dropout" in caplog.text
    # An adapter that is only evaluated is compared with its base.
    evaluated = run("dpo", folder, "evaluated", lora_path=trained, do_train=False, **settings)
    assert results(evaluated)["eval_loss"] == pytest.approx(results(trained)["eval_loss"])
    assert abs(results(trained)["eval_loss"] - np.log(2)) > 1e-3


def test_a_resume_that_would_freeze_a_saved_module_is_refused(folder, capsys):
    settings = {"lora": True, "save_strategy": "steps", "save_steps": 1}
    run("finetune", folder, max_steps=1, modules_to_save="norm", **settings)
    assert cli.main(command("finetune", folder, **settings)) == 1
    assert 'saved_modules was ["model.norm"] and is now []' in capsys.readouterr().err


def test_check_counts_what_the_run_trains(folder, capsys):
    settings = {"lora": True, "use_dora": True, "target_modules": r".*\.[01]{1,2}\..*(k|down)_proj"}
    settings |= {"modules_to_save": "norm", "new_special_tokens_path": folder / "tokens.txt"}
    assert cli.main(["check", *command("finetune", folder, **settings), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    stored = load_file(run("finetune", folder, max_steps=1, **settings) / "adapter_model.safetensors")
    trained = sum(array.size for array in stored.values())
    assert found["adapter_parameters"] == trained == 2 * (8 * (48 + 96) + 16 + 32) + 32 + 2 * 131 * 32
    assert found["memory"]["weights"] == 4 * (found["parameters"] + trained)
    assert found["memory"]["optimizer"] == 8 * trained


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("q_proj, v_proj", ["q_proj", "v_proj"]),
        (["q_proj", ".*up_proj.*"], ["q_proj", ".*up_proj.*"]),
        (r"layers\.\d{1,2}\..*", [r"layers\.\d{1,2}\..*"]),
        ("null", None),
    ],
)
def test_names_are_split_and_expressions_are_not(given, expected):
    assert LoRAArguments(lora=True, target_modules=given).target_modules == expected


def test_a_setting_that_matches_nothing_is_reported_before_the_weights_load(folder, capsys):
    (folder / "model" / "model.safetensors").unlink()
    assert cli.main(command("finetune", folder, lora=True, target_modules="q_proj,query")) != 0
    assert 'target_modules holds "query"' in capsys.readouterr().err


def test_settings_of_an_adapter_without_lora_are_pointed_out(caplog):
    LoRAArguments(use_dora=True, modules_to_save=["lm_head"])
    assert "have no effect: modules_to_save, use_dora" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokens.txt", None, "No such file"),
        ("tokens.txt", b"# none\n\n", "holds no token"),
        ("tokens.txt", "<工具>".encode("gb18030"), "not UTF-8"),
        ("tokens.txt", "<a>".encode("utf-16-le"), "plain UTF-8 text"),
        ("tokens.json", b'["<a>"]', "one token on each line"),
    ],
)
def test_a_file_of_tokens_that_cannot_be_used_is_named(tmp_path, name, content, message):
    if content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"new_special_tokens_path is .*{message}"):
        NewTokens.of(ModelArguments("model", new_special_tokens_path=str(tmp_path / name)))


def test_new_tokens_need_a_tokenizer():
    with pytest.raises(UserError, match="has no tokenizer"):
        NewTokens(plain=("<a>",)).new_ids(None, 128)
