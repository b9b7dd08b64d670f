"""The fields that PaddleFormers has added to TrainingArguments."""

from dataclasses import dataclass

import pytest

from paddletrainer.arguments import ArgumentsError, PdArgumentParser, TrainingArguments, collecting, planning


@pytest.fixture(autouse=True)
def _without_paddle():
    with planning(1):
        yield


@pytest.mark.parametrize(
    ("given", "field", "value"),
    [
        ({"recompute_granularity": "full"}, "recompute", True),
        ({"reorder_pipeline_priority": True}, "hybrid_parallel_topo_order", "sharding_first"),
        ({"pp_release_grads": True}, "release_grads", True),
        ({"sd_release_grads": True}, "release_grads", True),
        ({"deterministic_mode": True}, "full_determinism", True),
        ({"timer": True}, "skip_profile_timer", False),
    ],
)
def test_a_switch_sets_our_field_of_the_same_meaning(given, field, value):
    assert getattr(TrainingArguments("o"), field) != value
    assert getattr(TrainingArguments("o", **given), field) == value


def test_what_tunes_speed_is_listed_and_what_changes_results_is_refused():
    with collecting() as found:
        TrainingArguments("o", save_checkpoint_format="flex_checkpoint", tp_sync_param=True, offload_queue=True)
    assert sorted(found.inert) == ["save_checkpoint_format", "tp_sync_param"]
    assert "offload_queue would save GPU memory" in found.warnings[0]
    with pytest.raises(ArgumentsError, match=r"use_lowprecision_moment is true.*adamw_8bit"):
        TrainingArguments("o", use_lowprecision_moment=True)


def test_a_subclass_keeps_its_own_field_of_such_a_name():
    @dataclass
    class Mine(TrainingArguments):
        timer: str = "wall"
        muon_momentum: float = 0.9

    (args,) = PdArgumentParser(Mine).parse_command(["--output_dir", "o", "--timer", "cpu"])
    assert (args.timer, args.muon_momentum, args.skip_profile_timer) == ("cpu", 0.9, True)


def test_such_a_field_has_the_position_that_its_subclass_gives_it():
    @dataclass
    class Mine(TrainingArguments):
        first: int = 0
        recompute_granularity: str = "full"

    @dataclass
    class Yours(Mine):
        timer: int = 0
        last: int = 0

    assert Yours.__match_args__ == (
        *TrainingArguments.__match_args__,
        "first",
        "recompute_granularity",
        "timer",
        "last",
    )


def test_a_script_keeps_its_own_dataclass_field_and_flag_of_such_a_name():
    @dataclass
    class Model:
        overlap: int = 0

    parser = PdArgumentParser((TrainingArguments, Model))
    parser.add_argument("--profile", default="none")
    args, model, flags = parser.parse_command(["--output_dir", "o", "--overlap", "64", "--profile", "small"])
    assert (model.overlap, flags.profile) == (64, "small")
    assert args == TrainingArguments("o")
