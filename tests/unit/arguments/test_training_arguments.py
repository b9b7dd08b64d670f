import copy
import csv
import dataclasses
import inspect
import json
import pickle
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, reject
from hypothesis import strategies as st

from paddletrainer.arguments import (
    ArgumentsError,
    IntervalStrategy,
    OptimizerNames,
    PdArgumentParser,
    SchedulerType,
    ShardingOption,
    TrainingArguments,
    collecting,
    planning,
)
from paddletrainer.arguments.fields import Support, describe
from paddletrainer.arguments.options import OPTION_WORDS
from paddletrainer.errors import UserError

KEY = "k3y-that-must-stay-hidden"


@dataclass
class ScriptArguments(TrainingArguments):
    learning_rate: float = 2e-5
    decay_steps: int = field(default=0, metadata={"help": "The script's own."})
    hub_token: str | None = None
    pad_token: str = "<pad>"

    def __post_init__(self):
        super().__post_init__()
        self.derived = self.decay_steps + 1


def table(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


def test_names_order_and_defaults_are_paddlenlps(shared):
    rows = table(shared / "paddlenlp" / "training_arguments.tsv")
    ours = list(inspect.signature(TrainingArguments).parameters.values())[: len(rows)]
    assert [parameter.name for parameter in ours] == [row["name"] for row in rows]
    differing = [p.name for p, row in zip(ours, rows, strict=True) if repr(p.default) != row["default"]]
    assert differing == ["output_dir", "device"]


def test_option_words_are_paddlenlps(shared):
    rows = table(shared / "paddlenlp" / "option_words.tsv")
    assert {(row["field"], row["word"]) for row in rows} == {(f, w) for f, words in OPTION_WORDS.items() for w in words}


def test_every_plain_rename_of_a_field_is_taken(shared):
    rows = table(shared / "paddlenlp" / "aliases.tsv")
    renames = [row for row in rows if row["relation"] == "rename" and row["paddlenlp"] in describe(TrainingArguments)]
    assert renames
    for row in renames:
        assert TrainingArguments("o", **{row["paddleformers_1.2.0"]: 1}) == TrainingArguments("o")


def test_positions_and_derived_values():
    args = TrainingArguments("~/o", True, True, True, logging_steps=7)
    assert (args.overwrite_output_dir, args.do_train, args.do_eval, args.do_predict) == (True, True, True, False)
    assert args.output_dir == args.run_name == args.output_signal_dir == str(Path.home() / "o")
    assert Path(args.logging_dir).parent == Path(args.output_dir)
    assert (args.evaluation_strategy, args.eval_steps) == (IntervalStrategy.STEPS, 7)
    assert (args.lr_scheduler_type, args.optim) == (SchedulerType.LINEAR, OptimizerNames.ADAMW)
    assert (args.report_to, args.sharding, args.refined_recompute, args.disable_tqdm) == ([], [], {}, False)
    assert args.evaluation_strategy != "steps"
    assert TrainingArguments("o", evaluation_strategy="epoch").do_eval


def test_values_take_their_fields_type():
    args = TrainingArguments(Path("o"), max_steps=np.int64(3), learning_rate="1e-4", bf16=1, label_names="y")
    assert (args.output_dir, args.max_steps, args.learning_rate, args.label_names) == ("o", 3, 1e-4, ["y"])
    assert type(args.max_steps) is int and args.bf16 is True


@pytest.mark.parametrize(
    ("metric", "expected"), [(None, False), ("eval_loss", False), ("eval_b_loss", False), ("accuracy", True)]
)
def test_direction_of_the_best_metric(metric, expected):
    args = TrainingArguments("o", load_best_model_at_end=True, do_eval=True, metric_for_best_model=metric)
    assert (args.metric_for_best_model, args.greater_is_better) == (metric or "loss", expected)


def test_warm_up_rounds_down_and_steps_win():
    assert TrainingArguments("o", warmup_ratio=0.25).get_warmup_steps(10) == 2
    assert TrainingArguments("o", warmup_ratio=0.25, warmup_steps=7).get_warmup_steps(10) == 7


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"per_device_train_batch_size": 0}, "per_device_train_batch_size is 0, but it must be at least 1"),
        ({"learning_rate": float("nan")}, "learning_rate is nan"),
        ({"learning_rate": None}, "learning_rate is null"),
        ({"warmup_ratio": 1.5}, "warmup_ratio is 1.5, but it must be at least 0 and at most 1"),
        ({"adam_beta2": 1}, "adam_beta2 .* below 1"),
        ({"max_steps": 2.5}, "max_steps .* whole number"),
        ({"max_steps": True}, "max_steps is true"),
        ({"lr_scheduler_type": "cosin"}, "Did you mean cosine"),
        ({"fp16": True, "bf16": True}, "fp16 and bf16"),
        ({"fp16_opt_level": "O3"}, "fp16_opt_level .* O0, O1, O2"),
        ({"logging_steps": 0}, "logging_steps is 0"),
        ({"logging_strategy": "no", "logging_steps": 0, "do_eval": True}, "Set eval_steps"),
        ({"load_best_model_at_end": True}, r"save_strategy \(steps\) to equal evaluation_strategy \(no\)"),
        ({"load_best_model_at_end": True, "do_eval": True, "eval_steps": 3}, "multiple of eval_steps"),
        ({"lr_scheduler_type": "polynomial", "lr_end": 1.0}, "lr_end is 1.0"),
        ({"num_train_epochs": -1}, "num_train_epochs is -1"),
        ({"skip_data_intervals": [[3, 2]]}, r"skip_data_intervals holds \[3, 2\]"),
        ({"skip_data_intervals": [1, 2]}, "list of lists"),
        ({"sharding": "stage1 stage2"}, "exactly one of"),
        ({"sharding": "stage4"}, "sharding is 'stage4'"),
        ({"pipeline_parallel_config": "enable_timers"}, "Did you mean enable_timer"),
        ({"refined_recompute": "everything:1"}, "refined_recompute"),
        ({"tensor_parallel_degree": 2}, "tensor_parallel_degree=2 needs 2 processes"),
        ({"device": "cuda"}, "device is 'cuda'"),
        ({"device": "gpu", "no_cuda": True}, "no_cuda"),
        ({"optim": "adafactor"}, "optim is 'adafactor'"),
        ({"expert_model_parallel_size": 2}, "expert_parallel_degree=2 must divide the number of processes of this job"),
        ({"context_parallel_size": 2}, "context_parallel_degree=2 needs 2 processes"),
        ({"ckpt_quant_stage": "O1"}, "ckpt_quant_stage"),
        ({"zcc_save_ema_coef": 0.9}, "EMACallback"),
        ({"tensor_parallel_degree": 1, "tensor_model_parallel_size": 2}, "another name of tensor_parallel_degree"),
        ({"output_dir": " "}, "output_dir is empty"),
    ],
)
def test_bad_settings_are_named(settings, words):
    with pytest.raises(UserError, match=words):
        TrainingArguments(**{"output_dir": "o"} | settings)


