"""Classifiers and hidden states on an accelerator: their results in 16 bits, and that they never read the device."""

import numpy as np
import paddle
import pytest

from paddletrainer.models import AutoModelForSequenceClassification
from tests import simulator
from tests.unit.models import tiny
from tests.unit.models.test_accelerator import BATCH, TOLERANCES, assert_near, on_cpu, values

pytestmark = [] if paddle.device.cuda.device_count() else [pytest.mark.simulator]

LABELS = {
    "single_label_classification": [1, -100, 0],
    "multi_label_classification": [[1, 0], [0, 0], [1, 1]],
    "regression": [[0.5, -1], [2, 0], [1, 3]],
}


def build(problem_type, dtype):
    model = AutoModelForSequenceClassification.from_pretrained(
        tiny.REFERENCE / "llama", dtype, problem_type=problem_type, pad_token_id=0
    )
    model.load_weights({"score.weight": np.random.default_rng(0).normal(0, 0.2, model.score.weight.shape)})
    return model


def both_passes(model):
    outputs = model(BATCH["input_ids"], labels=LABELS[model.config.problem_type], output_hidden_states=True)
    (outputs.loss + outputs.hidden_states[1].astype(outputs.loss.dtype).square().mean()).backward()
    return outputs


def results(model):
    loss, logits, states = both_passes(model)
    gradients = np.concatenate([values(each.grad).ravel() for each in model.parameters()])
    return {
        "loss": values(loss),
        "logits": values(logits),
        "states": values(paddle.stack(states)),
        "gradients": gradients,
    }


@pytest.mark.parametrize(("problem_type", "dtype"), list(zip(LABELS, TOLERANCES, strict=True)))
def test_results_and_gradients(problem_type, dtype):
    with on_cpu():
        expected = results(build(problem_type, "float64"))
    assert_near(results(build(problem_type, dtype)), expected, dtype)
    with paddle.amp.auto_cast(dtype="bfloat16"):
        assert_near(results(build(problem_type, "float32")), expected, "bfloat16")


@pytest.mark.simulator
@pytest.mark.parametrize("problem_type", LABELS)
def test_a_pass_does_not_read_the_device(problem_type):
    model = build(problem_type, "bfloat16")
    with simulator.measure() as report:
        logits = both_passes(model).logits
    assert report.downloads == 0 and logits.dtype == paddle.float32
