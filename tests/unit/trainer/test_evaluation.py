import tracemalloc

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose, assert_equal

from paddletrainer import EarlyStoppingCallback, Trainer, UserError
from tests.toys import (
    Bigram,
    Echo,
    Net,
    Padding,
    Stream,
    bigram_loss_and_gradient,
    build,
    line_rows,
    logged,
    points,
)

SEVEN = [{"labels": float(number)} for number in range(7)]


@pytest.mark.parametrize("source", [list, Stream])
@pytest.mark.parametrize("count", [1, 7])
def test_each_row_counts_once_and_in_order(tmp_path, source, count):
    def metrics(prediction):
        assert_equal(prediction, [np.arange(count)] * 2)
        return {"rows": np.int64(len(prediction.predictions)), "eval_named": 1}

    trainer = build(tmp_path, Echo(), compute_metrics=metrics, per_device_eval_batch_size=2)
    found = trainer.evaluate(source(SEVEN[:count]))
    assert (found["eval_loss"], found["eval_rows"], found["eval_named"]) == ((count - 1) / 2, count, 1)
    assert {"eval_runtime", "eval_samples_per_second", "eval_steps_per_second"} < found.keys()


@pytest.mark.parametrize("batch", [1, 2, 6])
def test_rows_of_unequal_length_are_weighted_by_tokens_and_padded(tmp_path, batch):
    rows = [{"input_ids": [1] * length, "labels": [length % 4] * length} for length in (3, 3, 5, 5, 2, 2)]
    rows[1] = {"input_ids": [1] * 3, "labels": [-100] * 3}
    model = Bigram(4)
    output = build(tmp_path, model, tokenizer=Padding(), per_device_eval_batch_size=batch).predict(rows)
    assert (output.predictions.shape, output.label_ids.shape) == ((6, 5, 4), (6, 5))
    assert output.label_ids[4].tolist() == [2, 2, -100, -100, -100]
    assert batch == 6 or (output.predictions[4, 2:] == -100).all()
    assert output.metrics["test_loss"] == pytest.approx(bigram_loss_and_gradient(model.table.weight.numpy(), rows)[0])


def count_correct(totals):
    def by_batch(prediction, compute_result):
        totals.append((prediction.predictions.argmax(-1) == prediction.label_ids).sum())
        return {"correct": sum(totals)} if compute_result else None

    return by_batch


