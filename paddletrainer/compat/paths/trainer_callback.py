"""PaddleNLP's `trainer.trainer_callback`."""

from paddletrainer.arguments import IntervalStrategy, TrainingArguments
from paddletrainer.callbacks.base import TrainerCallback
from paddletrainer.callbacks.flow import DefaultFlowCallback, EarlyStoppingCallback
from paddletrainer.callbacks.handler import CallbackHandler
from paddletrainer.callbacks.progress import PrinterCallback, ProgressCallback
from paddletrainer.compat.names import lookup
from paddletrainer.data.loading.loaders import has_length
from paddletrainer.state import TrainerControl, TrainerState

__all__ = [
    "CallbackHandler",
    "DefaultFlowCallback",
    "EarlyStoppingCallback",
    "IntervalStrategy",
    "PrinterCallback",
    "ProgressCallback",
    "TrainerCallback",
    "TrainerControl",
    "TrainerState",
    "TrainingArguments",
    "has_length",
]
__getattr__ = lookup(__name__)
