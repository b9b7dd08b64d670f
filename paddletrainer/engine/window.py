"""What the Trainer hands the engine for one update."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import paddle

__all__ = ["MicroBatch", "Steps", "Window"]


@dataclass
class MicroBatch:
    inputs: Any
    # The update's loss is the mean over data ranks of the sum of weight * loss. A filler has weight 0.
    weight: float


@dataclass
class Window:
    """This rank's micro-batches for one update. The counts are those of all data ranks together."""

    batches: list[MicroBatch]
    items: float  # what the loss averages over
    rows: int
    tokens: int
    own: int  # how many of the batches are no fillers; they come first


def _unobserved(index: int, size: int, inputs: Any) -> AbstractContextManager[None]:
    return nullcontext()


@dataclass
class Steps:
    """The Trainer's side of an update."""

    # (inputs, position in the window) -> the loss over gradient_accumulation_steps, after its backward pass
    train: Callable[[Any, int], paddle.Tensor]
    # inputs -> the loss, with no backward pass; for a schedule that cannot call `train`
    loss: Callable[[Any], paddle.Tensor]
    # The Trainer's methods that the user has replaced.
    overridden: frozenset[str] = frozenset()
    # (position, window size, inputs) -> a block around that micro-batch, in which callbacks hear of it
    observe: Callable[[int, int, Any], AbstractContextManager[None]] = _unobserved
    # Called once the gradients are reduced, before they are clipped.
    before_optimizer: Callable[[], None] = lambda: None

    def unobserved(self) -> "Steps":
        """The same steps, of which no callback hears."""
        return replace(self, observe=_unobserved, before_optimizer=lambda: None)
