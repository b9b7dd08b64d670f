"""`SFTTrainer` and `DPOTrainer`, as scripts and notebooks use them."""

import dataclasses
import json
import math
import os
import signal

import numpy as np
import paddle
import pytest

from paddletrainer import (
    DPOConfig,
    DPOTrainer,
    EMACallback,
    RewardConfig,
    RewardTrainer,
    SFTConfig,
    SFTTrainer,
    TrainerCallback,
    TrainingArguments,
    UserError,
    encode_conversation,
)
from paddletrainer.data.tuning.rows import pad_rows
from paddletrainer.models import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    LoRAConfig,
    lora,
)
from paddletrainer.recipes.scripting import script_folder
from tests.toy_text import TEMPLATE, chat, toy_tokenizer
from tests.tuning_runs import PAIRS, REFERENCE, ROWS, history, results, run, workspace

pytestmark = pytest.mark.slow

QUICK = {"max_steps": 2, "per_device_train_batch_size": 4, "learning_rate": 3e-3, "logging_steps": 1}
QUIET = {"save_strategy": "no", "disable_tqdm": True}
KINDS = {"finetune": (SFTTrainer, SFTConfig, ROWS), "dpo": (DPOTrainer, DPOConfig, PAIRS)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return workspace(tmp_path_factory.mktemp("python"))


@pytest.fixture
def build(folder, tmp_path):
    """Builds a Trainer on the first eight rows. Keywords that are settings go into its config."""

    def build(recipe, model=folder / "model", trainer=None, **keywords):
        kind, config, rows = KINDS[recipe]
        settings = {name: keywords.pop(name) for name in list(keywords) if name in config.__dataclass_fields__}
        places = {"output_dir": tmp_path / "out", "data_cache": folder / "cache", "zero_padding": False}
        args = config(**QUICK | QUIET | places | settings)
        return (trainer or kind)(model, args=args, **{"train_dataset": rows[:8]} | keywords)

    return build


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder / "model")


def losses(trainer, **keywords):
    trainer.train(**keywords)
    return [log["loss"] for log in trainer.state.log_history if "loss" in log]


def log_probs(model, pairs):
    """The answers' summed log-probabilities as [pairs, 2], from the logits and in NumPy."""
    tokenizer, sums = toy_tokenizer(), []
    for pair in pairs:
        for answer in pair["response"]:
            prompt = tokenizer.encode(pair["src"])
            ids = [*prompt, *tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id]
            logits = model(paddle.to_tensor([ids]))[0].numpy()[0].astype(np.float64)
            logits -= np.log(np.exp(logits).sum(-1, keepdims=True))
            sums.append(sum(logits[place - 1, ids[place]] for place in range(len(prompt), len(ids))))
    return np.reshape(sums, (-1, 2))


@pytest.mark.parametrize("recipe", KINDS)
def test_objects_and_rows_in_memory_give_the_commands_run_which_resumes_from_python(recipe, folder, build):
    settings = {"zero_padding": False, "lora": True, "max_steps": 3, "save_strategy": "steps", "save_steps": 2}
    output = run(recipe, folder, recipe, do_eval=True, **settings)
    given = {"eval_dataset": iter(KINDS[recipe][2][8:]), "processing_class": toy_tokenizer()}
    trainer = build(recipe, load(folder), peft_config=LoRAConfig(), max_steps=3, **given)
    assert losses(trainer) == history(output, "loss")
    assert trainer.evaluate()["eval_loss"] == results(output)["eval_loss"]
    resumed = build(recipe, load(folder), train_dataset=trainer_rows(recipe, folder), **settings)
    assert losses(resumed, resume_from_checkpoint=output / "checkpoint-2") == history(output, "loss")


def trainer_rows(recipe, folder):
    return folder / ("pairs/train.jsonl" if recipe == "dpo" else "rows/train.json")