@pytest.mark.parametrize("saving", ["no metrics", "argmax", "by batch"])
def test_logits_are_kept_only_when_needed(tmp_path, saving):
    rows = [{"input_ids": ids, "labels": ids} for ids in np.random.RandomState(0).randint(0, 256, (128, 64))]
    model = Bigram(256)
    model.table.weight.set_value(paddle.eye(256))
    settings = {
        "no metrics": {},
        "argmax": {
            "preprocess_logits_for_metrics": lambda logits, labels: logits.argmax(-1),
            "compute_metrics": lambda found: {"correct": (found.predictions == found.label_ids).sum()},
        },
        "by batch": {"batch_eval_metrics": True, "compute_metrics": count_correct([])},
    }[saving]
    trainer = build(tmp_path, model, per_device_eval_batch_size=4, **settings)
    tracemalloc.start()
    metrics = trainer.evaluate(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 128 * 64 * 256 * 4 / 4
    assert metrics["eval_loss"] == pytest.approx(np.log(255 + np.e) - 1)
    assert saving == "no metrics" or metrics["eval_correct"] == 128 * 64


def test_prediction_with_metrics_by_batch_returns_both(tmp_path):
    rows = [{"input_ids": [1, 2], "labels": [1, 3]}] * 5
    model = Bigram(4)
    model.table.weight.set_value(paddle.eye(4))
    settings = {"batch_eval_metrics": True, "compute_metrics": count_correct([]), "per_device_eval_batch_size": 2}
    output = build(tmp_path, model, **settings).predict(rows)
    assert (output.predictions.shape, output.metrics["test_correct"]) == ((5, 2, 4), 5)


SETS = {"a": [{"labels": 1.0}], "b": [{"labels": 3.0}]}


@pytest.mark.parametrize(("metric", "best"), [("a_loss", 1.0), ("eval_b_loss", 3.0)])
def test_either_of_several_sets_can_choose_the_best(tmp_path, metric, best):
    trainer = build(tmp_path, Echo(), SEVEN[:2], eval_dataset=SETS, do_eval=True, metric_for_best_model=metric)
    trainer.train()
    assert (logged(trainer, "eval_a_loss"), logged(trainer, "eval_b_loss")) == ([1.0], [3.0])
    assert trainer.state.best_metric == best
    assert {"eval_a_loss", "eval_b_loss"} < trainer.evaluate().keys()


def test_an_unknown_metric_lists_those_there_are(tmp_path):
    with pytest.raises(UserError, match=r"eval_a_loss.*eval_b_loss"):
        build(tmp_path, Echo(), SEVEN, eval_dataset=SETS, do_eval=True, metric_for_best_model="f1").train()


@pytest.mark.parametrize(
    ("scores", "patience", "threshold", "stop", "best"),
    [
        ([0.9, 0.8, 0.7, 0.6], 1, 0, 2, 0.9),
        ([0.5, 0.4, 0.6, 0.5, 0.5, 0.9], 2, 0, 5, 0.6),
        ([0.5, 0.55, 0.6, 0.9], 2, 0.1, 3, 0.6),
        ([float("nan"), 0.5, float("nan"), 0.4, 0.9], 2, 0, 4, 0.5),
    ],
)
def test_early_stopping_follows_every_evaluation(tmp_path, scores, patience, threshold, stop, best):
    left = iter(scores)
    trainer = build(
        tmp_path,
        Echo(),
        SEVEN * 2,
        eval_dataset=SEVEN,
        compute_metrics=lambda prediction: {"score": next(left)},
        callbacks=[EarlyStoppingCallback(patience, threshold)],
        do_eval=True,
        metric_for_best_model="score",
        load_best_model_at_end=True,
        save_strategy="steps",
        save_steps=4,
    )
    assert trainer.train().global_step == stop
    assert trainer.state.best_metric == best
    assert trainer.state.best_model_checkpoint == str(tmp_path / f"checkpoint-{scores.index(best) + 1}")


def test_prediction_needs_neither_labels_nor_metrics(tmp_path):
    model, rows = Net(dropout=0.5), [{"x": row["x"]} for row in points(5)]
    output = build(tmp_path, model, per_device_eval_batch_size=2).predict(Stream(rows))
    model.eval()
    assert_allclose(output.predictions, model(paddle.to_tensor([row["x"] for row in rows])).numpy(), atol=1e-6)
    assert output.label_ids is None
    assert "test_loss" not in output.metrics


@pytest.mark.parametrize(
    ("shape", "predictions"),
    [
        (lambda loss, logits: loss, None),
        (lambda loss, logits: [loss, logits], [2.0]),
        (lambda loss, logits: {"hidden": logits, "loss": loss, "logits": logits}, [2.0]),
        (lambda loss, logits: (loss, logits, logits + 1), ([2.0], [3.0])),
    ],
)
def test_any_shape_of_outputs_trains_and_evaluates(tmp_path, shape, predictions):
    class Shaped(Echo):
        def forward(self, x, labels):
            return shape(*super().forward(labels))

    trainer = build(tmp_path, Shaped(), line_rows(2))
    assert trainer.train().training_loss == 2.0
    output = trainer.predict(line_rows(1), ignore_keys=["hidden"])
    assert output.metrics["test_loss"] == 2.0
    assert_equal(output.predictions, predictions)


def test_a_model_that_needs_no_labels_has_an_evaluation_loss(tmp_path):
    class Autoencoder(Echo):
        def forward(self, x):
            return x.mean()

    assert build(tmp_path, Autoencoder()).evaluate([{"x": 1.0}, {"x": 2.0}])["eval_loss"] == 1.5


@pytest.mark.parametrize("names", [None, ["start_positions", "end_positions"]])
def test_a_criterion_and_the_metrics_get_all_labels(tmp_path, names):
    class TinyForQuestionAnswering(Echo):
        def forward(self, x):
            return x + 0 * self.w, x + 1

    trainer = build(
        tmp_path,
        TinyForQuestionAnswering(),
        criterion=lambda outputs, labels: (outputs[0] * (labels[1] - labels[0]).astype("float32")).mean(),
        label_names=names,
    )
    output = trainer.predict([{"x": 2.0, "start_positions": 1, "end_positions": 4}])
    assert_equal((output.predictions, output.label_ids), (([2.0], [3.0]), ([1], [4])))
    assert output.metrics["test_loss"] == 6.0


@pytest.mark.parametrize("training", [False, True])
def test_evaluation_restores_the_mode_of_each_layer(tmp_path, training):
    model = Net()
    model.train() if training else model.eval()
    model.dropout.training = not training
    build(tmp_path, model).evaluate(points(2))
    assert (model.training, model.first.training, model.dropout.training) == (training, training, not training)


def test_a_live_iterator_goes_on_where_the_last_loop_stopped(tmp_path):
    trainer = build(tmp_path, Echo(), per_device_eval_batch_size=2)
    batches = trainer.get_eval_dataloader(SEVEN)()
    outputs = [trainer.evaluation_loop(batches, "Evaluation", max_eval_iters=2) for _ in range(2)]
    assert [output.predictions.tolist() for output in outputs] == [[0, 1, 2, 3], [4, 5, 6]]


def test_a_missing_or_empty_evaluation_set_is_an_error(tmp_path):
    trainer = build(tmp_path, Echo(), SEVEN, do_eval=True)
    with pytest.raises(UserError, match="no eval_dataset"):
        trainer.train()
    assert trainer.state.global_step == 0
    with pytest.raises(UserError, match="empty"):
        trainer.evaluate([])


class RowLosses(Echo):
    def forward(self, labels):
        return labels + 0 * self.w, 2 * labels


@pytest.mark.parametrize(
    "compute_loss",
    [
        None,
        lambda outputs: (outputs[0].mean(), outputs),
        lambda outputs: (outputs[0].mean(), outputs[1]),
        lambda outputs: (outputs[0].mean().reshape([1]), outputs[1:]),
    ],
)
def test_a_loss_for_each_row_is_averaged_and_is_no_prediction(tmp_path, compute_loss):
    trainer = build(tmp_path, RowLosses(), per_device_eval_batch_size=2)
    if compute_loss:
        trainer.compute_loss = lambda *given, return_outputs: compute_loss(
            Trainer.compute_loss(trainer, *given, True)[1]
        )
    output = trainer.predict([{"labels": float(number)} for number in range(7)])  # the last batch has one row
    assert output.metrics["test_loss"] == 3
    assert_equal(output.predictions, 2 * np.arange(7))


@pytest.mark.parametrize("weighting", ["auto", "tokens"])
def test_prediction_counts_no_labels_where_there_are_none(tmp_path, weighting):
    model = Net()
    model.loss_count = lambda inputs: len(inputs["labels"])
    rows = [{"x": row["x"]} for row in points(3)]
    assert build(tmp_path, model, loss_weighting=weighting).predict(rows).predictions.shape == (3, 2)
