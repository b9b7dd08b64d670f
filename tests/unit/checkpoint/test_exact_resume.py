"""A resumed run is the uninterrupted one, to the bit."""

import collections
import functools
import random

import numpy as np
import paddle
import pytest
from paddle.optimizer import lr

from paddletrainer import EarlyStoppingCallback, EMACallback, PruningCallback, TrainerCallback, UserError
from tests import toys
from tests.resuming import assert_same_run, build, run, steps_in

pytestmark = pytest.mark.slow


class Augmented:
    """Rows with noise from every generator."""

    def __init__(self, count=7):
        self.rows, self.read = toys.points(count), []

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.read.append(index)
        noise = random.random() + np.random.rand() + paddle.rand([1]).item()
        return {"x": self.rows[index]["x"] + np.float32(noise), "labels": self.rows[index]["labels"]}


class AugmentedStream(paddle.io.IterableDataset):
    def __iter__(self):
        rows = Augmented()
        return (rows[index] for index in np.random.permutation(len(rows)))


def assert_resumes(tmp_path, steps, make=dict, **settings):
    whole = run(tmp_path / "whole", **make(), **settings)
    for step in steps:
        resumed = run(
            tmp_path / str(step), tmp_path / f"whole/checkpoint-{step}", **make(), **settings | {"save_steps": 0}
        )
        assert_same_run(resumed, whole)
    return whole, resumed


def test_from_inside_a_later_epoch(tmp_path):
    _, resumed = assert_resumes(tmp_path, [11], save_steps=11)
    assert resumed.state.global_step == 24


@pytest.mark.parametrize("rows", [Augmented, AugmentedStream])
@pytest.mark.parametrize("accumulation", [1, 3])
def test_from_every_step(tmp_path, rows, accumulation):
    settings = {"max_steps": 6, "gradient_accumulation_steps": accumulation}
    assert_resumes(tmp_path, range(1, 7), lambda: {"rows": rows()}, **settings)


@pytest.mark.parametrize("rows", [Augmented, AugmentedStream])
def test_with_loader_workers(tmp_path, rows):
    assert_resumes(tmp_path, [3, 4], lambda: {"rows": rows()}, max_steps=6, dataloader_num_workers=2)


def test_with_saves_and_evaluations_by_epoch(tmp_path):
    settings = {"save_strategy": "epoch", "evaluation_strategy": "epoch", "eval_dataset": toys.points(3, seed=1)}
    whole, resumed = assert_resumes(tmp_path, [4, 8], lambda: {"rows": Augmented()}, **settings)
    assert toys.logged(resumed, "eval_loss") == toys.logged(whole, "eval_loss")


def test_with_a_loader_of_ones_own(tmp_path):
    class Own(toys.Trainer):
        def get_train_dataloader(self):
            rows = self.train_dataset
            return [self.data_collator(rows[start : start + 4]) for start in range(0, len(rows), 4)]

    assert_resumes(tmp_path, [3, 5], kind=Own, max_steps=6)


def test_no_skipped_row_is_read(tmp_path):
    whole, rest = Augmented(16), Augmented(16)
    run(tmp_path, rows=whole, save_steps=11)
    run(tmp_path, tmp_path / "checkpoint-11", rows=rest, save_steps=0)
    assert rest.read == whole.read[22:]


def test_ignore_data_skip_starts_the_epoch_again(tmp_path):
    whole, rest = Augmented(16), Augmented(16)
    run(tmp_path, rows=whole, save_steps=11, max_steps=14)
    run(tmp_path, True, rows=rest, save_steps=0, max_steps=14, ignore_data_skip=True)
    assert rest.read == whole.read[16:22]


def test_a_finished_run_makes_no_update(tmp_path):
    whole = run(tmp_path, max_steps=2)
    assert_same_run(run(tmp_path, True, max_steps=2), whole)
    assert steps_in(tmp_path) == [1, 2]


def test_the_same_trainer_can_go_back(tmp_path):
    trainer = run(tmp_path, max_steps=4)
    trainer.train(str(tmp_path / "checkpoint-2"))
    assert_same_run(trainer, run(tmp_path / "other", max_steps=4))


def test_logs_are_means_of_the_steps_that_they_cover(tmp_path):
    rows = [{"labels": float(number)} for number in range(12)]
    settings = {"rows": rows, "max_steps": 12, "logging_steps": 4, "save_steps": 6, "dataloader_shuffle": False}
    run(tmp_path, model=toys.Echo(), per_device_train_batch_size=1, **settings)
    resumed = run(tmp_path, tmp_path / "checkpoint-6", model=toys.Echo(), per_device_train_batch_size=1, **settings)
    assert toys.logged(resumed, "loss") == [1.5, 5.5, 9.5]
    assert toys.logged(resumed, "train_loss") == [5.5]


