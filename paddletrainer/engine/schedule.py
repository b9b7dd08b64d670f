"""How the micro-batches of a window run."""

import copy
from dataclasses import dataclass, field
from typing import Any, Protocol

import paddle

from paddletrainer.arguments import TrainingArguments
from paddletrainer.engine.arrivals import Arrivals
from paddletrainer.engine.replicas import Replicas
from paddletrainer.engine.window import Steps, Window
from paddletrainer.objective import collect_loss_parts

__all__ = ["Accumulate", "Losses", "Schedule"]


@dataclass
class Losses:
    """This rank's share of a window's losses, still on the device."""

    # Each micro-batch's loss times its weight.
    terms: list[paddle.Tensor] = field(default_factory=list)
    # (name, value, the micro-batch's weight)
    parts: list[tuple[str, Any, float]] = field(default_factory=list)


class Schedule(Protocol):
    #: What `Engine.backward` multiplies the loss by.
    loss_factor: float

    def window_size(self, held: int, most: int) -> int:
        """How many micro-batches this rank must run, when it has `held` and no data rank has more than `most`."""

    def run(self, model: paddle.nn.Layer, window: Window, steps: Steps, loss_scale: float) -> Losses:
        """Add the gradient of loss_scale * sum(weight * loss) to the parameters."""


class Accumulate:
    """One micro-batch after the other, each through the Trainer's `training_step`."""

    def __init__(self, replicas: Replicas, arrivals: Arrivals, args: TrainingArguments) -> None:
        self._replicas, self._arrivals, self._args = replicas, arrivals, args
        self.loss_factor = 1.0

    def window_size(self, held: int, most: int) -> int:
        return most if self._replicas.trains_in_lockstep else held

    def run(self, model: paddle.nn.Layer, window: Window, steps: Steps, loss_scale: float) -> Losses:
        losses, size = Losses(), len(window.batches)
        try:
            for index, batch in enumerate(window.batches):
                # A training step divides by the accumulation count. The factor makes the true weight of that.
                factor = batch.weight * self._args.gradient_accumulation_steps
                with (
                    steps.observe(index, size, batch.inputs),
                    self._replicas.micro_batch(),
                    collect_loss_parts() as parts,
                ):
                    self._weigh_by(factor, loss_scale, steps)
                    loss = steps.train(copy.copy(batch.inputs), index)
                if batch.weight:
                    losses.terms.append(loss if factor == 1 else loss * factor)
                    losses.parts += [(name, value, batch.weight) for name, value in parts.items()]
        finally:
            self._weigh_by(1.0, 1.0, steps)
        return losses

    def _weigh_by(self, factor: float, loss_scale: float, steps: Steps) -> None:
        if "training_step" in steps.overridden:  # it starts the backward pass itself, and may not scale the loss
            self._arrivals.factor, self._arrivals.missing_scale = factor, loss_scale
        else:
            self.loss_factor = factor
