"""The order of an update: run the window, reduce, unscale, measure, skip or clip, step, and later clear."""

from collections.abc import Callable, Mapping
from typing import Any

import paddle

from paddletrainer.arguments import TrainingArguments
from paddletrainer.distributed import topology
from paddletrainer.distributed.shard import Shard
from paddletrainer.engine import refusals
from paddletrainer.engine.backprop import Backprop
from paddletrainer.engine.measuring import Update, measure
from paddletrainer.engine.optimizers import Optimizers
from paddletrainer.engine.schedule import Losses
from paddletrainer.engine.stored import Stored
from paddletrainer.engine.window import Steps, Window
from paddletrainer.errors import NonFiniteError
from paddletrainer.timers import get_timers, timed

__all__ = ["Engine"]

_PHASES = ("read-data", "forward-backward", "all-reduce", "optimizer-step")


class Engine:
    """Makes updates. Callbacks get it as the keyword `engine`, for `gradients` and `master_weights`.

    Names are this rank's dotted ones. Every rank must build it, and make each call that says so.
    """

    def __init__(self, model: paddle.nn.Layer, args: TrainingArguments, overridden: frozenset[str] = frozenset()):
        self.model, self.topology, self._args = model, topology.current(), args
        self._backprop = backprop = Backprop(model, args, self.topology, overridden)
        self.wrapped, self.precision = backprop.wrapped, backprop.precision
        self.replicas, self.masters = backprop.replicas, backprop.masters
        self.parameters = self.replicas.parameters
        self.optimizers = Optimizers(None, None, self.parameters, args.max_grad_norm)
        self.stored = Stored(self.replicas, self.masters, lambda: self.optimizers)
        #: Whether the last update was left out, because its scaled gradients overflowed.
        self.skipped = False
        self._holds_spent_gradients = False
        self._of_criterion: dict[str, paddle.Tensor] = {}

    def prepare(self, optimizer: Any, schedule: Any, criterion: Any) -> None:
        """Take the optimizers and schedules, each one or a list. Load weights before this, and their state after."""
        self.replicas.follow_model()
        known = set(map(id, self.parameters.values()))
        own = criterion.named_parameters(prefix="criterion") if isinstance(criterion, paddle.nn.Layer) else ()
        self._of_criterion = {name: parameter for name, parameter in own if id(parameter) not in known}
        self.replicas.add(self._of_criterion)
        self._share_criterion()
        self.optimizers = Optimizers(optimizer, schedule, self.parameters, self._args.max_grad_norm)
        refusals.check_optimizers(self.optimizers, self.topology)
        self.replicas.add(self.optimizers.parameters())
        self._backprop.start_afresh()
        if timers := get_timers():
            for phase in _PHASES:  # each is logged, even if it never runs
                timers(phase)

    def check_trainable(self) -> None:
        refusals.check_trainable(self.model, self.topology)

    def window_size(self, held: int, most: int) -> int:
        """How many micro-batches this rank must run for an update, fillers included."""
        return self._backprop.schedule.window_size(held, most)

    def evaluation_size(self, held: int, most: int) -> int:
        """The same for a round of evaluation."""
        return most if self.replicas.evaluates_in_lockstep else held

    def backward(self, loss: paddle.Tensor) -> None:
        """The backward pass of a training step."""
        self._backprop.backward(loss)

    def update(self, window: Window, steps: Steps, number: int) -> Update:
        """Make update `number`. Its gradients stay for observers until `clear`."""
        self.clear()
        try:
            losses = self._backprop.run(window, steps)
            steps.before_optimizer()
            with timed("optimizer-step"):
                gradients, update = self._measure(losses)
                self.skipped = update.skipped = not update.is_finite
                if self.skipped:
                    self._back_off(update, number)
                    return update
                self._clip(gradients, update)
                self._step(gradients, lambda: self._rerun(window, steps, number), update)
                self.optimizers.advance_schedules()
                self.precision.note_success()
            with timed("all-reduce"):
                self.replicas.publish(self._backprop.used)
                self._share_criterion()
            return update
        finally:
            self._holds_spent_gradients = True

    def clear(self) -> None:
        """Zero or release the gradients of the last update, if that is still to do."""
        if self._holds_spent_gradients:
            self._holds_spent_gradients = False
            with timed("optimizer-step"):
                self.optimizers.clear(self._args.release_grads)
                self._backprop.clear(self._args.release_grads, self.optimizers.parameters())

    # For callbacks

    def gradients(self) -> dict[str, paddle.Tensor]:
        """The live, unscaled gradients of those of `master_weights` that the window used."""
        return self._backprop.gradients()

    def squared_gradient_norms(self) -> dict[str, float]:
        """The sum of squares of each whole gradient of the whole model. Every rank must call it."""
        return self._whole().squared_norms

    def master_weights(self) -> dict[str, paddle.Tensor]:
        """The weights, or shards of them, that this rank updates. After changing them, call `publish_weights`."""
        return self.masters.weights()

    def shards(self) -> dict[str, Shard]:
        """Which part of the whole tensors each of `master_weights` is."""
        return {name: self.replicas.shards[name] for name in self.replicas.held}

    def publish_weights(self) -> None:
        """Bring the model's weights in line with the master weights. Every rank must call it."""
        self.masters.write_weights(self.parameters)
        self.replicas.publish(self.parameters)
        self._share_criterion()

    def sample(self, window: Window, steps: Steps) -> dict[str, paddle.Tensor]:
        """The window's unscaled gradient, with no update and no other trace. Every rank must call it."""
        with self._backprop.set_aside():
            self._backprop.run(window, steps)
            while self.precision.scaler and not self._whole().is_finite and self.precision.back_off():
                self._backprop.clear(release=True)
                self._backprop.run(window, steps)
            return {name: gradient.detach().clone() for name, gradient in self.gradients().items()}

    def _whole(self) -> Update:
        return measure(self.gradients(), Losses(), (), self.replicas)

    # The parts of an update

    def _share_criterion(self) -> None:
        """Only the last stage of a pipeline trains it, but every rank of the model evaluates with it."""
        group = self.topology.model
        for parameter in self._of_criterion.values():
            group.broadcast_(parameter, group.size - 1)

    def _measure(self, losses: Losses) -> tuple[dict[str, paddle.Tensor], Update]:
        self.optimizers.refresh()
        trained = self.optimizers.parameters()
        gradients = {
            name: gradient
            for name, gradient in self.gradients().items()
            if name in trained and not trained[name].stop_gradient
        }
        return gradients, measure(gradients, losses, self.optimizers.clips, self.replicas)

    def _back_off(self, update: Update, number: int) -> None:
        """All ranks have the same `update`, so they skip or stop together."""
        if not self.precision.back_off():
            raise update.failure(number)

    def _clip(self, gradients: Mapping[str, paddle.Tensor], update: Update) -> None:
        def whole_square(name: str) -> float:
            return update.squared_norms[self.replicas.whole_names[name]]

        for clip in self.optimizers.clips:
            clip.apply(self.parameters, gradients, update.clipped_squares[clip.key], whole_square)

    def _step(self, gradients: Mapping[str, paddle.Tensor], rerun: Callable[[], Update], first: Update) -> None:
        """An optimizer that takes a closure gets one that runs the window, and the run already made serves once."""
        self.masters.attach(gradients)
        try:
            if self.optimizers.needs_closure:
                self._step_with_closure(gradients, rerun, first)
            else:
                self.optimizers.step(gradients.keys(), self.masters.stand_ins())
        finally:
            self.masters.detach()
            self.masters.write_weights(gradients)

    def _step_with_closure(self, names: Mapping[str, Any], rerun: Callable[[], Update], first: Update) -> None:
        weights = {name: weight for name, weight in self.masters.weights().items() if name in names}
        before = {name: weight.detach().clone() for name, weight in weights.items()}
        dtype = next((weight.dtype for weight in weights.values()), None)
        ready = [first] if len(self.optimizers.members) == 1 else []  # else the others have moved the weights

        def closure() -> paddle.Tensor:
            return paddle.to_tensor((ready.pop() if ready else rerun()).losses["loss"], dtype=dtype)

        try:
            self.optimizers.step(names.keys(), self.masters.stand_ins(), closure)
        except NonFiniteError:  # the optimizer has moved the weights on its way there
            for name, weight in before.items():
                weights[name].set_value(weight)
            raise

    def _rerun(self, window: Window, steps: Steps, number: int) -> Update:
        """The window at the present masters. A line search cannot skip, so an overflow means another try."""
        self.masters.write_weights(self.parameters)
        while True:
            self.masters.detach()
            self._backprop.clear(release=True)
            with paddle.enable_grad():
                gradients, update = self._measure(self._backprop.run(window, steps.unobserved()))
            if update.is_finite:
                self._clip(gradients, update)
                self.masters.attach(gradients)
                return update
            self._back_off(update, number)
