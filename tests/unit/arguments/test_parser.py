from __future__ import annotations

import argparse
import json
import subprocess
import sys
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any, List, Literal, Optional, Union  # noqa: UP035 - as existing scripts write them

import pytest

from paddletrainer.arguments import (
    IntervalStrategy,
    PdArgumentParser,
    Settings,
    TrainingArguments,
    collecting,
    inert,
    setting,
    strtobool,
)
from paddletrainer.errors import UserError


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


@dataclass
class Script:
    name: str = None
    count: int = field(default=1, metadata={"help": "100% of them", "choices": [1, 2, 3]})
    on: bool = True
    maybe: Optional[bool] = None  # noqa: UP045
    colour: Colour = "red"
    sizes: List[int] = field(default_factory=list)  # noqa: UP006
    pairs: list[list[int]] | None = None
    options: dict[str, Any] | None = None
    side: Literal["left", "right"] = "left"
    either: Union[int, str] = 0  # noqa: UP007
    place: Path | None = None
    max_length: int = 8
    cards: int = field(default=None, metadata={"nargs": "+"})


@dataclass
class Packing(Settings):
    """Packing."""

    zero_padding: bool = setting(False, "Pack.")
    fused: bool = inert(False, "No matter.")
    seed: int = setting(0, "Shared with the training arguments.")


def parse(*argv, classes=TrainingArguments):
    parsed = PdArgumentParser(classes).parse_command([str(word) for word in argv])
    return parsed[0] if len(parsed) == 1 else parsed


@pytest.fixture
def config(tmp_path):
    def write(content, suffix=".json"):
        path = tmp_path / f"config{suffix}"
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
        return path

    return write


def test_yaml_values_take_the_type_of_their_field(config):
    text = "output_dir: 007\nlearning_rate: 1e-4\nrun_name: 1e5\nsave_strategy: no\ndo_train: yes\nseed: 010\n"
    args = parse(config(text + "logging_dir: 2024-01-01\nmetric_for_best_model: 1.10\neval_steps: ~", ".yaml"))
    assert (args.output_dir, args.learning_rate, args.run_name, args.seed) == ("007", 1e-4, "1e5", 10)
    assert (args.save_strategy, args.do_train, args.eval_steps) == (IntervalStrategy.NO, True, None)
    assert (args.logging_dir, args.metric_for_best_model) == ("2024-01-01", "1.10")
    assert type(args.run_name) is type(args.logging_dir) is str
    with pytest.raises(UserError, match="learning_rate is 'fast'"):
        parse(config("output_dir: o\nlearning_rate: fast", ".yml"))


def test_free_values_keep_the_types_of_the_file(config):
    expected = {"a": 1, "b": [0.5, True], "c": "1"}
    assert parse(config({"options": expected}), classes=Script).options == expected
    assert parse(config("options: {a: 1, b: [0.5, true], c: '1'}", ".yaml"), classes=Script).options == expected


@pytest.mark.parametrize("name", ["on", "maybe"])
@pytest.mark.parametrize(
    ("words", "expected"), [([], True), (["True"], True), (["y"], True), (["false"], False), (["0"], False)]
)
def test_a_switch_takes_a_value_or_none(name, words, expected):
    assert getattr(parse(f"--{name}", *words, "--count", 2, classes=Script), name) is expected


def test_a_switch_refuses_other_words_and_can_be_negated():
    with pytest.raises(UserError, match="load_best_model_at_end is 'maybe'"):
        parse("--output_dir", "o", "--load_best_model_at_end", "maybe")
    assert parse("--no_on", classes=Script).on is False
    assert parse("--no_on", "--on", classes=Script).on is True
    assert (strtobool("Yes"), strtobool("F")) == (True, False)
    with pytest.raises(argparse.ArgumentTypeError):
        strtobool("maybe")


@pytest.mark.parametrize(
    ("name", "stored", "words", "expected"),
    [
        ("name", "a", "--name=b", "b"),
        ("count", 2, "--count 3 --count 1", 1),
        ("on", True, "--on false", False),
        ("maybe", False, "--maybe", True),
        ("maybe", True, "--maybe none", None),
        ("colour", "red", "--colour blue", Colour.BLUE),
        ("sizes", [1, 2], "--sizes 3", [3]),
        ("sizes", 1, "--sizes 3 -4", [3, -4]),
        ("pairs", [[1, 2]], "--pairs 3 4 --pairs 5 6", [[3, 4], [5, 6]]),
        ("options", {"a": 1}, '--options {"b":2}', {"b": 2}),
        ("side", "right", "--side left", "left"),
        ("either", "x", "--either 5", 5),
        ("either", 5, "--either x", "x"),
        ("cards", [0], "--cards 1 2", [1, 2]),
        ("place", "a", "--place b", Path("b")),
        ("max_length", 3, "--max_seq_len 5", 5),
    ],
)
def test_a_flag_overrides_the_file_and_nothing_else(config, name, stored, words, expected):
    path = config({"name": "kept", "sizes": [9], "max_length": 4} | {name: stored})
    before, after = parse(path, classes=Script), parse(path, *words.split(), classes=Script)
    assert vars(after) == vars(before) | {name: expected}


