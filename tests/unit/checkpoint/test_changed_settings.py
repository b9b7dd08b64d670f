import numpy as np
import paddle
import pytest
from paddle.optimizer import lr

from paddletrainer import UserError
from tests import toys
from tests.resuming import build, run, stop_at, warnings_of

FOUR_OF_EIGHT = {"max_steps": 8, "save_steps": 4, "learning_rate": 0.1}


def with_own(kind, parameters=slice(None), **keywords):
    model = toys.Net()
    schedule = lr.LinearWarmup(0.1, 2, 0.0, 0.1)
    return {"model": model, "optimizers": (kind(schedule, parameters=model.parameters()[parameters], **keywords), None)}


@pytest.mark.parametrize(
    ("before", "make", "reason"),
    [
        ({}, lambda: with_own(paddle.optimizer.Momentum), "AdamW, and this run uses Momentum"),
        ({}, lambda: with_own(paddle.optimizer.Adam), "AdamW, and this run uses Adam"),
        ({}, lambda: with_own(paddle.optimizer.AdamW, amsgrad=True), "moment2_max"),
        ({}, lambda: with_own(paddle.optimizer.AdamW, slice(2, None)), "first.bias, first.weight"),
        ({"ignore_save_lr_and_optim": True}, lambda: with_own(paddle.optimizer.AdamW), "no optimizer state"),
    ],
)
def test_optimizer_and_schedule_start_afresh_together(tmp_path, caplog, before, make, reason):
    rows = toys.points(1) * 16
    stopped = run(tmp_path, model=toys.Net(), rows=rows, callbacks=[stop_at(4)], **FOUR_OF_EIGHT, **before)
    resumed = run(tmp_path, True, rows=rows, **make(), **FOUR_OF_EIGHT)
    (warning,) = warnings_of(caplog)
    assert reason in warning
    assert toys.logged(resumed, "learning_rate")[4:] == pytest.approx([0, 0.05, 0.1, 0.1])

    fresh = build(tmp_path / "fresh", rows=rows, **make(), max_steps=4)
    fresh.model.set_state_dict(stopped.model.state_dict())
    fresh.train()
    np.testing.assert_equal(toys.weights(resumed.model), toys.weights(fresh.model))


def test_state_that_an_optimizer_makes_only_in_its_step_is_not_lost_in_silence(tmp_path, caplog):
    class Late(paddle.optimizer.SGD):
        def step(self):
            self._add_accumulator("trace", self._parameter_list[0])
            super().step()

    run(tmp_path, max_steps=1, **with_own(Late))
    run(tmp_path, True, max_steps=2, **with_own(Late))
    assert ["keeps trace, and _create_accumulators" in each for each in warnings_of(caplog)] == [True]


def test_ignore_load_lr_and_optim_takes_the_weights_alone(tmp_path):
    stopped = run(tmp_path / "a", max_steps=4)
    resumed = run(tmp_path / "b", tmp_path / "a/checkpoint-4", max_steps=1, ignore_load_lr_and_optim=True)
    assert toys.logged(resumed, "learning_rate") == [0]
    np.testing.assert_equal(toys.weights(resumed.model), toys.weights(stopped.model))


@pytest.mark.parametrize("was_edited", [False, True])
def test_a_rate_that_is_set_up_anew_wins(tmp_path, caplog, was_edited):
    model, edit = toys.Net(), toys.on(step_end=lambda event: event.optimizer.set_lr(0.01))
    run(tmp_path, model=model, optimizers=toys.sgd(model, 0.1), callbacks=[edit] * was_edited, max_steps=1)
    resumed = run(tmp_path, True, model=model, optimizers=toys.sgd(model, 0.2), max_steps=2)
    assert toys.logged(resumed, "learning_rate") == [0.1, 0.2]
    assert ["optimizer/0" in each for each in warnings_of(caplog)] == [True] * was_edited


def test_more_steps_extend_the_schedule(tmp_path):
    run(tmp_path, max_steps=4, learning_rate=0.1, warmup_steps=0)
    resumed = run(tmp_path, True, max_steps=8, learning_rate=0.1, warmup_steps=0)
    assert toys.logged(resumed, "learning_rate")[4:] == pytest.approx([0.05, 0.0375, 0.025, 0.0125])


def test_more_steps_extend_a_schedule_that_builds_on_its_last_rate(tmp_path):
    run(tmp_path, max_steps=4, optimizers=(None, lr.CosineAnnealingDecay(0.1, 4)))
    resumed = run(tmp_path, True, max_steps=8, optimizers=(None, lr.CosineAnnealingDecay(0.1, 8)))
    expected = 0.05 * (1 + np.cos(np.pi * np.arange(4, 8) / 8))
    assert toys.logged(resumed, "learning_rate")[4:] == pytest.approx(expected)


def test_another_global_batch_goes_on_from_the_next_row(tmp_path, caplog):
    settings = {"rows": toys.numbered_rows(48), "num_train_epochs": 1, "save_steps": 3, "learning_rate": 1e-4}
    first = run(tmp_path, model=toys.Line(), per_device_train_batch_size=4, callbacks=[stop_at(3)], **settings)
    second = run(tmp_path, True, model=toys.Line(), per_device_train_batch_size=2, **settings)
    assert sorted(first.model.seen + second.model.seen) == list(range(48))
    assert second.state.global_step == 21
    assert ["from 4 to 2" in warning for warning in warnings_of(caplog)] == [True]


def test_another_seed_is_pointed_out(tmp_path, caplog):
    run(tmp_path, max_steps=1)
    run(tmp_path, True, max_steps=2, seed=1)
    assert ["seed" in warning for warning in warnings_of(caplog)] == [True]


def in_precision(dtype):
    model = toys.Echo()
    model.w = model.create_parameter([3], default_initializer=paddle.nn.initializer.Constant(1.0))
    model.forward = lambda labels: (model.w.astype("float32") * labels.mean()).sum()
    return model.to(dtype=dtype)


@pytest.mark.parametrize(
    ("before", "after"), [("bfloat16", "float32"), ("float32", "bfloat16"), ("float16", "bfloat16")]
)
def test_a_change_of_precision_keeps_masters_optimizer_and_schedule(tmp_path, caplog, before, after):
    """The gradient is the same whatever the weight, and each step is too small for 16 bits."""
    rows = [{"labels": float(number % 3 + 1)} for number in range(16)]
    settings = {"rows": rows, "max_steps": 6, "learning_rate": 1e-4, "max_grad_norm": 0, "save_steps": 3}
    whole = run(tmp_path, model=in_precision(before), **settings)
    resumed = run(tmp_path / "b", tmp_path / "checkpoint-3", model=in_precision(after), **settings)
    masters = [trainer.engine.master_weights()["w"].numpy() for trainer in (whole, resumed)]
    np.testing.assert_array_equal(*masters)
    assert 0.999 < masters[0][0] < 1
    assert not warnings_of(caplog)


def test_a_model_of_another_shape_is_refused_whole(tmp_path):
    run(tmp_path, max_steps=1)
    model = toys.Net()
    model.second, model.third = paddle.nn.Linear(6, 3), paddle.nn.Linear(1, 1, bias_attr=False)
    del model.ln
    before = toys.weights(model)
    with pytest.raises(UserError) as raised:
        run(tmp_path, True, model=model)
    for part in ("second.weight is stored as [6, 2], but is [6, 3]", "second.bias", "third.weight", "ln.weight"):
        assert part in str(raised.value)
    np.testing.assert_equal(toys.weights(model), before)
