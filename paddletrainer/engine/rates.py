"""Learning rates that were edited during a run, told apart from those that the run was set up with."""

import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from paddle.optimizer import LBFGS
from paddle.optimizer.lr import LambdaDecay, LRScheduler

from paddletrainer.engine.optimizers import Optimizers, rate_of
from paddletrainer.engine.replicas import Replicas
from paddletrainer.logs import warn_once
from paddletrainer.tensormaps import listed

__all__ = ["Edits", "Rates"]

#: For each rate, its value without the edit and with it.
Edits = Mapping[str, Sequence[float]]


class _Rate(NamedTuple):
    value: float
    assign: Callable[[float], object]


class Rates:
    """An edit returns only to a rate that is set up as before. So a rate that the user has changed since then wins."""

    def __init__(self, replicas: Replicas, optimizers: Callable[[], Optimizers]) -> None:
        self._replicas, self._optimizers = replicas, optimizers
        self._initial: dict[str, float] = {}
        self._final: dict[str, float] = {}
        self._resumed: tuple[Optimizers, Edits] | None = None

    def edits(self) -> Edits:
        pairs = {key: [self._initial.get(key, value), value] for key, value in self._values().items()}
        # An edit of a formula's base shows only after its next step, and an edit of its rate only until then.
        present = {key: [float(each.get_lr()), float(each.last_lr)] for key, each in self._formulas()}
        return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]} | present

    def resume(self, edits: Edits) -> None:
        """Have the `followed` block of the run that is being set up begin with these."""
        self._resumed = self._optimizers(), edits

    @contextmanager
    def followed(self) -> Iterator[None]:
        """The block around a run's updates. What `on_train_begin` does comes before it, as a resumed run repeats it."""
        # What an earlier run of the same Trainer has left is not how the user set a rate up.
        self._initial = {
            key: self._initial.get(key, value) if self._final.get(key) == value else value
            for key, value in self._values().items()
        }
        resumed, self._resumed = self._resumed, None
        if resumed and resumed[0] is self._optimizers():
            self._apply(resumed[1])
        try:
            yield
        finally:
            self._final = self._values()

    def _apply(self, edits: Edits) -> None:
        dropped = []
        for key, rate in self._rates():
            initial = self._initial[key]
            before, edited = edits.get(key, (initial, initial))
            if initial not in (before, edited):
                dropped.append(key)
            if (value := edited if before == initial else initial) != rate.value:
                rate.assign(value)
        for key, formula in self._formulas():
            if key in edits and edits[key][0] == formula.get_lr():
                formula.last_lr = edits[key][1]
        if dropped:
            warn_once(
                f"The stored run had edited these learning rates: {listed(dropped)}. "
                "This run sets them up with other values than that one did, and keeps its own."
            )

    def _values(self) -> dict[str, float]:
        return {key: rate.value for key, rate in self._rates()}

    def _rates(self) -> Iterator[tuple[str, _Rate]]:
        optimizers = self._optimizers()
        for index, member in enumerate(optimizers.members):
            if isinstance(member, LBFGS):
                yield f"optimizer/{index}", _Rate(rate_of(member), partial(setattr, member, "learning_rate"))
            elif isinstance(plain := getattr(member, "_learning_rate", None), float):  # `get_lr` may be overridden
                yield f"optimizer/{index}", _Rate(plain, member.set_lr)
        for index, schedule in enumerate(optimizers.schedules):
            after_warmup = getattr(schedule, "learning_rate", None)  # LinearWarmup wraps another schedule
            curve = after_warmup if isinstance(after_warmup, LRScheduler) else schedule
            if isinstance(base := getattr(curve, "base_lr", None), numbers.Real):
                yield f"base_lr/{index}", _Rate(float(base), partial(_rebase, curve))
        for name, parameter in self._replicas.parameters.items():
            attributes = getattr(parameter, "optimize_attr", None) or {}
            if isinstance(factor := attributes.get("learning_rate"), numbers.Real):
                rate = _Rate(float(factor), partial(attributes.__setitem__, "learning_rate"))
                yield f"factor/{self._replicas.whole_names[name]}", rate

    def _formulas(self) -> Iterator[tuple[str, LambdaDecay]]:
        """The schedules whose present rate a resumed run works out anew. The others' is in their state dict."""
        for index, schedule in enumerate(self._optimizers().schedules):
            if isinstance(schedule, LambdaDecay):
                yield f"last_lr/{index}", schedule


def _rebase(schedule: LRScheduler, base: float) -> None:
    schedule.base_lr = base
    if isinstance(schedule, LambdaDecay):
        schedule.last_lr = schedule.get_lr()
