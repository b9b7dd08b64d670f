"""What is saved of the models and adapters of PaddleNLP and PaddleFormers loads there again, in one process."""

import json
from unittest import mock

import numpy as np
import paddle
import pytest

from paddletrainer import TrainingArguments, UserError, cli
from paddletrainer.checkpoint import reader
from paddletrainer.checkpoint.foreign import adapters
from paddletrainer.checkpoint.sources.own import OwnCheckpoint
from tests.compat.recording import run_peer
from tests.compat.stand_ins import ROWS, Base, FormersModel, LoRAModel, PrefixModel, staged_adapter
from tests.equivalence.ranks import run_ranks
from tests.toys import DEFAULTS, build, logged, on, weights

SETTINGS = DEFAULTS | {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "learning_rate": 0.1}
MODELS = {
    "whole": Base,
    "formers": FormersModel,
    "lora": lambda: LoRAModel(Base()),
    "prefix": lambda: PrefixModel(Base()),
}
STAGED = {"staged": staged_adapter}
LAYOUTS = {
    "tensor": {"tensor_parallel_degree": 2},
    "data": {"per_device_train_batch_size": 1},
    "stage3": {"sharding": "stage3", "per_device_train_batch_size": 1},
}
QUICK = {("formers", "data"), ("lora", "stage3")}


def train(folder, make_model, resume=None, callbacks=None, **settings):
    args = TrainingArguments(str(folder), **(SETTINGS | settings))
    trainer = build(folder, make_model(), ROWS, args=args, callbacks=callbacks, eval_dataset=ROWS)
    trainer.train(resume)
    return trainer


def train_and_save(folder, kind, **settings):
    make_model = (MODELS | STAGED)[kind]
    trainer = train(folder, make_model, **settings)
    with mock.patch.object(adapters, "warn_once") as warn:
        trainer.save_model(folder / "saved")
    assert warn.called == (kind in ("lora", "prefix") and "tensor_parallel_degree" in settings)
    resumed = train(folder / "resumed", make_model, folder / "checkpoint-2", **settings)
    assert logged(resumed, "loss") == logged(trainer, "loss")


def model_files(folder):
    tensors = {path.name: paddle.load(str(path), return_numpy=True) for path in folder.glob("*.pdparams")}
    return tensors, {path.name: json.loads(path.read_text()) for path in folder.glob("*config.json")}


def assert_same_model(folder, expected):
    (tensors, configs), (expected_tensors, expected_configs) = model_files(folder), model_files(expected)
    assert configs == expected_configs and len(tensors) == 1
    for file, content in expected_tensors.items():
        assert tensors[file].keys() == content.keys()
        for name, array in content.items():
            np.testing.assert_allclose(tensors[file][name], array, atol=1e-5, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        pytest.param(kind, layout, marks=() if layout == "tensor" or (kind, layout) in QUICK else pytest.mark.sweep)
        for kind in MODELS
        for layout in LAYOUTS
    ],
)
def test_two_ranks_save_what_one_process_saves(tmp_path, kind, layout):
    run_ranks(2, train_and_save, tmp_path / "two", kind, **LAYOUTS[layout])
    train(tmp_path / "one", MODELS[kind]).model.save_pretrained(str(tmp_path))
    assert_same_model(tmp_path / "two/saved", tmp_path)
    if kind in ("lora", "prefix"):
        assert_same_model(tmp_path / "two/checkpoint-4", tmp_path)


@pytest.mark.slow
def test_an_adapter_around_a_pipeline_is_saved_with_all_its_stages(tmp_path):
    run_ranks(2, train_and_save, tmp_path / "two", "staged", pipeline_parallel_degree=2)
    train(tmp_path / "one", staged_adapter).model.save_pretrained(str(tmp_path))
    assert_same_model(tmp_path / "two/saved", tmp_path)


@pytest.mark.slow
def test_fused_weights_are_not_read_with_another_tensor_degree(tmp_path):
    run_ranks(2, train_and_save, tmp_path, "whole", **LAYOUTS["tensor"])
    with pytest.raises(UserError, match=r"tensor_parallel_degree=2 and cannot be read with 1.*gate_up\.weight"):
        train(tmp_path, Base, resume=True)
    with pytest.raises(UserError, match="in the order of its tensor ranks"):
        reader.read_weights(tmp_path / "checkpoint-2")


def test_an_earlier_releases_fused_weights_are_known_by_their_librarys_name_for_them(tmp_path):
    def make(kind=Base):
        model = kind()
        model.mlp = paddle.nn.LayerDict({"up_gate_proj": paddle.nn.Linear(2, 2)})
        return model

    train(tmp_path, make, max_steps=2)
    with mock.patch.object(OwnCheckpoint, "tensor_split", return_value=(2, [])):
        with pytest.raises(UserError, match="tensor_parallel_degree=2 and cannot be read with 1"):
            train(tmp_path, lambda: make(FormersModel), resume=True)
        assert train(tmp_path, make, resume=True).state.global_step == 4


