"""The callbacks that a Trainer starts with."""

from collections.abc import Iterable
from typing import Any

from paddletrainer.arguments import TrainingArguments
from paddletrainer.callbacks.flow import DefaultFlowCallback
from paddletrainer.callbacks.progress import PrinterCallback, ProgressCallback
from paddletrainer.callbacks.tokens import TokenCounter
from paddletrainer.callbacks.trackers import reporting_callbacks
from paddletrainer.callbacks.trackers.files import MetricsFileCallback, RankMetricsCallback

DEFAULT_CALLBACKS: list[Any] = [DefaultFlowCallback]
DEFAULT_PROGRESS_CALLBACK = ProgressCallback


def starting_callbacks(args: TrainingArguments, given: Iterable[Any]) -> tuple[list[Any], list[Any]]:
    """Return the callbacks that scripts see, in PaddleNLP's order, and those that are internal to the Trainer."""
    reporting = reporting_callbacks(args)
    files = [each for each in reporting if type(each) in (MetricsFileCallback, RankMetricsCallback)]
    trackers = [each for each in reporting if each not in files]
    display = PrinterCallback if args.disable_tqdm else DEFAULT_PROGRESS_CALLBACK
    counters = [TokenCounter()] if args.count_trained_tokens else []
    return [*DEFAULT_CALLBACKS, *trackers, *given, display], [*files, *counters]
