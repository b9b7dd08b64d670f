"""Classifiers: which token they score, their labels and settings, and training them with the plain Trainer."""

import json

import numpy as np
import paddle
import pytest

from paddletrainer import Trainer, TrainingArguments, UserError
from paddletrainer.io import tensor_file
from paddletrainer.models import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, LoRAConfig, lora
from paddletrainer.recipes import export
from tests.unit.models import tiny

SAMPLES = [[5, 9, 30, 7, 12], [8, 3], [17, 4, 4]]
IDS = [[5, 9, 30], [8, 3, 7]]


def load(family="llama", num_labels=3, **settings):
    paddle.seed(0)
    return AutoModelForSequenceClassification.from_pretrained(
        tiny.REFERENCE / family, num_labels=num_labels, **settings
    )


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    load(id2label={0: "否", 1: "是", 2: "?"}, problem_type="multi_label_classification").save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", ["gpt2", "qwen3_5_moe"])
def test_padding_and_packing_do_not_change_a_score(family):
    model = load(family, pad_token_id=1)
    expected = np.concatenate([tiny.logits(model, [sample]) for sample in SAMPLES])
    right = np.array([sample + [1] * (5 - len(sample)) for sample in SAMPLES])
    left = np.array([[2] * (5 - len(sample)) + sample for sample in SAMPLES])
    tiny.assert_close(tiny.logits(model, right), expected)
    tiny.assert_close(tiny.logits(model, left, attention_mask=left != 2), expected)
    packed, positions = [SAMPLES[0], SAMPLES[1] + SAMPLES[2]], [range(5), [0, 1, 0, 1, 2]]
    tiny.assert_close(tiny.logits(model, packed, position_ids=positions), expected)


def test_the_last_token_that_is_not_the_pad_token_is_scored():
    model = load(pad_token_id=1)
    logits, states = model([[7, 1, 9, 1], [1, 1, 1, 1]], output_hidden_states=True)
    tiny.assert_close(logits.numpy(), states[-1].numpy()[[0, 1], [2, 0]] @ model.score.weight.numpy().T)


def test_a_regressor_takes_whole_numbers_and_notes_its_problem():
    model = load(num_labels=1)
    loss, logits = model(IDS, labels=[4, -100])
    tiny.assert_close(float(loss), np.mean((logits.numpy().ravel() - [4, -100]) ** 2))
    assert model.config.problem_type == "regression"