def test_a_checkpoint_holds_the_adapter_alone_and_its_own_files_load_too(tmp_path):
    expected = weights(train(tmp_path, MODELS["lora"]).model)
    assert list(reader.read_weights(tmp_path / "checkpoint-4")) == ["model.gate_up.lora_B"]
    (folder := tmp_path / "adapter").mkdir()
    (tmp_path / "checkpoint-4/lora_model_state.pdparams").rename(folder / "lora_model_state.pdparams")
    trainer = build(tmp_path, MODELS["lora"]())
    trainer._load_from_checkpoint(folder)
    np.testing.assert_equal(weights(trainer.model), expected)


@pytest.mark.parametrize("kind", ["lora", "prefix"])
def test_export_gives_the_adapter_if_it_names_no_base(tmp_path, kind):
    train(tmp_path / "run", MODELS[kind]).model.save_pretrained(str(tmp_path))
    assert cli.main(["export", str(tmp_path / "run/checkpoint-4"), str(tmp_path / "exported")]) == 0
    assert_same_model(tmp_path / "exported", tmp_path)


def test_the_best_adapter_is_loaded_at_the_end(tmp_path):
    settings = {"evaluation_strategy": "steps", "eval_steps": 2, "greater_is_better": True}
    trainer = train(tmp_path, MODELS["lora"], load_best_model_at_end=True, **settings)
    first, last = logged(trainer, "eval_loss")
    assert trainer.evaluate()["eval_loss"] == first > last


@pytest.mark.parametrize(
    ("changed", "title"), [(lambda: LoRAModel(Base(seed=5)), "base model"), (lambda: LoRAModel(Base(), 1.0), "adapter")]
)
def test_an_adapter_does_not_resume_on_another_base_or_scale(tmp_path, changed, title):
    train(tmp_path, MODELS["lora"], max_steps=2)
    with pytest.raises(UserError, match=f"The {title} has changed"):
        train(tmp_path, changed, resume=True)


def test_an_adapter_does_not_resume_on_other_rows_for_new_tokens(tmp_path):
    train(tmp_path, MODELS["lora"], max_steps=2)
    model = MODELS["lora"]()
    values = model.model.down.weight.numpy()
    model.model.down.weight.set_value(np.vstack([values[:-1], -np.abs(values[-1:])]))
    with pytest.raises(UserError, match="The base model has changed"):
        train(tmp_path, lambda: model, resume=True)


def test_a_checkpoint_of_an_earlier_release_brings_its_base_and_so_do_its_successors(tmp_path):
    with mock.patch.object(adapters, "is_adapter", return_value=False):
        expected = weights(train(tmp_path / "old", MODELS["lora"], max_steps=6).model)
    assert len(reader.read_weights(tmp_path / "old/checkpoint-2")) == 3
    for checkpoint in ("old/checkpoint-2", "new/checkpoint-4"):
        resumed = train(tmp_path / "new", lambda: LoRAModel(Base(seed=5)), tmp_path / checkpoint, max_steps=6)
        np.testing.assert_equal(weights(resumed.model), expected)


def test_a_base_that_pissa_has_changed_is_stored_and_not_changed_again(tmp_path):
    def make():
        return LoRAModel(Base(), pissa=True)

    with mock.patch.object(adapters, "warn_once") as warn:
        expected = weights(train(tmp_path, make).model)
    assert "loses what a PiSSA adapter has learned" in warn.call_args.args[0]
    np.testing.assert_equal(weights(train(tmp_path, make, tmp_path / "checkpoint-2").model), expected)


def test_a_weight_that_was_trained_and_then_frozen_is_still_stored(tmp_path):
    model = MODELS["lora"]()
    model.model.down.weight.stop_gradient = False
    freeze = on(step_end=lambda event: setattr(model.model.down.weight, "stop_gradient", True))
    train(tmp_path, lambda: model, callbacks=[freeze])
    stored = reader.read_weights(tmp_path / "checkpoint-4")
    np.testing.assert_equal(stored["model.down.weight"], model.model.down.weight.numpy())


@pytest.mark.peer
@pytest.mark.slow
@pytest.mark.parametrize("library", ["paddlenlp", "paddleformers"])
def test_the_real_classes_resume_and_load_what_each_layout_saved(request, tmp_path, library):
    python, job = request.getfixturevalue(f"{library}_python"), ("tests/compat/foreign_job.py", library, tmp_path)
    run_peer(python, *job, "single")
    run_peer(python, "-m", "paddletrainer", "launch", "--nproc", "2", *job, "data", "stage2", "stage3", "tensor")
    run_peer(python, *job, "load")
    results = json.loads((tmp_path / "results.json").read_text())
    assert len(results) >= 20
    for run, losses in results.items():
        # PaddleNLP starts a PiSSA adapter again after it has loaded it, whoever saved that.
        compared = [losses["resumed"]] if "pissa" in run else list(losses.values())
        assert compared == pytest.approx([losses["trained"]] * len(compared), rel=1e-5), run
