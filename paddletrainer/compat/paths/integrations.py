"""PaddleNLP's `trainer.integrations`."""

from paddletrainer.callbacks.base import TrainerCallback
from paddletrainer.callbacks.trackers import (
    INTEGRATION_TO_CALLBACK,
    MLflowCallback,
    SwanLabCallback,
    TensorBoardCallback,
    VisualDLCallback,
    WandbCallback,
    rewrite_logs,
)
from paddletrainer.compat.names import lookup

__all__ = [
    "INTEGRATION_TO_CALLBACK",
    "MLflowCallback",
    "SwanLabCallback",
    "TensorBoardCallback",
    "TrainerCallback",
    "VisualDLCallback",
    "WandbCallback",
    "rewrite_logs",
]
__getattr__ = lookup(__name__)
