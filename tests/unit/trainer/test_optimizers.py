import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose, assert_equal

from paddletrainer import NonFiniteError, Trainer, UserError, get_scheduler
from tests.toys import Line, Net, build, line_rows, logged, on, points, sgd, weights


def batch_of(rows):
    return {key: paddle.to_tensor(np.stack([row[key] for row in rows])) for key in rows[0]}


class Pair(paddle.nn.Layer):
    """Gradients of 3 and 4."""

    def __init__(self):
        super().__init__()
        self.a, self.b = Line(), Line()

    def forward(self, x, labels):
        return 3 * self.a.w + 4 * self.b.w


def test_several_optimizers_share_one_clip_and_follow_their_schedules(tmp_path):
    model = Pair()
    schedules = [get_scheduler("constant", 1.0), get_scheduler("linear", 0.5, 0, 2)]
    optimizers = [sgd(part, rate)[0] for part, rate in zip((model.a, model.b), schedules, strict=True)]
    trainer = build(tmp_path, model, line_rows(4), optimizers=(optimizers, schedules), max_grad_norm=1.0)
    trainer.train()
    assert [model.a.w.item(), model.b.w.item()] == pytest.approx([-0.6 * 2, -0.8 * 0.75])
    assert (logged(trainer, "learning_rate"), logged(trainer, "learning_rate_1")) == ([1, 1], [0.5, 0.25])


@pytest.mark.parametrize("release", [False, True])
@pytest.mark.parametrize("own", [False, True])
def test_frozen_parameters_wait_until_a_callback_unfreezes_them(tmp_path, release, own):
    model, history = Pair(), []
    model.b.w.stop_gradient = True
    optimizers = [
        paddle.optimizer.AdamW(0.1, parameters=held, weight_decay=0.0) for held in ([model.a.w], [model.b.w], [])
    ]

    def thaw_for_two_steps(event):
        history.append(model.b.w.item())
        model.b.w.stop_gradient = event.state.global_step not in (2, 3)

    build(
        tmp_path,
        model,
        line_rows(10),
        optimizers=(optimizers if own else None, None),
        callbacks=[on(step_end=thaw_for_two_steps)],
        release_grads=release,
        learning_rate=0.1,
        lr_scheduler_type="constant",
    ).train()
    assert history == pytest.approx([0, 0, -0.1, -0.2, -0.2], abs=1e-5)


def test_a_parameter_in_two_optimizers_is_an_error(tmp_path):
    model = Line()
    with pytest.raises(UserError, match="Two optimizers hold w"):
        build(tmp_path, model, line_rows(2), optimizers=([sgd(model)[0], sgd(model)[0]], None)).train()


@pytest.mark.parametrize("release", [False, True])
@pytest.mark.parametrize("line_search", [None, "strong_wolfe"])
def test_lbfgs_goes_as_in_a_bare_loop(tmp_path, release, line_search):
    def prepared():
        model = Net().to(dtype="float64")
        return model, paddle.optimizer.LBFGS(0.5, 4, line_search_fn=line_search, parameters=model.parameters())

    rows = [{key: value.astype("float64") for key, value in row.items()} for row in points(7)]
    bare, optimizer = prepared()
    closures, forwards = [], []

    def closure():
        optimizer.clear_grad()
        closures.append(bare(**batch_of(rows))[0])
        closures[-1].backward()
        return closures[-1]

    losses = [optimizer.step(closure).item() for _ in range(2)]
    model, own = prepared()
    model.register_forward_pre_hook(lambda *_: forwards.append(1))
    settings = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
    trainer = build(tmp_path, model, rows, optimizers=(own, None), release_grads=release, **settings)
    trainer.train()
    assert_allclose(logged(trainer, "loss"), losses, rtol=1e-6)
    assert_allclose(model.first.weight.numpy(), bare.first.weight.numpy(), atol=1e-6)
    assert len(forwards) == 2 * len(closures)
    assert logged(trainer, "learning_rate") == [0.5, 0.5]


def test_a_nan_inside_a_closure_leaves_the_weights_as_they_were(tmp_path):
    class BreaksOnceMoved(Line):
        def forward(self, x, labels):
            return super().forward(x, labels)[0] * (float("nan") if self.w.item() else 1)

    model = BreaksOnceMoved()
    with pytest.raises(NonFiniteError, match="step 1"):
        build(tmp_path, model, line_rows(2), optimizers=(paddle.optimizer.LBFGS(parameters=[model.w]), None)).train()
    assert model.w.item() == 0


def test_the_default_is_paddles_adamw_without_decay_of_norms_and_biases(tmp_path):
    rows, bare = points(8), Net()
    decayed = {bare.first.weight.name, bare.second.weight.name}
    clip = paddle.nn.ClipGradByGlobalNorm(1.0)
    optimizer = paddle.optimizer.AdamW(
        0.1, parameters=bare.parameters(), weight_decay=0.5, apply_decay_param_fun=decayed.__contains__, grad_clip=clip
    )
    for start in range(0, 8, 2):
        bare(**batch_of(rows[start : start + 2]))[0].backward()
        optimizer.step()
        optimizer.clear_grad()

    for as_list in (False, True):
        model = Net()
        settings = {"learning_rate": 0.1, "weight_decay": 0.5, "lr_scheduler_type": "constant"}
        trainer = build(tmp_path, model, rows, dataloader_shuffle=False, **settings)
        trainer.set_optimizer_grouped_parameters(model.parameters() if as_list else None)
        trainer.train()
        for name, value in weights(bare).items():
            assert_allclose(weights(model)[name], value, atol=1e-5)


