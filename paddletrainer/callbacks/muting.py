"""Keeps a rerun that trains nothing out of the trackers."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from paddletrainer.callbacks.handler import CallbackHandler
from paddletrainer.callbacks.trackers import INTEGRATION_TO_CALLBACK, METRICS_NAME
from paddletrainer.callbacks.trackers.base import Tracker
from paddletrainer.callbacks.trackers.files import RankMetricsCallback


@contextmanager
def trackers_muted(handler: CallbackHandler) -> Iterator[None]:
    """Pass no event to the trackers inside the block."""
    with _without_trackers(handler.internal), _without_trackers(handler.callbacks):
        yield


@contextmanager
def _without_trackers(callbacks: list[Any]) -> Iterator[None]:
    kinds = {Tracker, RankMetricsCallback, *INTEGRATION_TO_CALLBACK.values()}
    muted = [(place, each) for place, each in enumerate(callbacks) if kinds.intersection(type(each).__mro__)]
    for place, _ in reversed(muted):
        del callbacks[place]
    try:
        yield
    finally:
        for place, tracker in muted:
            callbacks.insert(place, tracker)


def has_reported_end(output_dir: str) -> bool:
    """Return whether the trackers have the summary of the last run that began in `output_dir`."""
    try:
        with Path(output_dir, METRICS_NAME).expanduser().open("rb") as lines:
            return any(b'"train_runtime"' in line for line in lines)
    except OSError:
        return False