@pytest.mark.parametrize(
    ("settings", "inputs", "message"),
    [
        ({}, {"labels": [0, 3]}, "holds 3, but the classes run from 0 to 2"),
        ({}, {"labels": [-1, 1]}, "holds -1"),
        ({}, {"labels": [0.5, 1]}, "0.5, which is no class"),
        ({}, {"labels": [np.nan, 1]}, "holds nan"),
        ({}, {"labels": ["good", "bad"]}, "label2id"),
        ({}, {"labels": [[0, 2], [1]]}, "equally many"),
        ({}, {"labels": [0, 1, 2]}, "2 samples, but labels for 3"),
        ({"num_labels": 2}, {"labels": IDS}, "one class for each sample"),
        ({}, {"labels": IDS}, 'holds 5.*problem_type="regression"'),
        ({"problem_type": "multi_label_classification"}, {"labels": [0, 1]}, r"needs \[samples, 3\]"),
        ({}, {"attention_mask": [[1, 1, 0], [0, 0, 0]]}, "Row 1 of the batch has no tokens"),
    ],
)
def test_bad_batches_are_refused(settings, inputs, message):
    with pytest.raises(UserError, match=message):
        load(**settings)(IDS, **inputs)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_labels": 0}, "num_labels to 0"),
        ({"num_labels": "3"}, 'num_labels to "3"'),
        ({"num_labels": 10**12}, "at most"),
        ({"num_labels": 3, "id2label": {0: "a", 1: "b"}}, "2 labels are named"),
        ({"id2label": {1: "a", 2: "b"}}, "each id from 0 to 1"),
        ({"id2label": ["a", "b"]}, "JSON object"),
        ({"label2id": {"a": 0, "b": 0}}, "each id from 0 to 1"),
        ({"problem_type": "multi_label"}, "multi_label_classification"),
        ({"num_labels": 1, "problem_type": "single_label_classification"}, "at least two labels"),
        ({"num_label": 3}, "num_labels"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        AutoConfig.from_pretrained(tiny.REFERENCE / "llama").as_classifier(**settings)


def test_labels_can_be_set_on_the_config_first():
    config = AutoConfig.from_pretrained(tiny.REFERENCE / "llama", label2id={"yes": 1, "no": 0})
    model = AutoModelForSequenceClassification.from_pretrained(tiny.REFERENCE / "llama", config=config)
    assert model.config.id2label == config.id2label == {0: "no", 1: "yes"}
    assert AutoModelForSequenceClassification.from_config(config, num_labels=5)(IDS).logits.shape == [2, 5]
    assert AutoModelForCausalLM.from_config(model.config)(IDS).logits.shape == [2, 3, config.vocab_size]


def test_only_a_new_head_is_announced(saved, caplog):
    model = AutoModelForSequenceClassification.from_pretrained(saved, num_labels=3)
    assert model.config.id2label[1] == "是" and not caplog.text
    load()
    assert "(lm_head)" in caplog.text and "new head" in caplog.text and "num_labels=3" in caplog.text


def test_another_number_of_labels_replaces_a_stored_head_only_on_request(saved, caplog):
    with pytest.raises(UserError, match="ignore_mismatched_sizes"):
        AutoModelForSequenceClassification.from_pretrained(saved, num_labels=2)
    model = AutoModelForSequenceClassification.from_pretrained(saved, num_labels=2, ignore_mismatched_sizes=True)
    assert "head for 3 labels" in caplog.text
    assert (model.config.id2label, model.config.problem_type) == ({0: "LABEL_0", 1: "LABEL_1"}, None)


@pytest.mark.parametrize("family", ["llama", "llama3-tied"])
def test_a_language_models_adapter_with_new_tokens_gets_a_head_that_is_saved(family, tmp_path, caplog):
    tuned = tiny.load(family)
    tuned.resize_token_embeddings(tuned.config.vocab_size + 2)
    tiny.disturb(lora.attach(tuned, LoRAConfig(r=2))).save_pretrained(tmp_path / "tuned")
    model, ids = (
        AutoModelForSequenceClassification.from_pretrained(tmp_path / "tuned"),
        [[5, tuned.config.vocab_size - 1]],
    )
    assert "new head" in caplog.text and not model.score.weight.stop_gradient
    tiny.assert_close(*(each(ids, output_hidden_states=True).hidden_states[-1].numpy() for each in (model, tuned)))
    model.save_pretrained(tmp_path / "classifier")
    loaded = AutoModelForSequenceClassification.from_pretrained(tmp_path / "classifier")
    tiny.assert_close(tiny.logits(loaded, ids), tiny.logits(model, ids))


def test_an_adapter_brings_its_labels_and_pad_token_unless_the_caller_gives_others(tmp_path):
    settings = {"id2label": {0: "a", 1: "b", 2: "c"}, "problem_type": "regression", "pad_token_id": 30}
    trained = lora.attach(load(**settings))
    trained.save_pretrained(tmp_path)
    model = lora.load(load(), tmp_path)
    assert {name: getattr(model.config, name) for name in settings} == settings
    tiny.assert_close(tiny.logits(model, IDS), tiny.logits(trained, IDS))
    config = AutoModelForSequenceClassification.from_pretrained(tmp_path, pad_token_id=7).config
    assert (config.pad_token_id, config.id2label) == (7, settings["id2label"])


def test_a_classifiers_vocabulary_can_grow(tmp_path):
    model = load()
    model.resize_token_embeddings(size := model.config.vocab_size + 1)
    model.save_pretrained(tmp_path)
    loaded = AutoModelForSequenceClassification.from_pretrained(tmp_path)
    tiny.assert_close(tiny.logits(loaded, [[5, size - 1]]), tiny.logits(model, [[5, size - 1]]))


def test_a_classifier_is_not_taken_for_a_language_model(saved, tmp_path):
    lora.attach(load()).save_pretrained(tmp_path)
    for attempt in (
        lambda: AutoModelForCausalLM.from_pretrained(saved),
        lambda: AutoModelForCausalLM.from_pretrained(saved, architectures=None),
        lambda: load().generate(IDS),
        lambda: AutoModelForCausalLM.from_pretrained(tmp_path),
        lambda: lora.load(tiny.load(), tmp_path),
    ):
        with pytest.raises(UserError, match="is a classifier or a reward model"):
            attempt()


def test_a_classifier_that_has_lost_its_head_gets_no_new_one(saved, tmp_path):
    stored = tensor_file.TensorFile(saved / "model.safetensors")
    tensor_file.save(tmp_path / "model.safetensors", {name: stored[name] for name in stored if "score" not in name})
    (tmp_path / "config.json").write_bytes((saved / "config.json").read_bytes())
    with pytest.raises(UserError, match=r"lacks score\.weight"):
        AutoModelForSequenceClassification.from_pretrained(tmp_path)


def test_a_language_model_returns_hidden_states_beside_each_kind_of_output():
    model, mask, labels = tiny.cached(), [[1, 1, 1], [0, 1, 1]], [[9, -100, -100], [-100, 7, 2]]
    logits, expected = model(IDS, attention_mask=mask, output_hidden_states=True)
    assert len(expected) == model.config.num_hidden_layers + 1 and not expected[0].numpy()[1, 0].any()
    tiny.assert_close(expected[-1].numpy() @ model.lm_head.weight.numpy().T, logits.numpy())
    for options in {}, {"return_logits": False}, {"per_sample": True}:
        plain = model(IDS, None, mask, labels, **options)
        outputs = model(IDS, None, mask, labels, **options, output_hidden_states=True)
        assert len(outputs) == len(plain) + 1 and outputs[-1] is outputs.hidden_states
        for found, wanted in zip([*outputs[:-1], *outputs.hidden_states], [*plain, *expected], strict=True):
            tiny.assert_close(found.numpy(), wanted.numpy())


def test_asking_for_hidden_states_in_the_config_is_pointed_out(caplog):
    assert len(load(output_hidden_states=True)(IDS)) == 1
    assert "Pass output_hidden_states=True to each call" in caplog.text


def test_a_loss_on_an_early_state_alone_has_no_balance_loss_in_it():
    model = tiny.load("qwen3_moe-balanced")
    found = []
    for labels in None, IDS:
        model.clear_gradients(False)
        model(IDS, labels=labels, output_hidden_states=True).hidden_states[1].square().sum().backward()
        found.append(model.model.layers["0"].input_layernorm.weight.grad.numpy())
    tiny.assert_close(*found)


def train(folder, adapts, resume=None, criterion=None, ignored=(0, 1, 5), **settings):
    model = load("llama3-tied", pad_token_id=0)
    model = lora.attach(model, LoRAConfig(r=2)) if adapts else model
    rows = [{"input_ids": [3, 4 + index, 9], "label": -100 if index in ignored else index % 3} for index in range(12)]
    quiet = {"logging_steps": 1, "report_to": "none", "disable_tqdm": True, "dataloader_shuffle": False}
    args = TrainingArguments(str(folder), max_steps=3, learning_rate=1e-2, save_steps=2, **quiet | settings)
    trainer = Trainer(model, criterion, args, train_dataset=rows)
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model()
    return model, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize("adapts", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_training_weighs_labelled_samples_resumes_exactly_and_exports(adapts, tmp_path):
    model, losses = train(tmp_path / "whole", adapts, per_device_train_batch_size=4)
    assert np.abs(model.score.weight.numpy() - load("llama3-tied").score.weight.numpy()).max() > 1e-3
    split = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    tiny.assert_close(train(tmp_path / "split", adapts, **split)[1], losses)
    checkpoint = tmp_path / "whole" / "checkpoint-2"
    resumed, _ = train(tmp_path / "resumed", adapts, str(checkpoint), per_device_train_batch_size=4)
    expected = tiny.logits(model, IDS)
    np.testing.assert_array_equal(tiny.logits(resumed, IDS), expected)
    for source in tmp_path / "whole", checkpoint:
        out = tmp_path / f"out-{source.name}"
        export.main([str(source), str(out)])
        saved = json.loads((out / "config.json").read_text())
        assert (saved["problem_type"], saved["pad_token_id"]) == ("single_label_classification", 0)
        before, after = (AutoModelForSequenceClassification.from_pretrained(each) for each in (source, out))
        tiny.assert_close(tiny.logits(after, IDS), tiny.logits(before, IDS))
    tiny.assert_close(
        tiny.logits(AutoModelForSequenceClassification.from_pretrained(tmp_path / "whole"), IDS), expected
    )


def test_paddles_own_loss_serves_as_a_criterion(tmp_path):
    split = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    _, losses = train(tmp_path / "criterion", False, criterion=paddle.nn.CrossEntropyLoss(), ignored=(), **split)
    tiny.assert_close(losses, train(tmp_path / "own", False, ignored=(), per_device_train_batch_size=4)[1])


def test_labels_that_are_text_get_their_cure(tmp_path):
    args = TrainingArguments(str(tmp_path), report_to="none")
    with pytest.raises(UserError, match="label2id"):
        Trainer(load(), args=args, train_dataset=[{"input_ids": [3, 4], "label": "good"}]).train()
