import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddletrainer import Trainer, UserError, report_loss_parts
from tests.toys import (
    Bigram,
    Echo,
    Line,
    Padding,
    Stream,
    bigram_loss_and_gradient,
    build,
    logged,
    numbered_rows,
    sgd,
)


class OwnStep(Trainer):
    def training_step(self, model, inputs):
        loss = self.compute_loss(model, inputs) / self.args.gradient_accumulation_steps
        loss.backward()
        return loss.detach()


class StepWithoutComputeLoss(Trainer):
    def training_step(self, model, inputs):
        loss = model(inputs.pop("input_ids"), inputs.pop("labels"))[0] / self.args.gradient_accumulation_steps
        loss.backward()
        return loss.detach()


class StepThroughSuper(Trainer):
    def training_step(self, model, inputs, step_control=0):
        return super().training_step(model, inputs, step_control)


pairs = st.lists(st.tuples(st.integers(0, 6), st.sampled_from([-100, *range(7)])), min_size=1, max_size=5)
token_rows = st.lists(
    pairs.map(lambda row: {"input_ids": [pair[0] for pair in row], "labels": [pair[1] for pair in row]}),
    min_size=1,
    max_size=14,
)


@pytest.mark.parametrize("kind", [Trainer, OwnStep, StepWithoutComputeLoss, StepThroughSuper])
@given(rows=token_rows, batch=st.integers(1, 4), accumulation=st.integers(1, 4))
def test_each_update_equals_one_large_batch(tmp_path_factory, kind, rows, batch, accumulation):
    model = Bigram()
    table, losses = model.table.weight.numpy().astype("float64"), []
    order = np.random.RandomState(42).permutation(len(rows))
    for start in range(0, len(rows), batch * accumulation):
        window = [rows[index] for index in order[start : start + batch * accumulation]]
        if any(label >= 0 for row in window for label in row["labels"]):
            loss, gradient = bigram_loss_and_gradient(table, window)
            table -= 0.1 * gradient
            losses.append(loss)

    trainer = build(
        tmp_path_factory.mktemp("run"),
        model,
        rows,
        kind,
        tokenizer=Padding(),
        optimizers=sgd(model),
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=accumulation,
    )
    trainer.train()
    np.testing.assert_allclose(model.table.weight.numpy(), table, atol=1e-6)
    np.testing.assert_allclose(logged(trainer, "loss"), losses, atol=1e-6)


@given(count=st.integers(1, 20), batch=st.integers(1, 5), accumulation=st.integers(1, 4), streamed=st.booleans())
def test_each_row_is_used_once_an_epoch(tmp_path_factory, count, batch, accumulation, streamed):
    model, rows, per_epoch = Line(), numbered_rows(count), -(-count // (batch * accumulation))
    length = {"max_steps": 2 * per_epoch} if streamed else {"num_train_epochs": 2}
    trainer = build(
        tmp_path_factory.mktemp("run"),
        model,
        Stream(rows) if streamed else rows,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=accumulation,
        **length,
    )
    assert trainer.train().global_step == 2 * per_epoch
    assert sorted(model.seen[:count]) == sorted(model.seen[count:]) == list(range(count))
    assert trainer.state.consumed_samples == 2 * count


def test_the_short_last_window_gets_its_own_update(tmp_path):
    rows = [{"labels": float(number)} for number in range(14)]
    trainer = build(tmp_path, Echo(), rows, gradient_accumulation_steps=3, num_train_epochs=2, dataloader_shuffle=False)
    trainer.train()
    assert logged(trainer, "loss") == pytest.approx([2.5, 8.5, 12.5] * 2)
    assert trainer.state.epoch == 2.0


class GivenLosses(Echo):
    def forward(self, mean, labels):
        report_loss_parts({"doubled": 2 * mean.sum()})
        return mean.sum() + 0 * self.w


class CountsForItself(GivenLosses):
    def loss_count(self, inputs):
        return {1.0: 3, 3.0: 1}[inputs["mean"].item()]


UNEVEN = [{"mean": 1.0, "labels": [1, 1, -100, -100, -100, -100]}, {"mean": 3.0, "labels": [1] * 6}]


@pytest.mark.parametrize(
    ("model", "weighting", "loss"),
    [
        (GivenLosses, "auto", 2.5),
        (GivenLosses, "tokens", 2.5),
        (GivenLosses, "rows", 2.0),
        (GivenLosses, "batches", 2.0),
        (CountsForItself, "auto", 1.5),
        (CountsForItself, "tokens", 2.5),
    ],
)
def test_losses_and_their_parts_are_weighted_alike(tmp_path, model, weighting, loss):
    sizes = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1, "gradient_accumulation_steps": 2}
    trainer = build(tmp_path, model(), UNEVEN, loss_weighting=weighting, **sizes)
    trainer.train()
    metrics = trainer.evaluate(UNEVEN)
    assert [*logged(trainer, "loss"), metrics["eval_loss"]] == pytest.approx([loss, loss])
    assert [*logged(trainer, "doubled"), metrics["eval_doubled"]] == pytest.approx([2 * loss, 2 * loss])


def test_parts_may_come_in_the_outputs(tmp_path):
    class Parts(Echo):
        def forward(self, labels):
            return {"loss": labels.mean() + 0 * self.w, "loss_parts": {"half": labels.mean() / 2}}

    trainer = build(
        tmp_path, Parts(), [{"labels": 1.0}, {"labels": 3.0}], per_device_train_batch_size=1, logging_steps=2
    )
    trainer.train()
    assert logged(trainer, "half") == [1.0]


def test_token_weighting_without_token_labels_is_an_error(tmp_path):
    with pytest.raises(UserError, match="sequence axis"):
        build(tmp_path, Line(), numbered_rows(2), loss_weighting="tokens").train()


def test_a_loss_that_is_not_one_number_is_an_error(tmp_path):
    with pytest.raises(UserError, match=r"shape \[2\]"):
        build(tmp_path, paddle.nn.Sequential(Line()), [{"x": 1.0}] * 2, kind=Logits).train()


class Logits(Trainer):
    def compute_loss(self, model, inputs):
        return super().compute_loss(lambda x: x * model[0].w, inputs)


def test_a_part_may_have_a_value_for_each_row_but_not_the_name_of_the_whole(tmp_path):
    class Reporting(Line):
        def forward(self, x, labels):
            report_loss_parts({"x": x})
            return super().forward(x, labels)

    trainer = build(tmp_path, Reporting(), numbered_rows(2), max_steps=1)
    trainer.train()
    assert logged(trainer, "x") == [0.5]
    with pytest.raises(UserError, match="another name"):
        report_loss_parts({"loss": 1.0})