@pytest.mark.parametrize("recipe", KINDS)
def test_a_config_has_the_keys_of_the_commands_files(recipe, folder, tmp_path):
    kind, config, _ = KINDS[recipe]
    keys = {field.name for group in kind.recipe_class.arguments for field in dataclasses.fields(group)}
    assert {field.name for field in dataclasses.fields(config)} == keys
    stored = {"model_name_or_path": str(folder / "model"), "train_dataset_path": str(trainer_rows(recipe, folder))}
    (tmp_path / "job.json").write_text(json.dumps(stored | {"packing": False, "data_cache": str(folder / "cache")}))
    trainer = kind(args=config.from_file(tmp_path / "job.json", output_dir=tmp_path))
    assert len(trainer.train_dataset) == 8
    assert dataclasses.replace(trainer.args, seed=3).do_eval is False


def test_a_cell_that_runs_again_starts_afresh_and_keeps_the_earlier_checkpoints(build, tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 1}
    first = build("finetune", **saving)
    expected = losses(first)
    first.save_model()
    assert losses(build("finetune", max_steps=1, **saving)) == expected[:1]
    assert [path.name for path in (tmp_path / "out").glob("checkpoint-*")] == ["checkpoint-1"]
    assert len(list((tmp_path / "out/overwritten").glob("checkpoint-*"))) == 2
    assert losses(build("finetune", resume_from_checkpoint=True, **saving))[0] == expected[0]
    assert losses(first)[0] < expected[0]
    assert first.args.overwrite_output_dir is None  # A config that is derived from it overwrites no other folder.


@pytest.mark.parametrize("recipe", ["finetune", pytest.param("dpo", marks=pytest.mark.sweep)])
def test_a_script_that_is_started_again_goes_on_and_loses_nothing(recipe, build, tmp_path, monkeypatch, capsys):
    def started_again(**keywords):
        monkeypatch.setattr(script_folder, "_finished_here", set())
        return build(recipe, save_strategy="steps", save_steps=1, warmup_ratio=0.1, **keywords)

    expected = losses(build(recipe, output_dir=tmp_path / "whole", warmup_ratio=0.1))
    with pytest.raises(KeyboardInterrupt):
        started_again(callbacks=[Interrupting]).train()
    with pytest.raises(UserError, match=r"The training data has changed.* set overwrite_output_dir"):
        started_again(train_dataset=KINDS[recipe][2][1:9])
    with pytest.raises(UserError, match=r"learning_rate was 0.003 and is now 0.1"):
        started_again(learning_rate=0.1).train()
    assert losses(started_again(callbacks=[Interrupting])) == expected  # Step 1 is not made again.
    assert "nothing was trained" not in capsys.readouterr().err
    assert losses(started_again(callbacks=[Interrupting])) == expected
    assert "nothing was trained" in capsys.readouterr().err
    assert not (tmp_path / "out/overwritten").exists()
    assert losses(started_again(overwrite_output_dir=True, max_steps=1)) == expected[:1]


