"""What a call of the model returns."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import paddle

from paddletrainer.errors import UserError


class Logits(NamedTuple):
    logits: paddle.Tensor


class Loss(NamedTuple):
    loss: paddle.Tensor


class HiddenStates(NamedTuple):
    hidden_states: tuple[paddle.Tensor, ...]


class SampleScores(NamedTuple):
    """Both tensors have one entry for each sample, in row order."""

    sample_log_probs: paddle.Tensor
    sample_label_counts: paddle.Tensor


class BalancedSampleScores(NamedTuple):
    """The `SampleScores` of a model with a balance loss. That is not yet multiplied by `balance_loss_coef`."""

    sample_log_probs: paddle.Tensor
    sample_label_counts: paddle.Tensor
    sample_balance_losses: paddle.Tensor


class Classified(NamedTuple):
    loss: paddle.Tensor
    logits: paddle.Tensor


class BalancedLogits(NamedTuple):
    """A classifier's logits, and balance losses as in `BalancedSampleScores`."""

    logits: paddle.Tensor
    sample_balance_losses: paddle.Tensor


class LossAndLogits(tuple):
    """The pair (loss, logits). The logits are computed only if and when the caller reads them."""

    __match_args__: tuple[str, ...] = ("loss", "logits")
    _make_logits: Callable[[], paddle.Tensor] | None
    _logits: paddle.Tensor

    def __new__(cls, loss: paddle.Tensor, make_logits: Callable[[], paddle.Tensor], *more: Any) -> "LossAndLogits":
        pair = super().__new__(cls, (loss, None, *more))
        pair._make_logits = make_logits if paddle.is_grad_enabled() else paddle.no_grad()(make_logits)
        return pair

    @property
    def loss(self) -> paddle.Tensor:
        return super().__getitem__(0)

    @property
    def logits(self) -> paddle.Tensor:
        if self._make_logits:
            self._logits, self._make_logits = self._make_logits(), None
        return self._logits

    def __getitem__(self, index: Any) -> Any:
        names = self.__match_args__[index]
        return tuple(getattr(self, name) for name in names) if isinstance(index, slice) else getattr(self, names)

    def __iter__(self) -> Iterator[paddle.Tensor]:
        return (getattr(self, name) for name in self.__match_args__)

    # The inherited operators would copy the placeholder, and not the logits.
    def __add__(self, other: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*self, *other)

    def __radd__(self, other: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*other, *self)

    def __repr__(self) -> str:
        return f"LossAndLogits(loss={self.loss!r}, logits=...)"


class LossLogitsAndHiddenStates(LossAndLogits):
    __match_args__ = ("loss", "logits", "hidden_states")

    @property
    def hidden_states(self) -> tuple[paddle.Tensor, ...]:
        return tuple.__getitem__(self, 2)


def with_hidden_states(outputs: Any, states: Sequence[paddle.Tensor] | None) -> Any:
    """Return the outputs with the further field `hidden_states`, if there are any."""
    if states is None:
        return outputs
    if isinstance(outputs, LossAndLogits):
        return LossLogitsAndHiddenStates(outputs.loss, lambda: outputs.logits, tuple(states))
    return _extended(type(outputs).__name__, outputs._fields)(*outputs, tuple(states))


@functools.cache
def _extended(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, [*fields, "hidden_states"])


def backward_once(x: paddle.Tensor) -> paddle.Tensor:
    """Make a second backward pass through `x` an error. Paddle crashes when one reaches a custom PyLayer."""
    passes = itertools.count()

    def check(_: paddle.Tensor) -> None:
        if next(passes):
            raise UserError(
                "The model's graph allows one backward pass, even with retain_graph. "
                "Add the losses up and call backward once, or call the model again."
            )

    if not x.stop_gradient:
        x.register_hook(check)
    return x