def test_all_problems_come_at_once_and_survive_pickling():
    with pytest.raises(ArgumentsError) as caught:
        TrainingArguments("o", seed="x", to_static=True, fp16=True, bf16=True, pipeline_parallel_degree=2)
    assert len(caught.value.problems) == 4
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_collecting_neither_raises_nor_prints(caplog):
    with planning(4), collecting() as found:
        args = TrainingArguments(
            "o", seed="x", tensor_parallel_degree=3, split_norm_comm=True, sharding="stage1 offload"
        )
    assert (args.seed, args.layout.data, len(found.problems), found.inert) == (42, 4, 2, ["split_norm_comm"])
    assert "offload in sharding" in found.warnings[0] and not caplog.records
    assert "offload_optim" in found.warnings[0]


def test_one_notice_lists_the_inert_and_each_memory_saver_warns(caplog):
    with planning(2):
        args = TrainingArguments(
            "o",
            split_norm_comm=True,
            bf16_full_eval=True,
            amp_master_grad=True,
            distributed_dataloader=True,
            tensor_parallel_config="sync_grad,sync_param",
            pipeline_parallel_config="enable_offload_queue",
            sharding="stage2 offload",
        )
    (notice,) = [record.message for record in caplog.records if record.levelname == "INFO"]
    for name in ("split_norm_comm", "bf16_full_eval", "amp_master_grad", "distributed_dataloader", "sync_param"):
        assert name in notice
    warned = sorted(record.message.split(" would")[0] for record in caplog.records if record.levelname == "WARNING")
    assert warned == ["enable_offload_queue in pipeline_parallel_config", "offload in sharding"]
    assert not args.amp_master_grad and not args.distributed_dataloader


def test_a_floor_above_the_rate_warns(caplog):
    TrainingArguments("o", min_lr=1.0)
    assert "min_lr (1.0) is above learning_rate" in caplog.text


def test_defaults_are_silent_even_when_read_back(caplog):
    dataclasses.replace(TrainingArguments("o"))
    assert not caplog.records


def test_option_words_that_act():
    assert TrainingArguments("o", sharding_parallel_config="enable_release_grads").release_grads
    assert not TrainingArguments("o", pipeline_parallel_config="enable_timer").skip_profile_timer
    assert TrainingArguments("o", unified_checkpoint_config="async_save").saves_in_background
    assert not TrainingArguments("o").saves_in_background
    args = TrainingArguments("o", unified_checkpoint=True, unified_checkpoint_config="async_save enable_all_options")
    assert dataclasses.replace(args, seed=1).unified_checkpoint_config == ["async_save", "enable_all_options"]