class Interrupting(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 1:
            os.kill(os.getpid(), signal.SIGINT)


@pytest.mark.parametrize("recipe", [pytest.param("finetune", marks=pytest.mark.sweep), "dpo"])
def test_the_stop_button_ends_the_cell_and_the_run_resumes_exactly(recipe, folder, build):
    expected, model = losses(build(recipe, max_steps=3)), load(folder)
    trainer = build(recipe, model, max_steps=3, callbacks=[Interrupting])
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    if recipe == "dpo":  # The object has been trained by now, so it is another reference.
        with pytest.raises(UserError, match="The base model has changed"):
            build(recipe, model, max_steps=3)
    assert losses(trainer if recipe == "dpo" else build(recipe, model, max_steps=3)) == expected
    with pytest.raises(UserError, match="The training data has changed"):
        build(recipe, train_dataset=KINDS[recipe][2][1:9]).train(resume_from_checkpoint=True)


def test_new_rows_are_evaluated_and_predicted_with_the_users_metric(build, folder):
    def accuracy(outputs):
        is_label = outputs.label_ids >= 0
        return {"own": (outputs.predictions.argmax(-1) == outputs.label_ids)[is_label].mean()}

    sets = {"a": ROWS[8:], "b": folder / "rows/train.json"}
    trainer = build("finetune", eval_dataset=sets, compute_metrics=accuracy, zero_padding=True, max_steps=8)
    trainer.train()
    both, alone = trainer.evaluate(), trainer.evaluate(ROWS[:8])
    assert both["eval_b_loss"] == alone["eval_loss"] < both["eval_a_loss"]
    assert 0 < alone["eval_own"] == pytest.approx(alone["eval_accuracy"])
    labels = trainer.predict(ROWS[:3]).label_ids
    assert trainer.tokenizer.batch_decode(labels) == [row["tgt"] + "</s>" for row in ROWS[:3]]


def test_generated_answers_reach_compute_metrics(build):
    def references(outputs):
        return {"right": float(toy_tokenizer().batch_decode(outputs.label_ids) == [row["tgt"] for row in ROWS[:2]])}

    generating = {"eval_with_do_generation": True, "generation_metrics": "exact_match", "max_new_tokens": 2}
    trainer = build("finetune", train_dataset=None, compute_metrics=references, **generating)
    assert trainer.evaluate(ROWS[:2])["eval_right"] == 1
    trainer.compute_metrics = lambda outputs: {"later": references(outputs)["right"]}
    metrics = trainer.evaluate(ROWS[:2])
    assert metrics["eval_later"] == 1
    assert "eval_right" not in metrics


@pytest.mark.parametrize("recipe", KINDS)
def test_a_subclass_written_for_trl_changes_the_loss_and_the_logs(recipe, build):
    class Doubled(KINDS[recipe][0]):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return 2 * super().compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)

        def training_step(self, model, inputs, num_items_in_batch=None):
            return super().training_step(model, inputs, num_items_in_batch=num_items_in_batch)

        def log(self, logs, start_time=None):
            super().log(logs | {"own": 1}, start_time)

    doubled = build(recipe, trainer=Doubled, max_steps=1)
    assert losses(doubled)[0] == pytest.approx(2 * losses(build(recipe, max_steps=1))[0])
    assert all(log["own"] for log in doubled.state.log_history)


@pytest.mark.parametrize(
    ("key", "cure"),
    [
        ("assistant_only_loss", "Only replies are trained"),
        ("push_to_hub", "Nothing is uploaded"),
        ("precompute_ref_log_probs", "always scores the pairs first"),
    ],
)
def test_a_key_of_trl_gets_its_cure(key, cure):
    with pytest.raises(TypeError, match=cure):
        DPOConfig(**{key: True})


def test_what_would_go_unnoticed_is_said(build, capsys):
    build("finetune", max_seq_length=64, neftune_noise_alpha=5, train_dataset=[ROWS[0] | {"编号": 1}])
    build("dpo", train_dataset=[{"prompt": "a", "chosen": "b", "rejected": "b"}])
    printed = "".join(capsys.readouterr())
    assert "max_seq_length is 64, but it does not limit the rows of fine-tuning. Set max_length" in printed
    assert "neftune_noise_alpha" in printed
    assert 'not used: "编号"' in printed
    assert "In 1 of 1 rows, the chosen and the rejected answer are the same" in printed