def test_json_types_are_kept_or_converted_like_flags(config):
    stored = {"output_dir": "o", "run_name": None, "do_train": 1, "learning_rate": "3e-5", "max_steps": 1e3}
    args = parse(config(stored | {"skip_data_intervals": [[1, 2]], "report_to": "none", "$schema": "schema.json"}))
    assert (args.run_name, args.do_train, args.learning_rate, args.max_steps) == ("o", True, 3e-5, 1000)
    assert (args.skip_data_intervals, args.report_to) == ([[1, 2]], [])
    assert parse(config({"name": None}), classes=Script).name is None


@pytest.mark.parametrize(("given", "expected"), [(True, True), ("false", False), ("1", "1"), (None, None)])
def test_resume_takes_a_folder_or_a_switch(config, given, expected):
    assert parse(config({"output_dir": "o", "resume_from_checkpoint": given})).resume_from_checkpoint == expected


@pytest.mark.parametrize(
    ("stored", "flags", "words"),
    [
        ({"lerning_rate": 1}, [], "config.json: lerning_rate is not a known setting. Did you mean learning_rate?"),
        ({"learning": 1}, [], "learning is not a known setting. Did you mean learning_rate?"),
        ({"train_seed": 1}, [], "Did you mean seed?"),
        ({"evaluate_strategy": "no"}, [], "Did you mean evaluation_strategy?"),
        ({"gradient_checkpointing": True}, [], "Did you mean recompute?"),
        ({"Learning-Rate": 1}, [], "Did you mean learning_rate?"),
        ({}, ["--learning", 1], "--learning is not a known flag. Did you mean --learning_rate?"),
        ({}, ["--seed", 1, 2], "'2' belongs to no flag"),
        ({}, ["--seed"], "--seed: expected one argument"),
        ({"seed": [1]}, [], "seed is [1], but it must be a whole number."),
        ({"run_name": {"a": 1}}, [], "run_name is {'a': 1}, but it must be a text."),
        ({"sep_parallel_size": 1, "sep_parallel_degree": -1}, [], "sep_parallel_degree is set twice"),
    ],
)
def test_bad_input_is_named(config, stored, flags, words):
    with pytest.raises(UserError) as caught:
        parse(config({"output_dir": "o"} | stored), *flags)
    assert words in str(caught.value)


def test_eval_strategy_is_another_name_of_evaluation_strategy(config):
    assert parse(config({"output_dir": "o", "eval_strategy": "epoch"})).evaluation_strategy.value == "epoch"
    assert TrainingArguments("o", eval_strategy="epoch").evaluation_strategy.value == "epoch"


def test_a_users_choices_hold():
    with pytest.raises(UserError, match="count is '4', but it must be one of 1, 2, 3"):
        parse("--count", 4, classes=Script)


def test_the_value_of_a_misspelt_flag_is_not_shown():
    with pytest.raises(UserError) as caught:
        parse("--output_dir", "o", "--wandb_apikey", "s3cret", "--wandb_key=s3cret")
    assert "s3cret" not in str(caught.value)


def test_problems_are_listed_together_or_collected(config):
    argv = [config({"sed": 1, "max_steps": "many", "to_static": True}), "--fp16", "--bf16"]
    with pytest.raises(UserError, match="4 problems"):
        parse(*argv)
    with collecting() as found:
        assert parse(*argv).max_steps == -1
    assert len(found.problems) == 5


@pytest.mark.parametrize(
    ("values", "missing"),
    [({}, ["output_dir"]), ({"output_dir": [1]}, ["output_dir"]), ({"output_dir": "<output_dir>", "seed": "x"}, [])],
)
def test_collecting_lists_the_required_fields_that_have_no_valid_value(config, values, missing):
    with collecting() as found:
        parse(config(values))
    assert found.missing == missing


def test_several_dataclasses_share_names_renames_and_one_notice(config, caplog):
    path = config({"output_dir": "o", "packing": True, "fused": 1, "split_norm_comm": 1, "seed": 7})
    packing, training = parse(path, classes=[Packing, TrainingArguments])
    assert (packing.zero_padding, packing.seed, training.seed) == (True, 7, 7)
    assert len(caplog.records) == 1 and "fused, split_norm_comm" in caplog.text