class PlainDescent(Trainer):
    @staticmethod
    def get_optimizer_cls_and_kwargs(args):
        def descent(learning_rate, parameters, grad_clip, weight_decay, apply_decay_param_fun):
            return paddle.optimizer.SGD(learning_rate, parameters, grad_clip=grad_clip)

        return descent, {}


def test_groups_have_rates_of_their_own_under_one_clip(tmp_path):
    model = Pair()
    trainer = build(tmp_path, model, line_rows(2), PlainDescent, learning_rate=1.0)
    trainer.set_optimizer_grouped_parameters([{"params": [model.a.w]}, {"params": [model.b.w], "learning_rate": 0.5}])
    trainer.train()
    assert [model.a.w.item(), model.b.w.item()] == pytest.approx([-0.6, -0.4])


@pytest.mark.parametrize("schedule", ["linear", "cosine", "polynomial", "inverse_sqrt", "warmup_stable_decay"])
def test_no_group_goes_below_min_lr(tmp_path, schedule):
    model, path = Pair(), [0.0]
    model.b.w.optimize_attr["learning_rate"] = 0.3
    note = on(step_end=lambda event: path.append(model.b.w.item()))
    settings = {"learning_rate": 1.0, "min_lr": 0.25, "warmup_steps": 2, "lr_decay_ratio": 0.5, "max_grad_norm": 0}
    trainer = build(
        tmp_path, model, line_rows(20), PlainDescent, callbacks=[note], lr_scheduler_type=schedule, **settings
    )
    trainer.train()
    rates = -np.diff(path) / 4
    expected = [0, 0.15, *(max(0.25, 0.3 * rate) for rate in logged(trainer, "learning_rate")[2:])]
    assert_allclose(rates, expected, atol=1e-5)
    assert rates[-1] == pytest.approx(0.25, abs=1e-5)
    assert model.b.w.optimize_attr["learning_rate"] == 0.3


def test_a_rate_edited_between_steps_takes_effect(tmp_path):
    model = Pair()
    edit = on(step_end=lambda event: model.a.w.optimize_attr.update(learning_rate=0.0))
    build(tmp_path, model, line_rows(6), optimizers=sgd(model, 1.0), callbacks=[edit]).train()
    assert [model.a.w.item(), model.b.w.item()] == [-3, -12]


def test_a_users_optimizer_keeps_its_rate_and_has_no_clip_added(tmp_path, caplog):
    model = Line()
    trainer = build(tmp_path, model, line_rows(2), optimizers=sgd(model), warmup_steps=5, learning_rate=7.0)
    trainer.train()
    assert model.w.item() == pytest.approx(0.4)
    assert logged(trainer, "learning_rate") == [0.1]
    assert caplog.text.count("max_grad_norm") == 1


def test_the_schedule_inside_a_users_optimizer_moves(tmp_path):
    model = Line()
    trainer = build(tmp_path, model, line_rows(6), optimizers=sgd(model, paddle.optimizer.lr.StepDecay(0.4, 1, 0.5)))
    trainer.train()
    assert logged(trainer, "learning_rate") == [0.4, 0.2, 0.1]


def test_a_schedule_that_drives_nothing_gets_a_warning(tmp_path, caplog):
    model = Line()
    build(tmp_path, model, line_rows(2), optimizers=(sgd(model)[0], get_scheduler("constant", 1.0))).train()
    assert "sets no optimizer's rate" in caplog.text


def test_a_plateau_schedule_follows_the_evaluations(tmp_path):
    model = Pair()
    schedule = paddle.optimizer.lr.ReduceOnPlateau(1.0, mode="max", factor=0.5, patience=0)
    trainer = build(
        tmp_path, model, line_rows(8), optimizers=sgd(model, schedule), eval_dataset=line_rows(1), do_eval=True
    )
    trainer.train()
    assert logged(trainer, "learning_rate") == [1, 1, 0.5, 0.25]


def test_a_criterions_parameters_train_when_an_optimizer_holds_them(tmp_path):
    class Shifted(Line):
        def forward(self, outputs, labels):
            return (outputs + self.w - labels).square().mean()

    model, criterion = Net(), Shifted()
    before = weights(model)
    build(tmp_path, model, points(4), criterion=criterion, optimizers=sgd(criterion)).train()
    assert criterion.w.item() != 0
    assert_equal(weights(model), before)


def test_training_again_starts_the_schedule_again(tmp_path):
    trainer = build(tmp_path, Line(), line_rows(4), learning_rate=0.1)
    for _ in range(2):
        assert trainer.train().global_step == 2
        assert logged(trainer, "learning_rate") == [0.1, 0.05]


@pytest.mark.parametrize("way", ["created early", "created by an override", "assigned"])
def test_the_arguments_schedule_drives_every_run_of_an_optimizer_that_takes_it(tmp_path, way, caplog):
    trainer = build(tmp_path, Line(), line_rows(2), learning_rate=0.1, max_steps=2)

    def create_optimizer(lr_scheduler):
        trainer.optimizer = trainer.optimizer or paddle.optimizer.SGD(lr_scheduler, trainer.model.parameters())

    if way == "created early":
        trainer.create_optimizer()
    elif way == "assigned":
        create_optimizer(trainer.create_scheduler(2))
    else:
        trainer.create_optimizer = create_optimizer
    for _ in range(2):
        trainer.train()
        assert logged(trainer, "learning_rate") == [0.1, 0.05]
    assert "learning_rate" not in caplog.text