def test_the_habits_of_transformers_with_a_model_get_their_cures(folder, capsys):
    with pytest.raises(UserError, match=r"does not take device_map. The training arguments place"):
        AutoModelForCausalLM.from_pretrained(folder / "model", device_map="auto")
    with pytest.raises(UserError, match=r"An override of the model's config sets hiden_size.* mean hidden_size"):
        AutoModelForCausalLM.from_pretrained(folder / "model", hiden_size=8)
    model = AutoModelForCausalLM.from_pretrained(folder / "model", torch_dtype="bfloat16")
    assert "torch_dtype does not choose the dtype" in "".join(capsys.readouterr())
    sizes = dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size"), 8)
    of_own_class = AutoConfig.for_model("phi3", num_hidden_layers=1, num_attention_heads=2, **sizes)
    for config in model.config, of_own_class:
        with pytest.raises(AttributeError, match=r"model.config = model.config.replace\(pad_token_id=1\)"):
            config.pad_token_id = 1
        with pytest.raises(AttributeError, match="remove that line"):
            config.use_cache = False


def test_a_command_names_its_changed_settings_its_best_checkpoint_and_its_result(folder, tmp_path, capsys):
    best = {"do_eval": True, "eval_steps": 1, "load_best_model_at_end": True, "max_steps": 1}
    best |= {"save_strategy": "steps", "save_steps": 1}
    run("finetune", folder, output=tmp_path, learning_rate=0.01, **best)
    printed = "".join(capsys.readouterr())
    assert "The best checkpoint is checkpoint-1, where loss is " in printed
    assert f"The model is saved in {tmp_path}." in printed
    run("finetune", folder, output=tmp_path, learning_rate=0.02, **best)
    assert "still to come: learning_rate was 0.01 and is now 0.02." in "".join(capsys.readouterr())


def test_a_collator_of_another_library_is_refused_where_it_would_teach_something_else(build):
    def without_positions(rows):
        return {name: column for name, column in pad_rows(rows).items() if name != "position_ids"}

    def unshifted(rows):
        batch = pad_rows(rows)
        return batch | {"labels": paddle.to_tensor(np.where(batch["attention_mask"], batch["input_ids"], -100))}

    assert losses(build("finetune", data_collator=without_positions)) == losses(build("finetune"))
    with pytest.raises(UserError, match="has left out position_ids"):
        build("finetune", data_collator=without_positions, zero_padding=True).train()
    with pytest.raises(UserError, match="learn to repeat its input"):
        build("finetune", data_collator=unshifted).train()
    trainer = build("finetune")
    trainer.data_collator = unshifted
    with pytest.raises(UserError, match="learn to repeat its input"):
        trainer.train()


@pytest.mark.parametrize("adapted", [pytest.param(False, marks=pytest.mark.sweep), True])
def test_the_reference_is_the_model_as_it_was_given_however_often_it_trains(adapted, build, folder):
    model = load(folder)
    build("finetune", model, lora=adapted).train()
    expected = log_probs(model, PAIRS)
    assert np.abs(expected - log_probs(load(folder), PAIRS)).min() > 1e-3
    trainer = build("dpo", model, max_steps=1, lora=adapted, callbacks=[EMACallback(0.0)])
    assert losses(trainer) == pytest.approx([math.log(2)], abs=1e-6)
    trainer.args.max_steps = 2  # It now reads pairs that the first run has not scored.
    trainer.train()
    trained = log_probs(model, PAIRS)
    for rows, part in (trainer.train_dataset, slice(8)), (PAIRS[8:], slice(8, None)):
        policy, reference, metrics = trainer.predict(rows)
        np.testing.assert_allclose(reference, expected[part], rtol=1e-5)
        np.testing.assert_allclose(policy, trained[part], rtol=1e-5)
        margins = 0.1 * (trained - expected)[part] @ [1, -1]
        assert metrics["test_loss"] == pytest.approx(np.logaddexp(0, -margins).mean(), rel=1e-4)


