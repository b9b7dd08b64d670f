"""The settings of a run, and their parser. Importing this does not import Paddle."""

from paddletrainer.arguments.enums import IntervalStrategy, OptimizerNames, SchedulerType, ShardingOption
from paddletrainer.arguments.fields import inert, memory_saver, refused, setting
from paddletrainer.arguments.findings import ArgumentsError, collecting
from paddletrainer.arguments.parser import PdArgumentParser
from paddletrainer.arguments.settings import Settings
from paddletrainer.arguments.training import TrainingArguments, planning
from paddletrainer.arguments.values import strtobool

__all__ = [
    "ArgumentsError",
    "IntervalStrategy",
    "OptimizerNames",
    "PdArgumentParser",
    "SchedulerType",
    "Settings",
    "ShardingOption",
    "TrainingArguments",
    "collecting",
    "inert",
    "memory_saver",
    "planning",
    "refused",
    "setting",
    "strtobool",
]
