"""The recipe for reward models, against TRL's RewardTrainer and through its commands."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import paddletrainer
from paddletrainer import UserError, cli
from paddletrainer.data.records import Record
from paddletrainer.data.tuning.counts import Counts
from paddletrainer.data.tuning.packing import Packing
from paddletrainer.data.tuning.reward import RewardEncoder
from paddletrainer.data.tuning.rows import MappedRows, StoredExamples
from paddletrainer.data.tuning.rows import write_rows as write_token_rows
from paddletrainer.models import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from paddletrainer.recipes.reward.loss import pad_reward_pairs
from tests.compat.recording import recording, run_peer
from tests.toy_text import EOS, TEMPLATE, chat, toy_tokenizer, write_rows
from tests.tuning_runs import PAIRS, WORDS, command, history, results, run, workspace
from tests.unit.models import tiny

TEXTS = [
    {"prompt": f"{word}?", "chosen": word.upper()[: 2 + index % 4], "rejected": "no" + "." * (index % 3)}
    for index, word in enumerate(WORDS)
]
CHATS = [
    {side: chat(row["prompt"], row[side]) for side in ("chosen", "rejected")} | {"margin": index % 3 * 0.75}
    for index, row in enumerate(TEXTS)
]
#: The plain job has no pad token, so EOS takes its place and is not the token that is scored.
JOBS = {
    "plain": {"rows": TEXTS, "settings": {}},
    "chat": {"rows": CHATS, "settings": {"center_rewards_coefficient": 0.1}},
}
SETTINGS = {"max_steps": 5, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "learning_rate": 1e-3}
SETTINGS |= {"lr_scheduler_type": "constant", "logging_steps": 1}
LOGS = ["loss", "grad_norm", "accuracy", "margin"]


def write_start(folder, name):
    model = AutoModelForSequenceClassification.from_pretrained(tiny.REFERENCE / "llama", num_labels=1)
    model.load_weights({"score.weight": np.random.default_rng(0).normal(0, 0.2, model.score.weight.shape)})
    model.save_pretrained(folder / "model")
    tokenizer = toy_tokenizer(TEMPLATE if name == "chat" else None)
    if name == "chat":
        tokenizer.add_special_tokens({"pad_token": "<unk>"})
    tokenizer.save_pretrained(folder / "model")
    write_rows(folder / "pairs" / "train.jsonl", JOBS[name]["rows"])
    return folder


@recording("transformers", keep=["answer.json"])
def trl_reward(python, folder):
    for name in JOBS:
        write_start(folder / name, name)
    (folder / "request.json").write_text(json.dumps({"jobs": JOBS, "settings": SETTINGS, "logs": LOGS}))
    run_peer(python, Path(__file__).with_name("ask_trl_reward.py"), folder)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return workspace(tmp_path_factory.mktemp("reward"), template=TEMPLATE)


def rewards(folder, pairs):
    """Score each side alone, as a user of the saved model would."""
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    sides = [[chat(pair["src"], answer) for answer in pair["response"]] for pair in pairs]
    return np.array(
        [[tiny.logits(model, [tokenizer.apply_chat_template(side)]).item() for side in pair] for pair in sides]
    )


@pytest.mark.peer
@pytest.mark.parametrize("name", JOBS)
def test_the_first_updates_are_those_of_trl(trl_reward, name, tmp_path):
    expected = json.loads((trl_reward / "answer.json").read_text())[name]
    settings = SETTINGS | JOBS[name]["settings"] | {"zero_padding": False, "dataloader_shuffle": False}
    output = run("reward", write_start(tmp_path, name), **settings)
    for key in LOGS:
        np.testing.assert_allclose(history(output, key), expected[key], atol=1e-4, rtol=1e-4 * (key == "grad_norm"))
    model = AutoModelForSequenceClassification.from_pretrained(output)
    tokenizer = AutoTokenizer.from_pretrained(output)
    assert model.config.pad_token_id == tokenizer.convert_tokens_to_ids(tokenizer.pad_token) == expected["pad_token_id"]
    tiny.assert_close([tiny.logits(model, [ids]).item() for ids in expected["ids"]], expected["rewards"], 1e-4)


@pytest.mark.parametrize("lora", [pytest.param(False, marks=pytest.mark.sweep), True])
@pytest.mark.slow
def test_a_run_on_packed_pairs_evaluates_resumes_and_exports(folder, lora, caplog):
    settings = {"lora": lora, "do_eval": True, "max_seq_len": 60, "per_device_train_batch_size": 1, "max_steps": 3}
    settings |= {"save_strategy": "steps", "save_steps": 2}
    output = run("reward", folder, f"whole-{lora}", **settings)
    assert "new head" in caplog.text and (f"num_labels=1 and pad_token_id={EOS}" in caplog.text) == lora
    assert cli.main(["export", str(output), str(folder / f"exported-{lora}")]) == 0
    for source in output, folder / f"exported-{lora}":
        chosen, rejected = rewards(source, PAIRS[8:]).T
        expected = {
            "loss": np.logaddexp(0, rejected - chosen),
            "accuracy": chosen > rejected,
            "margin": chosen - rejected,
        }
        for name, values in (expected | {"rewards/chosen": chosen, "rewards/rejected": rejected}).items():
            tiny.assert_close(results(output)[f"eval_{name}"], values.mean(), 1e-4)
    shutil.copytree(output / "checkpoint-2", folder / f"resumed-{lora}" / "checkpoint-2")
    caplog.clear()
    resumed = run("reward", folder, f"resumed-{lora}", **settings)
    np.testing.assert_array_equal(rewards(resumed, PAIRS[:1]), rewards(output, PAIRS[:1]))
    for key in ["model_name_or_path", "lora_path"][: 1 + lora]:
        again = run("reward", folder, f"{key}-{lora}", **settings | {key: output, "do_train": False})
        assert results(again)["eval_loss"] == results(output)["eval_loss"]
    assert "new head" not in caplog.text


@pytest.mark.parametrize("is_mixed", [False, True])
def test_each_margin_stays_with_its_pair(tmp_path, is_mixed):
    rows = [row | ({"margin": index / 4} if index % 5 > 2 else {}) for index, row in enumerate(TEXTS)]
    encoder = RewardEncoder(toy_tokenizer(), 60, 30)
    examples = [encoder.encode(Record(row, "pairs", 1)) for row in rows]
    assert not any(example.remarks.unused_fields for example in examples)
    order, counts = np.array([9, 3, 0, 1, 2, 5, 3, 8]) if is_mixed else np.arange(len(rows)), Counts()
    counts.tokens = sum(len(sample.labels) for example in examples for sample in example.samples)
    if is_mixed:
        StoredExamples(tmp_path, examples).write_rows(order, Packing(40), counts)
    else:
        write_token_rows(tmp_path, Packing(40).rows(examples), counts)
    packed = list(MappedRows(tmp_path))
    assert len(packed) < len(order)
    assert pad_reward_pairs(packed)["margins"].tolist() == [rows[index].get("margin", 0) for index in order]


@pytest.mark.parametrize("margin", ["wide", True, [1], float("inf"), 10**50])
def test_a_margin_that_is_no_number_is_refused(margin):
    with pytest.raises(UserError, match=r"'margin' is .* Give a number"):
        RewardEncoder(toy_tokenizer(), 60, 30).check(Record(TEXTS[0] | {"margin": margin}, "pairs", 1))


def test_the_commands_of_language_models_refuse_a_reward_model(folder, tmp_path, capsys):
    start = write_start(tmp_path, "plain") / "model"
    finetune = command("finetune", folder, "refused", model_name_or_path=start)
    dpo = command("dpo", folder, "refused", model_name_or_path=start)
    for words in finetune, ["check", *finetune], dpo, ["generate", str(start), "--prompt", "ant?"]:
        assert cli.main(words) == 1
        assert "is a classifier or a reward model" in "".join(capsys.readouterr())


def test_check_counts_the_head_of_a_reward_model(folder, capsys):
    found = {}
    for recipe in "dpo", "reward":
        assert cli.main(["check", *command(recipe, folder, "checked"), "--json"]) == 0
        found[recipe] = json.loads(capsys.readouterr().out)["parameters"]
    config = tiny.cached().config
    assert found["dpo"] - found["reward"] == (config.vocab_size - 1) * config.hidden_size


@pytest.mark.parametrize("template", [None, TEMPLATE])
def test_a_side_keeps_its_ending_unless_its_answer_is_cut(template):
    tokenizer = toy_tokenizer(template)

    def endings(prompt, chosen):
        row = Record({"prompt": prompt, "chosen": chosen, "rejected": "no"}, "pairs", 1)
        example = RewardEncoder(tokenizer, 30, 12).encode(row)
        assert example.is_cut
        return [tokenizer.decode(sample.input_ids, skip_special_tokens=False) for sample in example.samples]

    end = "<|end|>\n" if template else "</s>"
    chosen, rejected = endings("a" * 40, "yes")
    assert chosen.endswith(f"yes{end}") and rejected.endswith(f"no{end}")
    assert endings("a", "y" * 60)[0].endswith("yy")


def test_the_trainer_takes_rows_and_a_model_from_python(folder, tmp_path):
    settings = {"max_steps": 2, "report_to": "none", "disable_tqdm": True, "data_cache": str(tmp_path / "cache")}

    def trainer_of(model, **keywords):
        args = paddletrainer.RewardConfig(str(tmp_path / "out"), **settings)
        return paddletrainer.RewardTrainer(model, args, train_dataset=PAIRS[:8], eval_dataset=PAIRS[8:], **keywords)

    def wins(outputs):
        return {"wins": (outputs.predictions.argmax(axis=1) == outputs.label_ids).mean()}

    for model in folder / "model", AutoModelForSequenceClassification.from_pretrained(folder / "model", num_labels=1):
        trainer = trainer_of(model, compute_metrics=wins)
        trainer.train()
        trainer.save_model(str(tmp_path / "saved"))
        metrics = trainer.evaluate()
        assert metrics["eval_wins"] == pytest.approx(metrics["eval_accuracy"])
        tiny.assert_close(trainer.predict(PAIRS[:3]).predictions, rewards(tmp_path / "saved", PAIRS[:3]), 1e-4)
        assert json.loads((tmp_path / "saved" / "config.json").read_text())["pad_token_id"] == EOS
    for loader in AutoModelForCausalLM, AutoModelForSequenceClassification:
        with pytest.raises(UserError, match="num_labels=1"):
            trainer_of(loader.from_pretrained(folder / "model"))
