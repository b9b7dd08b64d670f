"""PaddleNLP's `trainer.training_args`."""

from paddletrainer.arguments import IntervalStrategy, OptimizerNames, SchedulerType, ShardingOption, TrainingArguments
from paddletrainer.compat.helpers import default_logdir

__all__ = [
    "IntervalStrategy",
    "OptimizerNames",
    "SchedulerType",
    "ShardingOption",
    "TrainingArguments",
    "default_logdir",
]
