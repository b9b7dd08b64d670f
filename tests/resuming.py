"""Runs that are stopped and taken up again."""

import numpy as np

from tests import toys


def build(folder, model=None, rows=None, **settings):
    """Three epochs of eight updates, with dropout, warm-up and a checkpoint after every update."""
    defaults = {
        "save_strategy": "steps",
        "save_steps": 1,
        "num_train_epochs": 3,
        "learning_rate": 0.05,
        "warmup_steps": 2,
        "weight_decay": 0.1,
    }
    model = toys.Net(dropout=0.3) if model is None else model
    return toys.build(folder, model, toys.points(16) if rows is None else rows, **(defaults | settings))


def run(folder, resume=None, **settings):
    trainer = build(folder, **settings)
    trainer.train(resume if resume in (None, True) else str(resume))
    return trainer


def stop_at(step):
    return toys.on(
        step_end=lambda event: (
            setattr(event.control, "should_training_stop", True) if event.state.global_step == step else None
        )
    )


def outcome(trainer):
    curves = {key: toys.logged(trainer, key) for key in ("loss", "grad_norm", "learning_rate", "train_loss")}
    return curves | toys.weights(trainer.model)


def assert_same_run(trainer, other):
    np.testing.assert_equal(outcome(trainer), outcome(other))


def steps_in(folder):
    return sorted(int(path.name.removeprefix("checkpoint-")) for path in folder.glob("checkpoint-[0-9]*"))


def warnings_of(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
