"""Named stopwatches for the phases of an update."""

import time
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

from paddletrainer import runtime
from paddletrainer.logs import notice

__all__ = ["Timer", "Timers", "disable_timers", "get_timers", "set_timers", "timed"]

_UNTIMED = nullcontext()


class Timer:
    """Adds up the time between `start` and `stop`, or inside `with`. It waits for the device at both ends."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._started: float | None = None

    def start(self) -> None:
        self.stop()
        self._started = _now()

    def stop(self) -> None:
        if self._started is not None:
            self._seconds += _now() - self._started
            self._started = None

    def reset(self) -> None:
        self._seconds, self._started = 0.0, None

    def elapsed(self, reset: bool = True) -> float:
        """The seconds so far. A running timer runs on."""
        if self._started is not None:
            self.start()
        seconds = self._seconds
        if reset:
            self._seconds = 0.0
        return seconds

    def __enter__(self) -> None:
        self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()


class Timers:
    """`timers(name)` is the timer of that name, made on first use."""

    def __init__(self) -> None:
        self.timers: dict[str, Timer] = {}

    def __call__(self, name: str, use_event: bool = False) -> Timer:
        return self.timers.setdefault(name, Timer())

    def milliseconds(self, updates: int) -> dict[str, float]:
        """The log entries: each timer's time per update since the last call."""
        return {f"time/{name}": 1000 * timer.elapsed() / updates for name, timer in self.timers.items()}

    def log(self, names: Iterable[str], normalizer: float = 1.0, reset: bool = True) -> None:
        """Print the named timers, slowest first."""
        spent = sorted(((1000 * self(name).elapsed(reset) / normalizer, name) for name in names), reverse=True)
        notice(" | ".join(["time (ms)", *(f"{name} : {milliseconds:.2f}" for milliseconds, name in spent)]))


_timers: Timers | None = None


def get_timers() -> Timers | None:
    """The timers of this process, or None while timing is off."""
    return _timers


def set_timers() -> None:
    """Switch timing on, with fresh timers."""
    global _timers
    _timers = Timers()


def disable_timers() -> None:
    global _timers
    _timers = None


def timed(name: str) -> AbstractContextManager[None]:
    """Time a block under `name`. While timing is off this reads no clock and waits for no device."""
    return _UNTIMED if _timers is None else _timers(name)


def _now() -> float:
    runtime.synchronize()
    return time.perf_counter()