class Slowing(paddle.optimizer.Momentum):
    """A user's optimizer with state of its own."""

    updates = 0

    def step(self):
        self.updates += 1
        self.set_lr(0.1 / self.updates)
        super().step()

    def state_dict(self):
        return super().state_dict() | {"updates": self.updates}

    def set_state_dict(self, state):
        self.updates = state.pop("updates")
        super().set_state_dict(state)


STANDARD = ["SGD", "Momentum", "Adam", "Adamax", "Adagrad", "Adadelta", "RMSProp", "Lamb", "NAdam", "RAdam", "Rprop"]
OPTIMIZERS = {
    **{name: functools.partial(getattr(paddle.optimizer, name), 0.01) for name in STANDARD},
    "own": functools.partial(Slowing, 0.1),
    "ASGD": functools.partial(paddle.optimizer.ASGD, 0.01, batch_num=3),
    "LBFGS": functools.partial(paddle.optimizer.LBFGS, 0.1, max_iter=3),
    "amsgrad": functools.partial(paddle.optimizer.AdamW, 0.01, amsgrad=True, name="own"),
    "fused": functools.partial(paddle.optimizer.Adam, 0.01, use_multi_tensor=True),
    "groups": lambda parameters: paddle.optimizer.AdamW(
        0.01, parameters=[{"params": parameters[:2], "beta1": 0.5}, {"params": parameters[2:], "learning_rate": 2.0}]
    ),
    "several": lambda parameters: [
        paddle.optimizer.Adam(lr.StepDecay(0.1, 1), parameters=parameters[:2]),
        paddle.optimizer.Momentum(lr.ExponentialDecay(0.1, 0.5), parameters=parameters[2:]),
    ],
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_with_each_optimizer(tmp_path, name):
    def make():
        model = toys.Net()
        return {"model": model, "optimizers": (OPTIMIZERS[name](parameters=model.parameters()), None)}

    assert_resumes(tmp_path, [2], make, max_steps=4, save_steps=2, logging_steps=2)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda: lr.CosineAnnealingDecay(0.1, 5),
        lambda: lr.LinearWarmup(lr.LinearLR(0.1, 5), 2, 0.0, 0.1),
        lambda: lr.CosineAnnealingWarmRestarts(0.1, 2, 2),
        lambda: lr.ReduceOnPlateau(0.1, patience=1, threshold=0.9),
    ],
)
def test_with_each_kind_of_schedule(tmp_path, schedule):
    settings = {"evaluation_strategy": "steps", "eval_steps": 1, "eval_dataset": toys.points(2), "save_steps": 4}
    whole, _ = assert_resumes(tmp_path, [4], lambda: {"optimizers": (None, schedule())}, max_steps=7, **settings)
    assert len(set(toys.logged(whole, "learning_rate"))) > 2


def scaling(path):
    """An edit of the number at this path from an event."""
    *owners, name = path.split(".")

    def edit(event):
        owner = functools.reduce(getattr, owners, event)
        table = owner if isinstance(owner, dict) else vars(owner)
        table[name] *= 0.7

    return edit


def lbfgs(model):
    return paddle.optimizer.LBFGS(0.1, max_iter=2, parameters=model.parameters()), None


@pytest.mark.parametrize(
    ("optimizers", "edit"),
    [
        (toys.sgd, lambda event: event.optimizer.set_lr(0.7 * event.optimizer.get_lr())),
        (lbfgs, scaling("optimizer.learning_rate")),
        (toys.sgd, scaling("model.first.weight.optimize_attr.learning_rate")),
        (lambda model: (None, None), scaling("lr_scheduler.base_lr")),
        (lambda model: (None, None), scaling("lr_scheduler.last_lr")),
        (
            lambda model: (None, lr.LinearWarmup(lr.StepDecay(0.1, 2), 1, 0.0, 0.1)),
            scaling("lr_scheduler.learning_rate.base_lr"),
        ),
    ],
)
def test_with_rates_that_a_callback_edits(tmp_path, optimizers, edit):
    def make():
        model = toys.Net()
        return {
            "model": model,
            "optimizers": optimizers(model),
            "callbacks": [toys.on(train_begin=edit), toys.on(train_begin=edit, step_end=edit)],
        }

    whole = run(tmp_path / "a", **make(), max_steps=5, save_steps=2)
    assert_same_run(run(tmp_path / "b", tmp_path / "a/checkpoint-2", **make(), max_steps=5, save_steps=3), whole)
    assert_same_run(run(tmp_path / "b", True, **make(), max_steps=5, save_steps=0), whole)


def test_the_same_trainer_goes_back_to_the_rates_of_then(tmp_path):
    edit = toys.on(step_end=lambda event: event.state.global_step > 1 and scaling("optimizer._learning_rate")(event))
    model = toys.Net()
    trainer = run(tmp_path, model=model, optimizers=toys.sgd(model), callbacks=[edit], max_steps=4)
    for step in (1, 2):
        trainer.train(str(tmp_path / f"checkpoint-{step}"))
        assert toys.logged(trainer, "learning_rate") == pytest.approx([0.1, 0.1, 0.07, 0.049])


