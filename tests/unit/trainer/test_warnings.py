"""A warning is given once in each run, however many runs a process makes."""

import numpy as np
import paddle
import pytest

from paddletrainer import Trainer, TrainingArguments
from paddletrainer.monitoring.messages import warn_once
from tests.toys import Line


class WithUncalledHook(Trainer):
    def _print_timer(self):
        pass


def test_each_trainer_is_warned_even_with_the_same_arguments(tmp_path, caplog):
    args = TrainingArguments(str(tmp_path))
    for _ in range(2):
        WithUncalledHook(Line(), args=args)
    assert caplog.text.count("never calls") == 2


def test_a_run_hears_a_warning_once_from_its_arguments_to_its_end(tmp_path, caplog):
    for run in (1, 2):
        args = TrainingArguments(str(tmp_path), virtual_pp_degree=2)
        warn_once("This is found as the model loads, and again in training.")
        Trainer(Line(), args=args)
        warn_once("This is found as the model loads, and again in training.")
        assert (caplog.text.count("again in training"), caplog.text.count("has no effect")) == (run, run)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_layer_norm_is_named_exactly_if_paddle_passes_a_wrong_gradient_through_it(tmp_path, caplog, is_frozen):
    args = TrainingArguments(str(tmp_path), max_steps=1)
    model = paddle.nn.Sequential(paddle.nn.Linear(4, 4), paddle.nn.LayerNorm(4))
    model[1].weight.set_value(paddle.linspace(0.5, 2, 4))

    def gradient(frozen):
        model[1].weight.stop_gradient = frozen
        x = paddle.to_tensor([[1.0, 2.0, 4.0, 8.0]], stop_gradient=False)
        model[1](x)[0, 0].backward()
        model.clear_gradients()
        return x.grad.numpy()

    is_wrong = not np.allclose(gradient(False), gradient(is_frozen), atol=1e-6)
    rows = [{"input": [1.0, 2.0, 4.0, 8.0], "labels": [0.0] * 4}] * 8
    Trainer(model, paddle.nn.MSELoss(), args, train_dataset=rows).train()
    if paddle.get_device() == "cpu":  # The simulator computes with the CPU's kernels, which a real card does not.
        assert ("LayerNorm layers are frozen: 1" in caplog.text) == is_wrong
    else:
        assert "LayerNorm" not in caplog.text
