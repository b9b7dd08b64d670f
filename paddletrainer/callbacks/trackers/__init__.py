"""Where logs are sent: `metrics.jsonl` always, and the trackers that `report_to` names."""

from collections.abc import Iterator

from paddletrainer.arguments import ArgumentsError, TrainingArguments
from paddletrainer.arguments.misspellings import suggestion
from paddletrainer.arguments.values import words
from paddletrainer.callbacks.base import TrainerCallback
from paddletrainer.callbacks.trackers.base import Tracker, guarded, rewrite_logs
from paddletrainer.callbacks.trackers.boards import TensorBoardCallback, VisualDLCallback
from paddletrainer.callbacks.trackers.files import METRICS_NAME, MetricsFileCallback, RankMetricsCallback
from paddletrainer.callbacks.trackers.mlflow import MLflowCallback
from paddletrainer.callbacks.trackers.swanlab import SwanLabCallback
from paddletrainer.callbacks.trackers.wandb import WandbCallback

__all__ = [
    "INTEGRATION_TO_CALLBACK",
    "METRICS_NAME",
    "MLflowCallback",
    "SwanLabCallback",
    "TensorBoardCallback",
    "VisualDLCallback",
    "WandbCallback",
    "reporting_callbacks",
    "rewrite_logs",
    "tracker_problems",
]

#: A key that a script adds becomes a name that `report_to` takes.
INTEGRATION_TO_CALLBACK: dict[str, type[TrainerCallback]] = {
    "tensorboard": TensorBoardCallback,
    "visualdl": VisualDLCallback,
    "wandb": WandbCallback,
    "mlflow": MLflowCallback,
    "swanlab": SwanLabCallback,
}


def reporting_callbacks(args: TrainingArguments) -> list[TrainerCallback]:
    """Return the callbacks that record this run. A tracker that is unknown or not installed is an error."""
    if problems := list(tracker_problems(args)):
        raise ArgumentsError(problems)
    callbacks = [INTEGRATION_TO_CALLBACK[name]() for name in _names(args)]
    callbacks.append(MetricsFileCallback())
    if args.metrics_output_path:
        callbacks.append(RankMetricsCallback())
    return [guarded(callback) for callback in callbacks]


def tracker_problems(args: TrainingArguments) -> Iterator[str]:
    """Yield the problems with `report_to`, without importing any tracker."""
    for name in _names(args):
        tracker = INTEGRATION_TO_CALLBACK.get(name)
        if tracker is None:
            offer = suggestion(name, INTEGRATION_TO_CALLBACK) or f" Use {', '.join(INTEGRATION_TO_CALLBACK)} or none."
            yield f"report_to names {name!r}, which is not a known tracker.{offer}"
        elif isinstance(tracker, type) and issubclass(tracker, Tracker) and (problem := tracker.missing_package()):
            yield problem


def _names(args: TrainingArguments) -> list[str]:
    """Parse `report_to` again, because scripts also assign it after the arguments are built."""
    return [name for name in words(args.report_to or []) if name != "none"]
