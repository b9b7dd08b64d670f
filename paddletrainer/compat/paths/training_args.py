"""PaddleNLP's `trainer.training_args`."""

from paddletrainer.arguments import IntervalStrategy, OptimizerNames, SchedulerType, ShardingOption, TrainingArguments
from paddletrainer.compat.helpers import default_logdir
from paddletrainer.compat.names import lookup

__all__ = [
    "IntervalStrategy",
    "OptimizerNames",
    "SchedulerType",
    "ShardingOption",
    "TrainingArguments",
    "default_logdir",
]
__getattr__ = lookup(__name__)
