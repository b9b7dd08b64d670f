import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose, assert_equal

from paddletrainer import GradientLogger, NonFiniteError, UserError
from tests.toys import Line, Net, build, line_rows, logged, on, points, sgd, weights

both_ways = pytest.mark.parametrize("release", [False, True])


class Branching(Net):
    """Only some batches use `spare`, and none uses `idle`."""

    def __init__(self):
        super().__init__(dropout=0.2)
        self.spare, self.idle = paddle.nn.Linear(4, 4), paddle.nn.Linear(4, 4)

    def forward(self, x, labels):
        return super().forward(self.spare(x) if x[0, 0] > 0.8 else x, labels)


OPTIMIZERS = [
    None,
    *[
        "SGD",
        "Momentum",
        "Adam",
        "AdamW",
        "Adamax",
        "Adagrad",
        "Adadelta",
        "RMSProp",
        "Lamb",
        "NAdam",
        "RAdam",
        "ASGD",
        "Rprop",
    ],
]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_releasing_changes_no_bit(tmp_path, name):
    def run(release):
        model, spare = Branching(), []
        optimizer = name and getattr(paddle.optimizer, name)(learning_rate=0.01, parameters=model.parameters())
        watch = on(step_end=lambda event: spare.append(model.spare.weight.numpy().tobytes()))
        settings = {"gradient_accumulation_steps": 2, "weight_decay": 0.1, "learning_rate": 0.01}
        trainer = build(
            tmp_path,
            model,
            points(30),
            optimizers=(optimizer, None),
            callbacks=[watch],
            release_grads=release,
            **settings,
        )
        trainer.train()
        assert 1 < len(set(spare)) < len(spare), "some updates must use the spare layer, and others leave it alone"
        return weights(model), logged(trainer, "loss"), logged(trainer, "grad_norm")

    zeroed, released = run(False), run(True)
    assert_equal(zeroed, released)
    assert_equal(zeroed[0]["idle.weight"], weights(Branching())["idle.weight"])


def test_a_used_parameter_with_a_zero_gradient_still_decays(tmp_path):
    model = Line()
    model.w.set_value(np.ones(1, "float32"))
    build(tmp_path, model, [{"x": 0.0, "labels": 0.0}], learning_rate=0.5, weight_decay=0.2).train()
    assert model.w.item() == pytest.approx(0.9)


@both_ways
def test_gradients_are_cleared_once_an_update_and_before_all_else(tmp_path, release):
    model, calls, found = Line(), [], []

    class Counting(paddle.optimizer.SGD):
        def clear_grad(self, set_to_zero=True):
            calls.append(set_to_zero)
            super().clear_grad(set_to_zero)

    def look(event):
        if event.state.global_step:
            found.append(None if model.w.grad is None else model.w.grad.item())

    build(
        tmp_path,
        model,
        line_rows(12),
        optimizers=(Counting(0.1, parameters=model.parameters()), None),
        callbacks=[on(step_begin=look, prediction_step=look, train_end=look)],
        eval_dataset=line_rows(1),
        do_eval=True,
        eval_steps=2,
        gradient_accumulation_steps=2,
        release_grads=release,
    ).train()
    assert calls == [not release] * 3
    assert found == [None if release else 0.0] * 4


@both_ways
@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize(("limit", "used"), [(0.0, -4.0), (1.0, -1.0)])
@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_observers_see_what_the_update_used(tmp_path, release, accumulation, limit, used, strategy):
    model, seen = Line(), []

    def look(event):
        if "loss" in getattr(event, "logs", ["loss"]):
            seen.append((model.w.grad.item(), event.engine.gradients()["w"].item()))

    trainer = build(
        tmp_path,
        model,
        line_rows(2 * accumulation),
        callbacks=[on(optimizer_begin=look, optimizer_end=look, step_end=look, log=look)],
        gradient_accumulation_steps=accumulation,
        release_grads=release,
        max_grad_norm=limit,
        logging_strategy=strategy,
    )
    trainer.train()
    assert_allclose(seen, [(-4, -4), *[(used, used)] * 3], rtol=1e-6)
    assert logged(trainer, "grad_norm") == pytest.approx([4.0])


