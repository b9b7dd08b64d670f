"""Where the learning-rate schedules stand."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from paddle.optimizer.lr import LambdaDecay, LRScheduler, ReduceOnPlateau

__all__ = ["describe", "restore"]


def describe(schedules: Sequence[LRScheduler]) -> list[dict[str, Any]]:
    return [{"class": type(each).__name__, "state": each.state_dict()} for each in schedules]


def restore(schedules: Sequence[LRScheduler], records: list[dict[str, Any]], length_changed: bool) -> None:
    """A schedule that is new goes to where the first stored one stood."""
    for schedule, record in zip(schedules, records + records[:1] * len(schedules), strict=False):
        _restore(schedule, record, length_changed)


def _restore(schedule: LRScheduler, record: Mapping[str, Any], length_changed: bool) -> None:
    """The stored rate is that of the old curve, so it is kept only where the curve cannot have changed."""
    state, step = record["state"], record["state"].get("last_epoch", 0)
    is_formula, follows_scores = isinstance(schedule, LambdaDecay), isinstance(schedule, ReduceOnPlateau)
    if not is_formula and not follows_scores:
        # Some of Paddle's schedules build each rate on the last, and some keep counters outside their state dict.
        for _ in range(int(step - schedule.last_epoch)):
            schedule.step()
        if length_changed and schedule.last_epoch == step:
            return
    if record["class"] in (None, type(schedule).__name__) and state.keys() == schedule.state_dict().keys():
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There are some unused values")  # LinearWarmup, of its own state
            schedule.set_state_dict(state)
    if is_formula:
        schedule.step(step)
