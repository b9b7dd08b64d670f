"""Takes the time spent waiting for other ranks out of `time/forward-backward`, and shows it apart."""

import contextlib
from collections.abc import Iterator
from typing import Any

from paddletrainer.timers import get_timers

__all__ = ["TimedCalls", "timed_apart"]


@contextlib.contextmanager
def timed_apart(name: str) -> Iterator[None]:
    """Time a block that lies within the forward and backward passes under `name` alone."""
    timers = get_timers()
    if timers is None:
        yield
        return
    timers("forward-backward").stop()
    try:
        with timers(name):
            yield
    finally:
        timers("forward-backward").start()


class TimedCalls:
    """Stands in for one of fleet's communication objects, and times the calls made on it under `name`."""

    def __init__(self, target: Any, name: str) -> None:
        vars(self).update(_target=target, _name=name)

    def __getattr__(self, attribute: str) -> Any:
        value = getattr(self._target, attribute)
        return timed_apart(self._name)(value) if callable(value) else value

    def __setattr__(self, attribute: str, value: Any) -> None:
        setattr(self._target, attribute, value)