def test_a_users_field_wins_over_a_rename(config):
    @dataclass
    class Own:
        packing: str = "no"

    own, packing = parse(config({"packing": "tight"}), classes=[Own, Packing])
    assert (own.packing, packing.zero_padding) == ("tight", False)


@pytest.mark.parametrize("argv", [["--count", "x"], ["--cont", "1"], ["--count"]])
def test_a_script_exits_with_status_2_or_catches_a_value_error(argv, capsys):
    with pytest.raises(SystemExit) as caught:
        PdArgumentParser(Script).parse_args_into_dataclasses(argv)
    assert caught.value.code == 2 and isinstance(caught.value, ValueError)
    assert "count" in str(caught.value) and "count" in capsys.readouterr().err


def test_hand_added_arguments_and_leftovers(config, monkeypatch):
    parser = PdArgumentParser(Script)
    parser.add_argument("--extra", type=int, default=0)
    parser.add_argument("--loud", action="store_true")
    parser.set_defaults(count=3, name="default", on=True)
    path = config({"extra": 5, "loud": True, "other": [1, 2], "name": "stored", "on": False})
    monkeypatch.setattr(sys, "argv", ["script.py", str(path), "--on", "--more", "x"])
    script, namespace, leftovers = parser.parse_json_file_and_cmd_lines(return_remaining_strings=True)
    assert (script.count, script.name, vars(namespace)) == (3, "stored", {"extra": 5, "loud": True})
    assert script.on is True
    assert leftovers == ["--other", "1", "2", "--more", "x"]


def test_plain_parse_args_gives_typed_values_and_defaults(capsys):
    namespace = PdArgumentParser(Script).parse_args(["--count", "2", "--sizes", "1"])
    assert (namespace.count, namespace.sizes, namespace.on) == (2, [1], True)
    with pytest.raises(SystemExit):
        PdArgumentParser(Script).error("the script's own complaint")
    assert "own complaint" in capsys.readouterr().err


def test_words_beside_the_script_come_first(tmp_path, monkeypatch):
    (tmp_path / "train.args").write_text("--count 2  # a comment\n--name 'two words'\n")
    monkeypatch.setattr(sys, "argv", [str(tmp_path / "train.py"), "--count", "3"])
    parser = PdArgumentParser(Script)
    assert parser.parse_args_into_dataclasses() == (Script(name="two words", count=3, colour=Colour.RED),)
    assert parser.parse_args_into_dataclasses(look_for_args_file=False)[0].name is None


def test_every_kind_of_file_gives_the_same(config, monkeypatch):
    parser = PdArgumentParser(Script)
    expected = parser.parse_dict({"count": "2", "sizes": [1, 2], "name": "flag"})
    python = "import os\n_hidden = 1\ncount = 1 + 1\ngroup = {'sizes': [1, 2]}\n"
    for method, path in [
        (parser.parse_json_file_and_cmd_lines, config({"count": 2, "sizes": [1, 2]})),
        (parser.parse_yaml_file_and_cmd_lines, config("count: 2\nsizes: [1, 2]", ".yaml")),
        (parser.parse_python_file_and_cmd_lines, config(python, ".py")),
    ]:
        monkeypatch.setattr(sys, "argv", ["script.py", str(path), "--name", "flag"])
        assert method() == expected
    assert parser.parse_yaml_file(config("count: 3", ".conf"))[0].count == 3
    with pytest.raises(UserError, match="cont is not a known setting"):
        parser.parse_dict({"cont": 1})


def test_help_is_grouped_by_topic(capsys):
    with pytest.raises(SystemExit) as caught:
        parse("absent.json", "--help", classes=[Script, TrainingArguments])
    text = capsys.readouterr().out
    assert caught.value.code == 0 and "100% of them" in text
    assert (
        text.index("Script:") < text.index("Parallel layout:") < text.index("--sharding ") < text.index("Evaluation:")
    )


def test_help_and_bad_values_import_no_paddle():
    script = """
import sys
from paddletrainer import PdArgumentParser, TrainingArguments
for argv in (["--help"], ["--output_dir", "o", "--fp16", "--bf16"], ["--output_dir", "o", "--sharding_degree", "2"]):
    try:
        PdArgumentParser(TrainingArguments).parse_args_into_dataclasses(argv)
    except SystemExit as exit:
        print("exit", exit.code, "paddle" in sys.modules)
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.splitlines()[-3:] == ["exit 0 False", "exit 2 False", "exit 2 False"]
