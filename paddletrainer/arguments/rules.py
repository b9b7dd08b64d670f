"""The rules that connect several fields of `TrainingArguments`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from paddletrainer.arguments.enums import IntervalStrategy, SchedulerType, ShardingOption
from paddletrainer.arguments.fields import Support, describe
from paddletrainer.arguments.findings import note, note_unused
from paddletrainer.arguments.options import OPTION_WORDS, TRACKER_PACKAGES, is_installed
from paddletrainer.arguments.values import words
from paddletrainer.backend import cards
from paddletrainer.backend.devices import HOST
from paddletrainer.optimization.catalog import OPTIMIZERS

if TYPE_CHECKING:
    from paddletrainer.arguments.training import TrainingArguments


def fill_in(args: TrainingArguments) -> None:
    _fill_in_reporting(args)
    _fill_in_evaluation(args)
    _apply_option_words(args)
    _apply_paddleformers_switches(args)
    args.hybrid_parallel_topo_order = args.hybrid_parallel_topo_order or "pp_first"
    if args.no_cuda and not args.device:
        args.device = "cpu"
    if args.min_lr > args.learning_rate:  # no error, since the script's own optimizer may bring another rate
        note(warnings=[f"min_lr ({args.min_lr}) is above learning_rate ({args.learning_rate})."])
    if args.amp_master_grad and not (args.fp16 or args.bf16):
        switch_off(args, "amp_master_grad", "without fp16 or bf16")


def switch_off(args: TrainingArguments, name: str, reason: str) -> None:
    """Turn off a switch that has no effect in this run, and list it in the notice."""
    setattr(args, name, False)
    note(inert=[f"{name} ({reason})"])


def find_problems(args: TrainingArguments) -> Iterator[str]:
    yield from _run_problems(args)
    yield from _optimizer_problems(args)
    yield from _interval_problems(args)
    for first, second in (("fp16", "bf16"), ("fp16_full_eval", "bf16_full_eval")):
        if getattr(args, first) and getattr(args, second):
            yield f"{first} and {second} are both true. Choose one."


def _fill_in_reporting(args: TrainingArguments) -> None:
    args.output_dir = os.path.expanduser(args.output_dir)
    # The same folder at every start, so that a resumed run continues its curve.
    args.logging_dir = os.path.expanduser(args.logging_dir or os.path.join(args.output_dir, "runs"))
    args.run_name = args.output_dir if args.run_name is None else args.run_name
    args.disable_tqdm = bool(args.disable_tqdm)
    asked = args.report_to or []
    installed = [name for name, package in TRACKER_PACKAGES.items() if "all" in asked and is_installed(package)]
    args.report_to = [name for name in dict.fromkeys([*installed, *asked]) if name not in ("all", "none")]


def _fill_in_evaluation(args: TrainingArguments) -> None:
    if args.do_eval and args.evaluation_strategy is IntervalStrategy.NO:
        args.evaluation_strategy = IntervalStrategy.STEPS
    args.do_eval = args.evaluation_strategy is not IntervalStrategy.NO
    if args.evaluation_strategy is IntervalStrategy.STEPS and not args.eval_steps:
        args.eval_steps = max(args.logging_steps, 0)
    if args.load_best_model_at_end and not args.metric_for_best_model:
        args.metric_for_best_model = "loss"
    if args.greater_is_better is None and args.metric_for_best_model:
        args.greater_is_better = not args.metric_for_best_model.endswith("loss")


def _apply_option_words(args: TrainingArguments) -> None:
    chosen = {field: words(getattr(args, field)) for field in OPTION_WORDS}
    if "enable_release_grads" in chosen["pipeline_parallel_config"] + chosen["sharding_parallel_config"]:
        args.release_grads = True
    if "enable_timer" in chosen["pipeline_parallel_config"]:
        args.skip_profile_timer = False
    if args.unified_checkpoint:
        args.unified_checkpoint_config = chosen["unified_checkpoint_config"]
    support = {f"{word} in {field}": OPTION_WORDS[field][word] for field in chosen for word in chosen[field]}
    if ShardingOption.OFFLOAD in args.sharding:
        support["offload in sharding"] = Support.MEMORY_SAVER
    note_unused(support)


def _apply_paddleformers_switches(args: TrainingArguments) -> None:
    # A field that a subclass has defined again has the meaning that the subclass gives it.
    on = {name for name, field in describe(type(args)).items() if field.gives_way and getattr(args, name)}
    if "recompute_granularity" in on:
        args.recompute = True
    if "reorder_pipeline_priority" in on:
        args.hybrid_parallel_topo_order = "sharding_first"
    if on & {"pp_release_grads", "sd_release_grads"}:
        args.release_grads = True
    if "deterministic_mode" in on:
        args.full_determinism = True
    if "timer" in on:
        args.skip_profile_timer = False


def _run_problems(args: TrainingArguments) -> Iterator[str]:
    if not args.output_dir.strip():
        yield "output_dir is empty. Name the folder for the results."
    if args.max_steps <= 0 and not 0 <= args.num_train_epochs < float("inf"):
        yield f"num_train_epochs is {args.num_train_epochs}. Make it a positive number, or set max_steps."
    if args.device and not cards.is_device_name(args.device):
        yield f"device is {args.device!r}. Use cpu, gpu, xpu or the name of a plugin such as npu, or leave it unset."
    elif args.no_cuda and args.device != HOST:
        yield f"no_cuda is true, but device is {args.device!r}. Remove one of them."
    for interval in args.skip_data_intervals or ():
        if len(interval) != 2 or not 1 <= interval[0] <= interval[1]:
            yield f"skip_data_intervals holds {interval}, but each range must be [first, last], counted from 1."


def _optimizer_problems(args: TrainingArguments) -> Iterator[str]:
    if args.optim.value not in OPTIMIZERS:
        yield (
            f"optim is {args.optim.value!r}, which is not supported, as Paddle has no such optimizer. "
            "Use adamw, or give the Trainer your own with optimizers=."
        )
    if args.lr_scheduler_type is SchedulerType.POLYNOMIAL and args.lr_end >= args.learning_rate:
        yield f"lr_end is {args.lr_end}, but a polynomial schedule needs it below learning_rate ({args.learning_rate})."


def _interval_problems(args: TrainingArguments) -> Iterator[str]:
    by_steps = IntervalStrategy.STEPS
    if args.logging_strategy is by_steps and args.logging_steps < 1:
        yield f"logging_steps is {args.logging_steps}. Make it at least 1, or set logging_strategy to no."
    elif args.evaluation_strategy is by_steps and not args.eval_steps:
        yield "evaluation_strategy is steps, but neither eval_steps nor logging_steps is positive. Set eval_steps."
    if not args.load_best_model_at_end:
        return
    if args.save_strategy is not args.evaluation_strategy:
        yield (
            f"load_best_model_at_end needs save_strategy ({args.save_strategy.value}) to equal "
            f"evaluation_strategy ({args.evaluation_strategy.value}), so that every checkpoint has a score."
        )
    elif args.save_strategy is by_steps and args.eval_steps and args.save_steps % args.eval_steps:
        yield (
            f"load_best_model_at_end needs save_steps ({args.save_steps}) to be a multiple of "
            f"eval_steps ({args.eval_steps}), so that every checkpoint has a score."
        )