def test_degrees_read_as_scripts_expect():
    with planning(4):
        plain = TrainingArguments("o", tensor_parallel_degree=1)
    assert (plain.use_hybrid_parallel, plain.tensor_parallel_degree, plain.data_parallel_degree) == (False, -1, 4)
    assert (plain.world_size, plain.dataset_world_size, plain.local_rank, plain.weight_name_suffix) == (4, 4, 0, None)
    with planning(8):
        hybrid = ScriptArguments("o", sharding=True, tensor_model_parallel_size=2, distributed_dataloader=True)
    assert (hybrid.sharding, hybrid.sharding_parallel_degree) == ([ShardingOption.SHARD_OP], 4)
    assert (hybrid.pipeline_parallel_degree, hybrid.data_parallel_size, hybrid.tensor_model_parallel_size) == (1, 1, 2)
    assert (hybrid.weight_name_suffix, hybrid.optimizer_name_suffix) == ("tp00", "tp00_shard00")
    assert hybrid.should_load_dataset and hybrid.should_save_model_state and hybrid.logical_process_index == 0
    assert not hasattr(hybrid, "tensor_parallel_size")


def test_sharding_in_one_process_runs_and_says_so(caplog):
    args = TrainingArguments("o", sharding="stage2")
    assert (args.sharding, args.local_rank) == ([], -1) and "sharding=stage2" in caplog.text


def test_a_subclass_keeps_checks_and_can_be_copied():
    args = ScriptArguments("o", decay_steps=2)
    args.extra = "assigned later"
    assert (args.learning_rate, args.derived) == (2e-5, 3)
    for twin in (pickle.loads(pickle.dumps(args)), copy.deepcopy(args)):
        assert (twin, twin.extra, twin.layout) == (args, args.extra, args.layout)
    with pytest.raises(UserError, match="learning_rate is -1"):
        ScriptArguments("o", learning_rate=-1)


def test_a_users_field_wins_over_a_rename():
    @dataclass
    class Own(TrainingArguments):
        sharding_parallel_size: str = "mine"

    args = Own("o", sharding_parallel_size="given")
    assert (args.sharding_parallel_size, args.sharding_parallel_degree) == ("given", -1)


def test_secrets_show_nowhere(caplog):
    args = ScriptArguments("o", wandb_api_key=KEY, hub_token=KEY, wandb_http_proxy=f"http://me:{KEY}@localhost:3128")
    args.print_config()
    args.print_config(args, "Script")
    with pytest.raises(UserError) as caught:
        TrainingArguments("o", wandb_api_key=[KEY])
    views = [args.to_dict(), args.to_json_string(), args.to_sanitized_dict(), args, repr(args), caught.value]
    assert KEY not in " ".join(map(str, [*views, caplog.text]))
    assert "learning_rate: 2e-05" in caplog.text and args.to_dict()["pad_token"] == "<pad>"
    assert args.wandb_api_key == KEY
    assert (
        TrainingArguments("o", wandb_http_proxy=f"me:{KEY}@proxy:1").to_dict()["wandb_http_proxy"] == "<hidden>@proxy:1"
    )
    (read_back,) = PdArgumentParser(ScriptArguments).parse_dict(args.to_dict())
    assert read_back.wandb_api_key is None
    assert all(type(value) in (bool, int, float, str) for value in args.to_sanitized_dict().values())


def strategy(field):
    if field.name in OPTION_WORDS:
        return st.lists(st.sampled_from(list(OPTION_WORDS[field.name]))).map(" ".join)
    if field.choices:
        return st.sampled_from([choice for choice in field.choices if choice != "offload"])
    texts = st.text(min_size=1).filter(lambda text: text.strip() and "\0" not in text and "~" not in text)
    by_type = {bool: st.booleans(), int: st.integers(1, 2), float: st.floats(1e-5, 0.9), str: texts}
    by_type |= {kind | None: st.none() | values for kind, values in by_type.items()}
    by_type[list[str] | None] = st.lists(texts, max_size=2)
    by_type[list[list[int]] | None] = st.lists(st.lists(st.integers(1, 9), min_size=2, max_size=2).map(sorted))
    return by_type.get(field.annotation, st.just(field.default))


DRAWN = [
    field
    for field in describe(TrainingArguments).values()
    if field.support is not Support.REFUSED and field.name not in ("device", "wandb_api_key")
]
SETTINGS = st.lists(st.sampled_from(DRAWN), max_size=12).flatmap(
    lambda fields: st.fixed_dictionaries({field.name: strategy(field) for field in fields})
)


@given(SETTINGS, st.sampled_from([1, 4]))
@pytest.mark.slow
def test_arguments_survive_json_and_replace(tmp_path_factory, settings, processes):
    path = tmp_path_factory.getbasetemp() / "arguments.json"
    with planning(processes):
        try:
            args = TrainingArguments(**{"output_dir": "o"} | settings)
        except UserError:
            reject()
        path.write_text(args.to_json_string())
        assert PdArgumentParser(TrainingArguments).parse_json_file(path) == (args,)
        assert dataclasses.replace(args) == args
    assert json.loads(path.read_text()).keys() == describe(TrainingArguments).keys()