def test_with_running_statistics_and_a_criterion_that_learns(tmp_path):
    class Weighted(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.scale = self.create_parameter([2], default_initializer=paddle.nn.initializer.Constant(1.0))

        def forward(self, prediction, labels):
            return (self.scale * (prediction - labels) ** 2).mean()

    def make():
        model, criterion = toys.Net(batch_norm=True), Weighted()
        optimizer = paddle.optimizer.Adam(0.1, parameters=model.parameters() + criterion.parameters())
        return {"model": model, "criterion": criterion, "optimizers": (optimizer, None)}

    assert_resumes(tmp_path, [2], make, max_steps=4)


@pytest.mark.parametrize("in_background", [False, True])
def test_with_tensors_of_odd_kinds(tmp_path, in_background):
    def make():
        model = toys.Net()
        model.gain = model.create_parameter([], default_initializer=paddle.nn.initializer.Constant(1.0))
        model.register_buffer("calls", paddle.zeros([], "int64"))
        model.register_buffer("flags", paddle.to_tensor([True, False]))
        model.register_buffer("nothing", paddle.zeros([0, 3]))

        def scale(layer, inputs, output):
            model.calls += 1
            return output * model.gain

        model.second.register_forward_post_hook(scale)
        return {"model": model}

    _, resumed = assert_resumes(tmp_path, [2], make, max_steps=3, use_async_save=in_background)
    assert resumed.model.calls.item() == 3


def test_with_a_parameter_that_is_unfrozen_later(tmp_path):
    def freeze(event):
        event.model.first.weight.stop_gradient = event.state.global_step < 2

    assert_resumes(tmp_path, [1, 3], lambda: {"callbacks": [toys.on(train_begin=freeze, step_end=freeze)]}, max_steps=4)


def test_with_a_loss_scale_that_has_fallen(tmp_path):
    whole, resumed = assert_resumes(tmp_path, [3], max_steps=8, fp16=True, scale_loss=2.0**129)
    assert resumed.scaler.state_dict() == whole.scaler.state_dict()
    assert whole.scaler.value < 2.0**128


def test_early_stopping_keeps_its_count(tmp_path):
    def train(resume):
        trainer = build(
            tmp_path,
            callbacks=[EarlyStoppingCallback(3)],
            eval_dataset=toys.points(2),
            compute_metrics=lambda _: {"score": 1 / trainer.state.global_step},
            evaluation_strategy="steps",
            eval_steps=1,
            metric_for_best_model="score",
            load_best_model_at_end=True,
        )
        return trainer.train(resume).global_step

    assert [train(None), train(tmp_path / "checkpoint-3"), train(True)] == [4, 4, 4]


def test_averages_and_masks_go_on(tmp_path):
    def make():
        return {"callbacks": [EMACallback(0.5), EMACallback(0.9), PruningCallback(0.5, end_step=2)]}

    trainers = assert_resumes(tmp_path, [3], make, max_steps=5)
    whole, resumed = (
        [
            {name: average.numpy() for name, average in each.averages.items()}
            for each in trainer.callback_handler.callbacks
            if isinstance(each, EMACallback)
        ]
        for trainer in trainers
    )
    np.testing.assert_equal(resumed, whole)
    assert (trainers[1].model.first.weight == 0).sum() == 12


class Keeper(TrainerCallback):
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_a_callback_gets_back_what_it_gave(tmp_path):
    plain = {
        "nested": [1, (2.5, None), {"a", "b"}, b"\0\xff", True, 10**30],
        "keys": {3: "three", (1, 2): "pair"},
        "$array": "text",
        "far": float("-inf"),
        "narrow": np.float32(0.1),
    }
    arrays = {"array": np.arange(6, dtype="int16").reshape(2, 3).T, "empty": np.zeros((0, 2)), "zero": np.array(1.5)}
    tensor = paddle.to_tensor([1.5]).astype("bfloat16")
    run(tmp_path, max_steps=1, callbacks=[Keeper({"plain": plain, "arrays": arrays, "tensor": tensor})])
    run(tmp_path, True, max_steps=1, callbacks=[back := Keeper()])
    assert back.state["plain"] == plain
    assert type(back.state["plain"]["narrow"]) is np.float32
    for name, array in arrays.items():
        np.testing.assert_array_equal(back.state["arrays"][name], array, strict=True)
    assert back.state["tensor"].dtype == paddle.bfloat16
    assert back.state["tensor"].astype("float32").tolist() == [1.5]


def test_state_that_is_not_plain_data_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"Keeper.* holds a deque"):
        run(tmp_path, callbacks=[Keeper({"recent": collections.deque()})])
    assert steps_in(tmp_path) == []


def test_an_epochs_log_is_whole_after_a_resume_from_its_last_step(tmp_path):
    settings = {"logging_strategy": "epoch", "num_train_epochs": 2, "save_steps": 8}
    whole = run(tmp_path / "a", **settings)
    assert_same_run(run(tmp_path / "b", tmp_path / "a/checkpoint-8", **settings), whole)
