"""From a window to its gradients, averaged over the data ranks."""

from collections.abc import Container, Iterator
from contextlib import contextmanager

import paddle

from paddletrainer.arguments import TrainingArguments
from paddletrainer.distributed.topology import Topology
from paddletrainer.engine.arrivals import Arrivals
from paddletrainer.engine.clipping import scale_
from paddletrainer.engine.gradients import (
    add_gradient,
    alias,
    drop_gradient,
    gradient_of,
    set_gradient,
    take_gradient,
    zero_gradient,
)
from paddletrainer.engine.masters import Masters
from paddletrainer.engine.pipeline import Pipeline, staged
from paddletrainer.engine.precision import Precision
from paddletrainer.engine.replicas import make_whole, replica_policy
from paddletrainer.engine.running import preserved_running
from paddletrainer.engine.scaler import LossScaler
from paddletrainer.engine.schedule import Accumulate, Losses, Schedule
from paddletrainer.engine.tensor import TensorParallel
from paddletrainer.engine.window import Steps, Window
from paddletrainer.timers import timed

__all__ = ["Backprop"]


class Backprop:
    """Puts a precision, a replica policy and a schedule together, and looks after the gradients that they make."""

    def __init__(self, model: paddle.nn.Layer, args: TrainingArguments, topology: Topology, overridden: frozenset[str]):
        self._arrivals = Arrivals()
        scaler = LossScaler(args.scale_loss, self._arrivals.note_scaled, self.gradients) if args.fp16 else None
        self.precision = Precision(args, scaler)
        make_whole(model)
        self.precision.cast(model)
        self._tensor = TensorParallel(model, topology)
        self.wrapped = staged(model, topology)
        self.replicas = replica_policy(model, topology)
        self.masters = Masters(self.replicas.held, self.replicas.parameters)
        self.schedule: Schedule = (
            Pipeline(self.wrapped, topology, overridden)
            if topology.pipeline.size > 1
            else Accumulate(self.replicas, self._arrivals, args)
        )
        #: The parameters that any data rank used in the last window.
        self.used: set[str] = set()
        self._scaled_by = 1.0
        self._hook_parameters()

    def start_afresh(self) -> None:
        """Take in new parameters, and forget earlier masters and what the user's own backward passes have left."""
        self._hook_parameters()
        self.clear(release=True)

    def run(self, window: Window, steps: Steps) -> Losses:
        """Leave the reduced gradients, still multiplied by the loss scale."""
        scale, outer_listener = self.precision.loss_scale, self._arrivals.listener
        self._arrivals.listener = self._accumulated
        try:
            with self.replicas.window():
                with timed("forward-backward"), self._tensor.timed():
                    losses = self.schedule.run(self.wrapped, window, steps, scale)
                with timed("all-reduce"):
                    self.used, self._scaled_by = self.replicas.reduce(self._arrivals.used), scale
        finally:
            self._arrivals.listener = outer_listener
        return losses

    def backward(self, loss: paddle.Tensor) -> None:
        if not loss.stop_gradient:
            loss = loss if self.schedule.loss_factor == 1 else loss * self.schedule.loss_factor
            (loss if self.precision.scaler is None else self.precision.scaler.scale(loss)).backward()

    def gradients(self) -> dict[str, paddle.Tensor]:
        """The reduced gradients that this rank holds. The first call after a window unscales them."""
        gradients = self.masters.gradients(self.used)
        if self._scaled_by != 1:
            scale_(gradients.values(), 1 / self._scaled_by)
            self._scaled_by = 1.0
        return gradients

    def clear(self, release: bool, cleared: Container[str] = ()) -> None:
        """Zero or free all gradients. Optimizers have seen to `grad` of the `cleared` that are not frozen."""
        held = self.replicas.held
        for name, parameter in self.replicas.parameters.items():
            if parameter.stop_gradient or name not in cleared:
                drop_gradient(parameter)
                drop_gradient(held.get(name, parameter))
            elif (weight := held.get(name, parameter)) is not parameter or self.precision.has_main_grads:
                drop_gradient(weight) if release else zero_gradient(weight)
        self.masters.swap_wide_gradients({})
        self.used, self._arrivals.used = set(), set()

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """A window that runs inside leaves gradients, running statistics and the loss scale as they were."""
        arrivals, schedule, scaler = self._arrivals, self.schedule, self.precision.scaler
        holders = (*self.replicas.parameters.values(), *self.replicas.held.values())
        gradients = [(each, alias(gradient)) for each in holders if (gradient := gradient_of(each)) is not None]
        marks = self.used, self._scaled_by, arrivals.used, arrivals.factor, arrivals.missing_scale, schedule.loss_factor
        wide, scaling = self.masters.swap_wide_gradients({}), scaler and scaler.state_dict()
        self.clear(release=True)
        try:
            with preserved_running(self.replicas.model):
                yield
        finally:
            self.clear(release=True)
            for holder, gradient in gradients:
                set_gradient(holder, gradient)
            self.used, self._scaled_by, arrivals.used, arrivals.factor, arrivals.missing_scale = marks[:-1]
            schedule.loss_factor = marks[-1]
            self.masters.swap_wide_gradients(wide)
            if scaler and scaling:
                scaler.load_state_dict(scaling)

    def _hook_parameters(self) -> None:
        parameters = self.replicas.parameters
        self.precision.place_gradients(parameters.values())
        self._arrivals.watch(parameters, follow=self.precision.has_main_grads or self.replicas.trains_in_lockstep)
        self.masters.start_afresh()

    def _accumulated(self, name: str) -> None:
        parameter = self.replicas.parameters[name]
        if parameter._grad_ivar() is None:  # a custom backward pass gave none
            return
        if self.precision.has_main_grads:
            with paddle.no_grad():
                add_gradient(parameter, take_gradient(parameter))
        self.replicas.accumulated(name)
