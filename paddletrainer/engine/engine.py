"""The order of an update: run the window, reduce, unscale, measure, skip or clip, step, and later clear."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import paddle

from paddletrainer.arguments import TrainingArguments
from paddletrainer.distributed import topology
from paddletrainer.engine.arrivals import Arrivals
from paddletrainer.engine.clipping import squared_norm
from paddletrainer.engine.optimizers import Optimizers
from paddletrainer.engine.precision import Precision
from paddletrainer.engine.replicas import Replicas
from paddletrainer.engine.schedule import Accumulate, Losses
from paddletrainer.engine.window import Steps, Window
from paddletrainer.errors import NonFiniteError, UserError
from paddletrainer.state import Means
from paddletrainer.timers import timed

__all__ = ["Engine", "Update"]


@dataclass
class Update:
    """What one window gave, the same on every rank."""

    losses: dict[str, float] = field(default_factory=dict)  # "loss" and its named parts
    squared_norms: dict[str, float] = field(default_factory=dict)  # before clipping

    @property
    def grad_norm(self) -> float:
        return math.sqrt(sum(self.squared_norms.values()))


class Engine:
    """Makes updates. Callbacks get it as the keyword `engine`, for `gradients` and `master_weights`."""

    def __init__(self, model: paddle.nn.Layer, args: TrainingArguments) -> None:
        self.model = self.wrapped = model
        self.topology = topology.current()
        self.precision = Precision()
        self.replicas = Replicas()
        self.parameters: dict[str, paddle.Tensor] = dict(model.named_parameters())
        self._args = args
        self._arrivals = Arrivals()
        self._arrivals.watch(self.parameters)
        self.schedule = Accumulate(self.replicas, self._arrivals, args)
        self.optimizers = Optimizers(None, None, self.parameters, args.max_grad_norm)
        self._active: set[str] = set()
        self._holds_spent_gradients = False

    def prepare(self, optimizer: Any, schedule: Any, criterion: Any) -> None:
        """Take the optimizers and schedules, each one or a list. Load weights before this, and their state after."""
        if isinstance(criterion, paddle.nn.Layer):
            self.parameters.update(criterion.named_parameters(prefix="criterion"))
        self.optimizers = Optimizers(optimizer, schedule, self.parameters, self._args.max_grad_norm)
        self.parameters.update(self.optimizers.parameters())
        self._arrivals.watch(self.parameters)
        for parameter in self.parameters.values():  # left by the user's own backward passes
            _drop_gradient(parameter)

    def check_trainable(self) -> None:
        if all(parameter.stop_gradient for parameter in self.parameters.values()):
            raise UserError(
                f"{type(self.model).__name__} has nothing to train: it has no parameters, or all are frozen. "
                "Set stop_gradient=False on those that should learn."
            )

    def window_size(self, held: int, most: int) -> int:
        """How many micro-batches this rank must run for an update, fillers included."""
        return self.schedule.window_size(held, most)

    def evaluation_size(self, held: int, most: int) -> int:
        """The same for a round of evaluation."""
        return most if self.replicas.in_lockstep else held

    def backward(self, loss: paddle.Tensor) -> None:
        """The backward pass of a training step."""
        if not loss.stop_gradient:
            (loss if self.schedule.loss_factor == 1 else loss * self.schedule.loss_factor).backward()

    def update(self, window: Window, steps: Steps, number: int) -> Update:
        """Make update `number`. Its gradients stay for observers until `clear`."""
        self.clear()
        try:
            losses = self._accumulate(window, steps)
            steps.before_optimizer()
            with timed("optimizer-step"):
                update = self._measure_and_clip(losses, number)
                self._step(window, steps, update, number)
                self.optimizers.advance_schedules()
        finally:
            self._holds_spent_gradients = True
        return update

    def clear(self) -> None:
        """Zero or release the gradients of the last update, if that is still to do."""
        if not self._holds_spent_gradients:
            return
        self._holds_spent_gradients = False
        with timed("optimizer-step"):
            self.optimizers.clear(self._args.release_grads)
            # An optimizer passes over what it does not hold, and over what was frozen after the backward pass.
            held = self.optimizers.parameters()
            for name, parameter in self.parameters.items():
                if parameter.stop_gradient or name not in held:
                    _drop_gradient(parameter)
        self._arrivals.used.clear()
        self._active = set()

    def gradients(self) -> dict[str, paddle.Tensor]:
        """The live gradients of the parameters that the window used, by dotted name."""
        found = ((name, parameter._grad_ivar()) for name, parameter in self.parameters.items() if name in self._active)
        return {name: gradient for name, gradient in found if gradient is not None}

    @paddle.no_grad()
    def squared_gradient_norms(self) -> dict[str, float]:
        """The sum of squares of each whole gradient. Every rank must call it."""
        gradients = self.gradients()
        return dict(zip(gradients, _read([squared_norm(each) for each in gradients.values()]), strict=True))

    def master_weights(self) -> dict[str, paddle.Tensor]:
        """The weights that the optimizers update, by dotted name. After changing them, call `publish_weights`."""
        return dict(self.parameters)

    def publish_weights(self) -> None:
        """Bring the model's weights in line with the master weights. Every rank must call it."""

    def sample(self, window: Window, steps: Steps) -> dict[str, paddle.Tensor]:
        """The window's unscaled gradient, with no update, and with gradients and buffers left as they are."""
        with self._set_aside():
            self._accumulate(window, steps)
            return {name: gradient.detach().clone() for name, gradient in self.gradients().items()}

    def _accumulate(self, window: Window, steps: Steps) -> Losses:
        with timed("forward-backward"):
            losses = self.schedule.run(self.wrapped, window, steps, 1.0)
        with timed("all-reduce"):
            self._active = self.replicas.reduce(self.parameters, set(self._arrivals.used))
        return losses

    @paddle.no_grad()
    def _measure_and_clip(self, losses: Losses, number: int) -> Update:
        held = self.optimizers.parameters()
        gradients = {
            name: each for name, each in self.gradients().items() if name in held and not held[name].stop_gradient
        }
        # The only read from the device in an update.
        values = iter(
            _read([*map(squared_norm, gradients.values()), *losses.terms, *(part[1] for part in losses.parts)])
        )
        update = Update(squared_norms=dict(zip(gradients, values, strict=False)))
        if losses.terms:
            update.losses["loss"] = sum(next(values) for _ in losses.terms)
        parts = Means()
        for (name, _, weight), value in zip(losses.parts, values, strict=True):
            parts.add({name: value}, weight)
        update.losses = parts.result() | update.losses
        _check_finite(update, number)
        for clip in self.optimizers.clips():
            clip.apply(held, gradients, update.squared_norms)
        return update

    def _step(self, window: Window, steps: Steps, update: Update, number: int) -> None:
        active = set(update.squared_norms)
        if not self.optimizers.needs_closure:
            self.optimizers.step(active, None)
            return
        before = {name: self.parameters[name].detach().clone() for name in active}
        try:
            self.optimizers.step(active, self._closure(window, steps, update, number))
        except NonFiniteError:  # the optimizer has moved the weights on its way there
            for name, weight in before.items():
                self.parameters[name].set_value(weight)
            raise

    def _closure(self, window: Window, steps: Steps, first: Update, number: int) -> Callable[[], paddle.Tensor]:
        """Each call runs the window once. The run that is already made serves the first, unless weights have moved."""
        ready = [first] if len(self.optimizers.members) == 1 else []
        dtype = self.parameters[next(iter(first.squared_norms))].dtype if first.squared_norms else None

        def closure() -> paddle.Tensor:
            if not ready:
                for parameter in self.parameters.values():
                    _drop_gradient(parameter)
                self._arrivals.used.clear()
                with paddle.enable_grad():
                    losses = self._accumulate(window, steps.unobserved())
                ready.append(self._measure_and_clip(losses, number))
            return paddle.to_tensor(ready.pop().losses["loss"], dtype=dtype)

        return closure

    @contextmanager
    def _set_aside(self) -> Iterator[None]:
        live = {name: parameter._grad_ivar() for name, parameter in self.parameters.items()}
        gradients = {name: gradient.detach().clone() for name, gradient in live.items() if gradient is not None}
        buffers = [(buffer, buffer.detach().clone()) for buffer in self.model.buffers() if buffer._is_initialized()]
        marks = self._active, self._arrivals.used, self._arrivals.factor, self.schedule.loss_factor
        self._arrivals.used = set()
        for parameter in self.parameters.values():
            _drop_gradient(parameter)
        try:
            yield
        finally:
            for name, parameter in self.parameters.items():
                _drop_gradient(parameter)
                if name in gradients:
                    parameter._copy_gradient_from(gradients[name])
            for buffer, value in buffers:
                buffer.set_value(value)
            self._active, self._arrivals.used, self._arrivals.factor, self.schedule.loss_factor = marks


def _drop_gradient(parameter: paddle.Tensor) -> None:
    if parameter._grad_ivar() is not None:
        parameter.clear_gradient(False)


def _read(scalars: list[Any]) -> list[float]:
    """Bring scalars to the host, waiting for the device once."""
    if paddle.get_device() == "cpu":
        return [float(each.item() if hasattr(each, "item") else each) for each in scalars]
    on_device = [paddle.to_tensor(each).astype("float64").reshape([1]) for each in scalars]
    return paddle.concat(on_device).tolist() if on_device else []


def _check_finite(update: Update, number: int) -> None:
    loss = update.losses.get("loss", 0.0)
    if math.isfinite(loss) and math.isfinite(update.grad_norm):
        return
    broken = [name for name, value in update.squared_norms.items() if not math.isfinite(value)]
    cause = f"The gradient of {broken[0]} is not finite" if math.isfinite(loss) else f"The loss is {loss}"
    raise NonFiniteError(
        f"{cause} at step {number}, so that update was not made. Check this step's data, or lower learning_rate."
    )
