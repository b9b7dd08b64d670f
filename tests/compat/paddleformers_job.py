"""Runs in PaddleFormers' interpreter: `fields OUT` lists its keys, and `train CONFIG` is its own command."""

import dataclasses
import json
import sys
from pathlib import Path

import paddle
from paddleformers.cli import hparams
from paddleformers.cli.hparams.preprocess_args import End2EndProcessorArguments
from paddleformers.cli.train.tuner import run_tuner
from paddleformers.datasets.template.template import TEMPLATES
from paddleformers.trainer import TrainerCallback, TrainingArguments, trainer


class LossFile(TrainerCallback):
    """Its trainer_state.json has no losses."""

    def on_train_begin(self, *_, **__):
        self.losses = []

    def on_log(self, args, state, control, logs, **_):
        self.losses += [logs[key] for key in ("loss", "eval_loss") if key in logs]
        Path(args.output_dir, "losses.json").write_text(json.dumps(self.losses))


def names(*classes):
    return sorted({field.name for each in classes for field in dataclasses.fields(each)})


if sys.argv[1] == "fields":
    groups = [getattr(hparams, f"{name}Arguments") for name in ("Model", "Data", "Finetuning", "Generating", "Export")]
    listing = {
        "TrainingArguments": names(TrainingArguments),
        "train": names(*groups, End2EndProcessorArguments),
        "templates": sorted(TEMPLATES),
    }
    Path(sys.argv[2]).write_text(json.dumps(listing))
else:
    # Two things that fail without a GPU, and that compute nothing.
    paddle.device.synchronize = lambda *_: None
    trainer.GPTModel = type("GPTModel", (), {})
    trainer.DEFAULT_CALLBACKS.append(LossFile)
    run_tuner()
