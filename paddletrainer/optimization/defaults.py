"""The optimizer and the schedule that the arguments describe."""

from collections.abc import Iterable
from typing import Any

import paddle
from paddle.optimizer.lr import LRScheduler

from paddletrainer.arguments import TrainingArguments
from paddletrainer.engine.clipping import SharedClip
from paddletrainer.engine.optimizers import as_list, schedule_of
from paddletrainer.logs import notice, warn_once
from paddletrainer.optimization.adamw import AdamW
from paddletrainer.optimization.decay import undecayed_parameters
from paddletrainer.optimization.schedules import get_scheduler

__all__ = ["attach_schedule", "build_optimizer", "build_schedule", "explain_own_optimizer", "optimizer_class"]


def build_schedule(args: TrainingArguments, total: int) -> LRScheduler:
    return get_scheduler(
        args.lr_scheduler_type,
        args.learning_rate,
        num_warmup_steps=args.get_warmup_steps(total),
        num_training_steps=max(0, getattr(args, "decay_steps", None) or 0) or total,
        num_cycles=args.num_cycles,
        lr_end=args.lr_end,
        power=args.power,
        min_lr=args.min_lr,
        decay_ratio=args.lr_decay_ratio,
    )


def optimizer_class(args: TrainingArguments) -> tuple[type, dict[str, Any]]:
    return AdamW, {"beta1": args.adam_beta1, "beta2": args.adam_beta2, "epsilon": args.adam_epsilon}


def build_optimizer(
    kind: type,
    keywords: dict[str, Any],
    args: TrainingArguments,
    model: paddle.nn.Layer,
    parameters: Iterable[Any] | None,
    schedule: LRScheduler | None,
) -> paddle.optimizer.Optimizer:
    """It holds frozen parameters too, since a callback may unfreeze them. Groups choose their own decay."""
    parameters = list(model.parameters() if parameters is None else parameters)
    are_groups = bool(parameters) and isinstance(parameters[0], dict)
    undecayed = undecayed_parameters(model)
    defaults = {
        "learning_rate": float(args.learning_rate) if schedule is None else schedule,
        "parameters": parameters,
        "weight_decay": float(args.weight_decay),
        "apply_decay_param_fun": None if are_groups else lambda name: name not in undecayed,
        "grad_clip": SharedClip(args.max_grad_norm) if args.max_grad_norm > 0 else None,
    }
    return kind(**(defaults | keywords))


def attach_schedule(schedule: LRScheduler | None, optimizers: Any, replaced: Any, default_optimizer: Any) -> None:
    """Give the arguments' schedule to those that hold the one it replaces, and to a default optimizer with none."""
    for optimizer in as_list(optimizers):
        held = schedule_of(optimizer)
        is_waiting = optimizer is default_optimizer if held is None else held is replaced
        if is_waiting and schedule is not None:
            optimizer.set_lr_scheduler(schedule)


def explain_own_optimizer(optimizer: Any, schedule: Any, default_schedule: Any) -> None:
    """Say which arguments do not reach an optimizer that the user has built."""
    attached = as_list([schedule_of(each) for each in as_list(optimizer)])
    unused = ["weight_decay", "optim", "adam_*"]
    if default_schedule not in attached:
        unused[:0] = "learning_rate", "lr_scheduler_type", "warmup_steps", "warmup_ratio"
    if not isinstance(optimizer, list | tuple):
        unused.append("max_grad_norm")
    notice(f"Your optimizer keeps its own settings, so these arguments do not apply: {', '.join(unused)}.")
    if any(each not in (*attached, default_schedule) for each in as_list(schedule)):
        warn_once("A schedule that you gave sets no optimizer's rate. Pass it to the optimizer as learning_rate.")
