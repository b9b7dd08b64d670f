"""What only one rank knows or holds must reach the others."""

import numpy as np
import paddle
import pytest

from paddletrainer import Trainer
from tests import toys
from tests.equivalence import own_model
from tests.equivalence.layouts import arguments, logged, run_on
from tests.equivalence.test_resuming import SAVING, wide_net


def stopped_by_one_rank(layout, folder, event):
    def ask(event):
        if (event.state.global_step, event.args.process_index) == (2, 1):
            event.control.should_training_stop = True

    args = arguments(layout, folder, 4, max_steps=5, evaluation_strategy="steps", eval_steps=2)
    rows = toys.points(11)
    trainer = Trainer(toys.Net(), None, args, None, rows, rows, callbacks=[toys.on(**{event: ask})])
    return trainer.train().global_step


@pytest.mark.parametrize("event", ["step_end", "evaluate"])
def test_a_stop_that_one_rank_asks_for_stops_all(event, tmp_path):
    assert run_on("dp2", stopped_by_one_rank, tmp_path, event) == [2, 2]


class Tempered(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.sharpness = self.create_parameter([1], default_initializer=paddle.nn.initializer.Constant(1.0))

    def forward(self, logits, labels):
        return own_model.mean_loss(logits * self.sharpness, labels)


def with_learning_criterion(layout, folder):
    args = arguments(layout, folder, own_model.GLOBAL_BATCH, max_steps=2, **own_model.OPTIMIZER)
    model, criterion, rows = own_model.pipeline(None), Tempered(), own_model.make_rows()
    trainer = Trainer(model, criterion, args, own_model.collate, rows, rows[:4])
    trainer.set_optimizer_grouped_parameters([*model.parameters(), *criterion.parameters()])
    trainer.train()
    return criterion.sharpness.item(), trainer.evaluate()["eval_loss"]


def test_every_stage_evaluates_with_the_criterion_that_the_last_has_trained(tmp_path):
    expected = with_learning_criterion("one", tmp_path)
    assert expected[0] != 1
    np.testing.assert_allclose(run_on("pp2+x2", with_learning_criterion, tmp_path), [expected] * 2, rtol=1e-5)


def with_tied_table(layout, folder, sparse):
    args, model = arguments(layout, folder, own_model.GLOBAL_BATCH, max_steps=2), own_model.pipeline()
    model.shared_layers["tokens"].table._sparse = sparse
    trainer = Trainer(model, None, args, own_model.collate, own_model.make_rows())
    trainer.train()
    return logged(trainer, "grad_norm")


def test_stages_add_up_the_sparse_gradient_of_a_tied_table(tmp_path):
    expected = with_tied_table("one", tmp_path, sparse=False)
    np.testing.assert_allclose(run_on("pp2+x2", with_tied_table, tmp_path, True), [expected] * 2, rtol=1e-5)


def with_optimizer(layout, folder, name, resume=None):
    args, model = arguments(layout, folder, 4, max_steps=5, **SAVING), wide_net()
    model.dropout.p = 0
    keywords = {"batch_num": 3} if name == "ASGD" else {}
    optimizer = getattr(paddle.optimizer, name)(0.01, parameters=model.parameters(), **keywords)
    trainer = Trainer(model, args=args, train_dataset=toys.points(12), optimizers=(optimizer, None))
    trainer.train(resume)
    return logged(trainer, "loss")


@pytest.mark.parametrize("name", ["ASGD", "NAdam"])
def test_optimizer_state_of_unusual_shapes_moves_between_layouts(name, tmp_path):
    expected = run_on("stage3", with_optimizer, tmp_path / "a", name)[0]
    resumed = run_on("stage3", with_optimizer, tmp_path / "b", name, tmp_path / "a/checkpoint-2")[0]
    assert resumed == expected
    moved = with_optimizer("one", tmp_path / "c", name, tmp_path / "a/checkpoint-2")
    np.testing.assert_allclose(moved, expected, rtol=1e-5)


def with_named_sets(layout, folder):
    args = arguments(layout, folder, own_model.GLOBAL_BATCH, max_steps=1, evaluation_strategy="epoch")
    rows = own_model.make_rows()
    data = (rows, {"a": rows[:3], "b": rows[3:5]}) if args.should_load_dataset else (None, None)
    trainer = Trainer(own_model.pipeline(), None, args, own_model.collate, *data)
    trainer.train()
    trainer.evaluate()
    return logged(trainer, "eval_a_loss") + logged(trainer, "eval_b_loss")


def test_ranks_without_data_learn_the_names_of_the_evaluation_sets(tmp_path):
    expected = with_named_sets("one", tmp_path)
    assert len(expected) == 4
    np.testing.assert_allclose(run_on("pp2+loader", with_named_sets, tmp_path), [expected] * 2, rtol=1e-5)