def test_scoring_new_pairs_in_the_middle_of_a_run_leaves_it_as_it_was(build):
    class Peeking(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            if "loss" in logs:
                trainer.evaluate(PAIRS[8:])

    trainer = build("dpo", callbacks=[Peeking], max_steps=3)
    assert losses(trainer) == losses(build("dpo", max_steps=3))


def test_ref_model_is_the_reference_and_a_resume_insists_on_it(build, folder):
    def margins(outputs):
        return {"own": ((outputs.predictions - outputs.label_ids) @ [0.1, -0.1]).mean()}

    other = build("finetune")
    other.train()
    saving = {"save_strategy": "steps", "save_steps": 1, "max_steps": 1}
    trainer = build("dpo", ref_model=other.model, compute_metrics=margins, zero_padding=True, **saving)
    expected = ((log_probs(load(folder), PAIRS) - log_probs(other.model, PAIRS)) @ [0.1, -0.1]).mean()
    metrics = trainer.evaluate(PAIRS)
    assert [metrics["eval_own"], metrics["eval_rewards/margins"]] == pytest.approx([expected] * 2, abs=1e-5)
    trainer.train()
    with pytest.raises(UserError, match="ref_model was"):
        build("dpo", zero_padding=True, **saving).train(resume_from_checkpoint=True)


def test_an_adapter_on_changed_weights_gets_a_warning(build, folder, capsys):
    model, warning = load(folder), "an adapter is saved without its base"
    build("finetune", load(folder), lora=True)
    with_new_head = AutoModelForSequenceClassification.from_pretrained(folder / "model", num_labels=1)
    RewardTrainer(with_new_head, RewardConfig(lora=True))
    build("finetune", model).train()
    build("finetune", model)
    assert warning not in capsys.readouterr().err
    build("finetune", model, lora=True)
    assert warning in capsys.readouterr().err


def test_a_model_without_a_folder_gets_new_tokens_and_the_cell_can_run_again(build, folder):
    config = dataclasses.replace(AutoConfig.from_pretrained(folder / "model", vocab_size=107), name_or_path="")
    model, tokenizer = AutoModelForCausalLM.from_config(config), toy_tokenizer()
    cell = {"tokenizer": tokenizer, "train_dataset": [{"src": "a", "tgt": "<new>"}], "new_tokens": ["<new>"]}
    first, second = (losses(build("finetune", model, peft_config=LoRAConfig(r=2), **cell)) for _ in range(2))
    assert (model.config.vocab_size, tokenizer.convert_tokens_to_ids("<new>")) == (108, 107)
    assert second[0] < first[1] < first[0]


def test_a_merged_model_cannot_score_pairs_as_its_reference(build):
    trainer = build("dpo", lora=True)
    lora.merge(trainer.model)
    with pytest.raises(UserError, match="Build a new DPOTrainer"):
        trainer.evaluate(PAIRS)


def test_the_habits_of_other_libraries(build, folder, tmp_path, monkeypatch):
    class Foreign:
        save_pretrained = toy_tokenizer(TEMPLATE).save_pretrained
        padding_side = "left"  # PaddleNLP's tokenizers do not save a change to it.

    args = TrainingArguments(str(tmp_path), learning_rate=0.5, evaluation_strategy="epoch")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    trainer = DPOTrainer(load(folder), None, args, None, PAIRS, PAIRS, Foreign())
    assert trainer.tokenizer.padding_side == "left"
    assert (trainer.args.learning_rate, trainer.processing_class.chat_template) == (0.5, TEMPLATE)
    adapter = LoRAConfig(r=2, lora_alpha=0.5, target_modules=["q_proj"], lora_dropout=0.1)
    model = build("finetune", lora_config=adapter, formatting_func=None).model
    assert dataclasses.replace(model.lora_config, target_modules=["q_proj"]) == adapter
    assert build("finetune", model, peft_config=adapter).model is model


@pytest.mark.parametrize(
    ("recipe", "keywords", "message"),
    [
        ("finetune", {"model": None}, "There is no model"),
        ("finetune", {"model": paddle.nn.Identity()}, "paddletrainer.Trainer trains any other Layer"),
        ("finetune", {"train_dataset": [ROWS[0], {"src": 1}]}, r"train_dataset\[1\]"),
        ("finetune", {"train_dataset": "nowhere/at/all.jsonl"}, "train_dataset"),
        ("finetune", {"evaluation_strategy": "epoch"}, "there is no eval_dataset"),
        ("finetune", {"eval_dataset": ROWS, "metric_for_best_model": "bleu4"}, "set eval_with_do_generation"),
        ("finetune", {"formatting_func": str}, "Map the rows first"),
        ("finetune", {"peft_config": {"r": 4}}, "Give a paddletrainer.models.LoRAConfig"),
        ("finetune", {"peft_config": LoRAConfig(r=4), "lora_rank": 2}, "lora_rank is 2, but peft_config"),
        ("finetune", {"tokenizer": "a", "processing_class": "b"}, "two names of one parameter"),
        ("finetune", {"model": "object", "continue_training": False}, "the model is an object"),
        ("finetune", {"model": "gpt2", "attention_probs_dropout_prob": 0.5}, "built already"),
        ("finetune", {"model": "object", "lora": True, "weight_quantize_algo": "nf4"}, "loaded already"),
        ("finetune", {"model": "adapted", "lora": True, "lora_rank": 4}, "has an adapter already"),
        ("finetune", {"model": "classifier"}, "classifier"),
        ("dpo", {"ref_model": "other", "loss_type": "simpo"}, "reference_free"),
        ("dpo", {"dpo_config": object()}, "args takes these settings too"),
    ],
)
def test_mistakes_are_named(recipe, keywords, message, build, folder):
    if (kind := keywords.get("model")) in ("object", "adapted"):
        keywords = keywords | {"model": lora.attach(load(folder)) if kind == "adapted" else load(folder)}
    elif kind == "gpt2":
        keywords = keywords | {"model": AutoModelForCausalLM.from_pretrained(REFERENCE / kind)}
    elif kind == "classifier":
        keywords = {"model": AutoModelForSequenceClassification.from_pretrained(folder / "model")}
    with pytest.raises((UserError, TypeError), match=message):
        build(recipe, **keywords)


def test_a_setting_or_a_config_in_the_wrong_place_is_named():
    with pytest.raises(TypeError, match=r"'max_length'. It is a setting of SFTConfig"):
        SFTTrainer("model", max_length=8)
    with pytest.raises(UserError, match=r"args is a SFTConfig, but this Trainer takes paddletrainer.DPOConfig"):
        DPOTrainer("model", SFTConfig())


FORGETFUL = TEMPLATE.replace("{{ m.content }}", "{{ m.content if loop.last else m.content.split('|')[-1] }}")


@pytest.mark.parametrize(("template", "samples"), [(TEMPLATE, 1), (FORGETFUL, 2)])
def test_a_conversation_is_encoded_as_fine_tuning_encodes_it(template, samples, build, folder):
    tokenizer, messages = AutoTokenizer.from_pretrained(folder / "model"), chat("Q", "hm|A", "R", "oh|B")
    tokenizer.chat_template = TEMPLATE
    encode_conversation(messages, tokenizer)
    tokenizer.chat_template = template
    row = encode_conversation(messages, tokenizer)
    assert (tokenizer.decode(row["labels"]), row["position_ids"].count(0)) == ("hm|A<|end|>oh|B<|end|>", samples)
    trainer = build("finetune", tokenizer=tokenizer, train_dataset=[{"messages": messages}], zero_padding=True)
    assert {name: column.tolist() for name, column in trainer.train_dataset[0].items()} == row


def test_a_conversation_that_is_cut_or_teaches_nothing_is_reported(capsys):
    row = encode_conversation({"src": "0", "tgt": "123456"}, toy_tokenizer(), max_length=4)
    assert row == {"input_ids": [1, 7, 8], "labels": [-100, 8, 9], "position_ids": [0, 1, 2]}
    assert "is cut" in capsys.readouterr().err
    with pytest.raises(UserError, match="nothing to train on, since there is no answer"):
        encode_conversation(chat("Q"), toy_tokenizer(TEMPLATE))
