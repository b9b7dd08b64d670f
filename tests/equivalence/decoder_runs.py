"""The built-in decoder through the Trainer, on the reference rows."""

import json
from pathlib import Path

import numpy as np
import paddle
from safetensors.numpy import load_file

from paddletrainer import Trainer
from paddletrainer.models import AutoConfig, AutoModelForCausalLM
from tests.equivalence.layouts import arguments, logged

REFERENCE = Path(__file__).parent.parent / "reference"
FAMILIES = sorted(folder.name for folder in REFERENCE.iterdir() if (folder / "training.json").exists())
RECIPE = json.loads((REFERENCE / "llama" / "training.json").read_text())


def rows_of(family="llama"):
    return [json.loads(line) for line in (REFERENCE / family / "rows.jsonl").read_text().splitlines()]


def collate(rows):
    length = max(len(row["input_ids"]) for row in rows)

    def padded(values, padding):
        return np.array([[*each, *[padding] * (length - len(each))] for each in values])

    return {
        "input_ids": padded([row["input_ids"] for row in rows], 0),
        "attention_mask": padded([[1] * len(row["input_ids"]) for row in rows], 0),
        "labels": padded([row["labels"] for row in rows], -100),
    }


def build(layout, source, folder, rows=None, prepare=None, callbacks=(), **settings):
    """On a rank: a Trainer with the reference run's arguments. Under `loader`, only the readers get the rows."""
    args = arguments(layout, folder, RECIPE["rows_per_step"], **(RECIPE["arguments"] | settings))
    model = AutoModelForCausalLM.from_pretrained(str(source))
    if prepare:
        paddle.seed(0)  # An adapter is drawn before the Trainer sets the seed.
        prepare(model)
    rows = (rows or rows_of()) if args.should_load_dataset else None
    evaluated = rows and rows[:5]
    return Trainer(model, None, args, collate, rows, evaluated, callbacks=list(callbacks))


def train(layout, source, folder, **options):
    """On a rank: train, save, evaluate and predict."""
    trainer = build(layout, source, folder, **options)
    trainer.train()
    trainer.save_model()
    return {
        **{key: logged(trainer, key) for key in ("loss", "grad_norm", "learning_rate")},
        "eval_loss": trainer.evaluate()["eval_loss"],
        "logits": trainer.predict(trainer.eval_dataset).predictions,
    }


def logits_of(folder, input_ids):
    """In this process, from the saved model."""
    model = AutoModelForCausalLM.from_pretrained(str(folder))
    model.eval()
    with paddle.no_grad():
        return model(paddle.to_tensor(input_ids))[0].numpy()


def assert_reference_run(results, family, folder):
    steps = json.loads((REFERENCE / family / "training.json").read_text())["steps"]
    for result in results:
        for key in ("loss", "grad_norm", "learning_rate"):
            np.testing.assert_allclose(result[key], [step[key] for step in steps], rtol=1e-4, err_msg=key)
    input_ids = load_file(REFERENCE / family / "forward.safetensors")["input_ids"]
    expected = load_file(REFERENCE / family / "forward_after_training.safetensors")["logits"]
    np.testing.assert_allclose(logits_of(folder, input_ids), expected, atol=1e-4)
    assert_evaluated(results, folder, rows_of(family)[:5])


def assert_evaluated(results, folder, rows):
    """Every rank's predictions are the saved model's, and its loss is their cross-entropy."""
    batch = collate(rows)
    logits, is_real = logits_of(folder, batch["input_ids"]), batch["attention_mask"] > 0
    log_probabilities = logits - np.log(np.exp(logits.astype("float64")).sum(-1, keepdims=True))
    is_labelled = batch["labels"] >= 0
    loss = -log_probabilities[is_labelled][np.arange(is_labelled.sum()), batch["labels"][is_labelled]].mean()
    for result in results:
        np.testing.assert_allclose(result["logits"][is_real], logits[is_real], atol=1e-4)
        np.testing.assert_allclose(result["eval_loss"], loss, rtol=1e-5)


def assert_same_run(results, folder, alone, alone_folder, weights="model.safetensors"):
    for result in results:
        for key in ("loss", "grad_norm", "learning_rate", "eval_loss"):
            np.testing.assert_allclose(result[key], alone[key], rtol=1e-4, err_msg=key)
    saved, expected = load_file(folder / weights), load_file(alone_folder / weights)
    assert saved.keys() == expected.keys()
    for name, weight in expected.items():
        np.testing.assert_allclose(saved[name], weight, atol=1e-4, err_msg=name)


def write_model(folder, family="llama", **changes):
    """A reference model's config with `changes`, and random weights."""
    paddle.seed(0)
    config = AutoConfig.from_pretrained(str(REFERENCE / family), **changes)
    AutoModelForCausalLM.from_config(config).save_pretrained(str(folder))
    return folder
