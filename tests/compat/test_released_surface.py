"""A program that was written against a release keeps working: nothing of the released public surface may go."""

import dataclasses
import enum
import shutil

import pytest

import paddletrainer
from paddletrainer import Trainer, TrainingArguments
from tests.compat.surface.comparison import FILE, add_release, losses, read_released
from tests.compat.surface.entries import Entry, Words, public_entries

RELEASED = read_released()


@pytest.fixture(scope="module")
def entries():
    return public_entries()


def test_nothing_that_was_released_is_gone(entries):
    assert {"paddletrainer.Trainer", "trainer.engine", "$ paddletrainer finetune"} < RELEASED.keys()
    found = losses(RELEASED, entries)
    assert not found, "\n".join(["Programs that rely on these would break:", *found])


def new_losses(entries, changed):
    """Without those that the test above reports, so that a real loss fails one test only."""
    known = losses(RELEASED, entries)
    return [loss for loss in losses(RELEASED, changed) if loss not in known]


def test_a_name_that_is_no_longer_exported_is_found(entries, monkeypatch):
    monkeypatch.setattr(paddletrainer, "__all__", [name for name in paddletrainer.__all__ if name != "set_seed"])
    assert new_losses(entries, public_entries()) == ["paddletrainer.set_seed: it is gone"]


def test_a_removed_method_of_paddlenlp_is_found(entries, monkeypatch):
    monkeypatch.delattr(Trainer, "_wrap_model")
    assert "paddletrainer.Trainer: _wrap_model is gone" in losses(RELEASED, entries)


def test_a_removed_attribute_is_found(entries, monkeypatch):
    monkeypatch.delattr(entries["paddletrainer.Trainer"].instance, "criterion")
    assert "paddletrainer.Trainer: criterion is gone" in losses(RELEASED, entries)


def test_an_attribute_that_can_no_longer_be_assigned_is_found(entries, monkeypatch):
    monkeypatch.setattr(Trainer, "model", property(lambda self: None))
    loss = "paddletrainer.Trainer: model has changed from attribute to read-only attribute"
    assert loss in losses(RELEASED, entries)


@pytest.mark.parametrize("flag", ["--learning_rate=", "--no_save_tokenizer", "--lr_scheduler_type=cosine"])
def test_a_removed_flag_is_found(entries, flag):
    path = "$ paddletrainer finetune"
    fewer = Words([word for word in entries[path].words if word != flag])
    assert new_losses(entries, entries | {path: fewer}) == [f"{path}: {flag} is gone"]


@pytest.mark.parametrize(
    ("function", "loss"),
    [
        (lambda a, b=1, *, c=2, **others: None, None),
        (lambda a=0, b=1, c=2, d=3, *more, e=4, **renamed: None, None),
        (lambda a, *, c=2, **others: None, "the parameter b is gone"),
        (lambda a, b=1, *, c=2: None, "the parameter ** is gone"),
        (lambda a, new=0, b=1, *, c=2, **others: None, "the parameter b is no longer at position 1"),
        (lambda a, *, b=1, c=2, **others: None, "the parameter b is no longer at position 1"),
        (lambda a, /, b=1, *, c=2, **others: None, "the parameter a can no longer be given by name"),
        (lambda a, b, *, c=2, **others: None, "the parameter b has lost its default"),
        (lambda a, b=1, *, c=2, d, **others: None, "the new parameter d has no default"),
        (7, "it can no longer be called"),
    ],
)
def test_a_signature_may_only_grow(function, loss):
    assert losses({"f": "(a, b=, *, c=, **others)"}, {"f": Entry(function)}) == ([f"f: {loss}"] if loss else [])


@pytest.mark.parametrize(
    ("names", "loss"), [("a b c", None), ("a", "the field b is gone"), ("b a", "its fields have another order")]
)
def test_fields_keep_their_order(names, loss):
    changed = dataclasses.make_dataclass("Fields", names.split())
    assert losses({"F": {"fields": ["a", "b"]}}, {"F": Entry(changed)}) == ([f"F: {loss}"] if loss else [])


@pytest.mark.parametrize(
    ("members", "is_lost"), [({"A": "a", "B": "b"}, False), ({"A": "b"}, True), ({"B": "a"}, True)]
)
def test_an_enum_keeps_its_names_and_values(members, is_lost):
    found = losses({"E": {"values": ["A=a"]}}, {"E": Entry(enum.Enum("E", members))})
    assert found == ["E: the member A=a is gone"] * is_lost


def test_a_second_path_must_lead_to_the_same_class(entries):
    path = "paddletrainer.training_args.TrainingArguments"
    changed = entries | {path: Entry(type("TrainingArguments", (TrainingArguments,), {}))}
    assert new_losses(entries, changed) == [f"{path}: it is no longer the same as paddletrainer.TrainingArguments"]


@pytest.mark.slow
def test_a_release_adds_to_the_file_and_never_removes(entries, tmp_path):
    file = tmp_path / FILE.name
    shutil.copy(FILE, file)
    assert add_release(entries | {"paddletrainer.new": Entry(lambda first, second=2: None)}, file) == []
    grown = read_released(file)
    assert grown["paddletrainer.new"] == "(first, second=)" and grown.keys() > RELEASED.keys()
    assert add_release(entries, file) == ["paddletrainer.new: it is gone"]
    assert read_released(file) == grown
