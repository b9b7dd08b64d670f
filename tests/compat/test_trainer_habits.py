"""What PaddleNLP's scripts and its own tests take for granted of a Trainer."""

from unittest import mock

import numpy as np
import pytest

from paddletrainer import CallbackHandler, DefaultFlowCallback, PrinterCallback, Trainer, TrainerCallback
from paddletrainer.callbacks.trackers.files import MetricsFileCallback
from tests.toys import Line, build, line_rows, logged, on, weights


def test_scripts_see_only_the_callbacks_that_paddlenlp_has(tmp_path):
    settings = {"count_trained_tokens": True, "metrics_output_path": str(tmp_path / "ranks"), "max_steps": 1}
    trainer = build(tmp_path, Line(), line_rows(2), callbacks=[TrainerCallback], **settings)
    assert [*map(type, trainer.callback_handler.callbacks)] == [DefaultFlowCallback, TrainerCallback, PrinterCallback]
    trainer.train()
    for path in ("metrics.jsonl", "ranks/metrics_rank0.json"):
        assert '"loss": 4.0' in (tmp_path / path).read_text()


def test_a_callback_that_is_put_first_adds_to_the_metrics_file_under_a_new_handler_too(tmp_path):
    trainer = build(tmp_path, Line(), line_rows(2))
    listed = [on(log=lambda event: event.logs.update(own=7)), *trainer.callback_handler.callbacks]
    trainer.callback_handler = CallbackHandler(listed, trainer.model, None, None, None)
    trainer.train()
    assert '"own": 7' in (tmp_path / "metrics.jsonl").read_text()


def test_an_internal_callback_can_be_removed_by_its_class(tmp_path):
    trainer = build(tmp_path, Line(), line_rows(2))
    trainer.remove_callback(MetricsFileCallback)
    trainer.train()
    assert not (tmp_path / "metrics.jsonl").exists()


def test_a_second_callback_of_one_class_is_announced_through_the_modules_logger(tmp_path):
    with mock.patch("paddletrainer.trainer.logger.warning") as warning:
        build(tmp_path, Line(), callbacks=[TrainerCallback, TrainerCallback])
    assert str(TrainerCallback) in warning.call_args.args[0]


def tensorboard_losses(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [each.value for each in EventAccumulator(str(folder)).Reload().Scalars("train/loss")]


def visualdl_losses(folder):
    from visualdl import LogReader

    return [each.value for each in LogReader(file_path=str(*folder.iterdir())).get_data("scalar", "train/loss")]


@pytest.mark.slow
@pytest.mark.parametrize(("board", "read"), [("tensorboard", tensorboard_losses), ("visualdl", visualdl_losses)])
def test_scalars_are_on_disk_after_each_log(tmp_path, board, read):
    found = []
    reader = on(log=lambda event: found.append(read(tmp_path / "runs")))
    trainer = build(tmp_path, Line(), line_rows(6), callbacks=[reader], report_to=board)
    trainer.train()
    losses = logged(trainer, "loss")
    assert found[:3] == [pytest.approx(losses[:count]) for count in (1, 2, 3)]


@pytest.mark.parametrize("loss_only", [False, True])
def test_predict_keeps_no_outputs_under_prediction_loss_only(tmp_path, loss_only):
    output = build(tmp_path, Line(), prediction_loss_only=loss_only).predict(line_rows(3))
    assert output.metrics["test_loss"] == 4.0
    assert (output.predictions is None, output.label_ids is None) == (loss_only, loss_only)


@pytest.mark.parametrize("number", [float, np.float32, np.array])
def test_a_training_step_may_return_a_plain_number(tmp_path, number):
    class Deferring(Trainer):
        def training_step(self, model, inputs, step_control=0):
            if step_control == 0:
                self.deferred = inputs
                return 0
            return number(sum(Trainer.training_step(self, model, each).item() for each in (self.deferred, inputs)))

    plain, deferring = (
        build(tmp_path, Line(), line_rows(8), kind, gradient_accumulation_steps=2, learning_rate=0.1)
        for kind in (Trainer, Deferring)
    )
    plain.train(), deferring.train()
    assert logged(deferring, "loss") == pytest.approx(logged(plain, "loss"))
    np.testing.assert_equal(weights(deferring.model), weights(plain.model))