@pytest.mark.parametrize(
    "clip", [paddle.nn.ClipGradByGlobalNorm(0.5), paddle.nn.ClipGradByNorm(0.5), paddle.nn.ClipGradByValue(0.5)]
)
def test_a_users_own_clip_is_kept_and_seen(tmp_path, clip):
    model, seen = Line(), []
    optimizers = sgd(model, grad_clip=clip)
    look = on(step_end=lambda event: seen.append(model.w.grad.item()))
    build(tmp_path, model, line_rows(2), optimizers=optimizers, callbacks=[look], max_grad_norm=0.01).train()
    assert [*seen, model.w.item()] == pytest.approx([-0.5, 0.05])
    assert optimizers[0]._grad_clip is clip


def test_gradients_from_before_training_do_not_count(tmp_path):
    model = Line()
    (model.w * 100).sum().backward()
    build(tmp_path, model, line_rows(2), optimizers=sgd(model)).train()
    assert model.w.item() == pytest.approx(0.4)


@both_ways
def test_sparse_gradients_are_measured_and_clipped(tmp_path, release):
    class Lookup(paddle.nn.Layer):
        def __init__(self, sparse):
            super().__init__()
            paddle.seed(0)
            self.table = paddle.nn.Embedding(5, 3, sparse=sparse)

        def forward(self, ids):
            return (self.table(ids) - 1).square().mean()

    def run(sparse):
        model = Lookup(sparse)
        optimizers = sgd(model, grad_clip=paddle.nn.ClipGradByGlobalNorm(0.1))
        rows = [{"ids": [index % 3, 1, 1]} for index in range(9)]
        trainer = build(
            tmp_path, model, rows, optimizers=optimizers, gradient_accumulation_steps=2, release_grads=release
        )
        trainer.train()
        return [*model.table.weight.numpy().ravel(), *logged(trainer, "grad_norm")]

    assert_allclose(run(True), run(False), atol=1e-6)


def test_the_gradient_logger_gives_norms_by_layer(tmp_path):
    model, rows = Net(), points(2)
    loss, _ = model(*(paddle.to_tensor(np.stack([row[key] for row in rows])) for key in ("x", "labels")))
    weight, bias = paddle.grad(loss, [model.first.weight, model.first.bias])
    trainer = build(tmp_path, model, rows, callbacks=[GradientLogger()], max_grad_norm=0, release_grads=True)
    trainer.train()
    norms = {key: value for key, value in trainer.state.log_history[0].items() if key.startswith("grad_norm/")}
    assert sorted(norms) == ["grad_norm/first", "grad_norm/ln", "grad_norm/second"]
    assert norms["grad_norm/first"] == pytest.approx(np.hypot(weight.norm().item(), bias.norm().item()))
    assert np.linalg.norm(list(norms.values())) == pytest.approx(logged(trainer, "grad_norm")[0])


@both_ways
@pytest.mark.parametrize("broken", ["nan loss", "inf loss", "gradient"])
def test_what_is_not_finite_never_reaches_the_weights(tmp_path, release, broken):
    class Breaks(Line):
        def forward(self, x, labels):
            loss, _ = super().forward(x, labels)
            if len(self.seen) != 10:  # the first micro-batch of the third update
                return loss
            return loss + (self.w * 0).sqrt() if broken == "gradient" else loss + float(broken[:3])

    model, after = Breaks(), []
    note = on(step_end=lambda event: after.append(model.w.item()))
    settings = {"save_strategy": "steps", "save_steps": 1, "gradient_accumulation_steps": 2, "release_grads": release}
    with pytest.raises(NonFiniteError, match="step 3"):
        build(tmp_path, model, line_rows(20), callbacks=[note], learning_rate=0.1, **settings).train()
    assert len(after) == 2
    assert model.w.item() == after[-1]
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-1", "checkpoint-2"]


def test_a_model_with_nothing_to_train_is_an_error(tmp_path):
    model = Line()
    model.w.stop_gradient = True
    with pytest.raises(UserError, match="nothing to train"):
        build(tmp_path, model, line_rows(2)).train()
    assert build(tmp_path, model).evaluate(line_rows(2))["eval_loss"] == 4.0
