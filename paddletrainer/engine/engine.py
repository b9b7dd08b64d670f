"""The order of an update: run the micro-batches, reduce, unscale, measure, skip or clip, step, and later clear."""

import copy
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import paddle

from paddletrainer.arguments import TrainingArguments
from paddletrainer.backend import devices, generators
from paddletrainer.distributed import topology
from paddletrainer.distributed.shard import Shard
from paddletrainer.distributed.watchdog import rank as watchdog
from paddletrainer.engine import checks
from paddletrainer.engine.accumulation import Losses, StepFunctions, UpdateBatch
from paddletrainer.engine.backprop import Backprop
from paddletrainer.engine.measuring import Update, measure
from paddletrainer.engine.needs import needs_of
from paddletrainer.engine.offload import Offload, in_pieces
from paddletrainer.engine.optimizers import Optimizers
from paddletrainer.engine.state import EngineState
from paddletrainer.errors import NonFiniteError
from paddletrainer.monitoring import timers
from paddletrainer.monitoring.messages import notice, warn_once
from paddletrainer.monitoring.timers import timed
from paddletrainer.training.protocols import SupportsAfterUpdate, offers

_PHASES = ("read-data", "forward-backward", "all-reduce", "optimizer-step")
Gradients = Mapping[str, paddle.Tensor]


class TrainerScope:
    """The layout, the device and the timers of one Trainer.

    Fleet's layers, Paddle and `get_timers` all read process-wide settings. So a Trainer enters its scope whenever it
    works, and leaves it again, whatever other arguments or Trainers have been built in the meantime.
    """

    def __init__(self, args: TrainingArguments) -> None:
        # No other scope has this copy. So while it is the current topology, nothing has selected another device.
        self.topology = copy.copy(topology.of_layout(args.layout))
        self.timer_switch = timers.TimerSwitch(is_on=not args.skip_profile_timer)
        self._settings = [(self.topology, self.timer_switch, args.device)]
        self._args = args
        timers.select(self.timer_switch)

    def __enter__(self) -> None:
        self._settings.append(_select(*self._settings[0]))
        watchdog.set_timeout(self._args.ddp_timeout)
        watchdog.enter_call()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        watchdog.leave_call(error)
        _select(*self._settings.pop())


def _select(groups: topology.Topology, switch: timers.TimerSwitch, device: str | None) -> tuple[Any, Any, Any]:
    earlier = topology.select(groups)
    if earlier is not groups:
        device = devices.select(device)
        generators.follow_device()
    return earlier, timers.select(switch), device


class Engine:
    """Makes updates. Callbacks get it as the keyword `engine`, for `gradients` and `master_weights`.

    Tensors are keyed by their dotted names on this rank. Every rank must build the engine.
    """

    def __init__(self, model: paddle.nn.Layer, args: TrainingArguments, overridden: frozenset[str] = frozenset()):
        self.model, self.topology, self._args = model, topology.of_layout(args.layout), args
        checks.check_built_for(model, self.topology)
        if args.full_determinism and not devices.can_be_deterministic():
            warn_once(f"full_determinism has no effect on {args.device}. Use the vendor's own settings for that.")
        self._backprop = backprop = Backprop(model, args, self.topology, overridden)
        self.wrapped, self.precision = backprop.wrapped, backprop.precision
        self.replicas, self.masters = backprop.replicas, backprop.masters
        self.parameters = self.replicas.parameters
        self._first_names = {parameter.name for parameter in model.parameters()}
        offloads = args.offload_optim or args.tensorwise_offload_optimizer
        self._offload = self.masters.offload = Offload(offloads and devices.has_own_memory())
        if offloads and not self._offload.is_on:
            notice("Offloading the optimizer has no effect on a CPU, where its state is in host memory anyway.")
        self.optimizers = Optimizers(None, None, self.parameters, args.max_grad_norm)
        self.stored = EngineState(self.replicas, self.masters, lambda: self.optimizers)
        #: Whether the last update was skipped because its scaled gradients overflowed, or their norm was a spike.
        self.skipped = False
        self._has_old_gradients, self._overridden = False, overridden
        self._criterion_parameters: dict[str, paddle.Tensor] = {}

    def prepare(self, optimizer: Any, schedule: Any, criterion: Any, callbacks: Iterable[Any] | None = None) -> None:
        """Take the optimizers and schedules, each one or a list. Load weights before this, and their state after.

        The optimizers and the `callbacks` decide whether stages 1 and 2 may cut parameters.
        """
        self.replicas.follow_model()
        known = set(map(id, self.parameters.values()))
        own = criterion.named_parameters(prefix="criterion") if isinstance(criterion, paddle.nn.Layer) else ()
        self._criterion_parameters = {name: parameter for name, parameter in own if id(parameter) not in known}
        self.replicas.add(self._criterion_parameters)
        self._share_criterion()
        self.optimizers = Optimizers(optimizer, schedule, self.parameters, self._args.max_grad_norm)
        checks.check_optimizers(self.optimizers, self.topology)
        checks.warn_of_late_parameters(self.model, self._first_names, self.optimizers)
        self.replicas.add(self.optimizers.parameters())
        needs = needs_of(self.model, self.optimizers.members, callbacks, self._overridden, self.topology)
        self.masters.may_move_weights = not needs.weights_at_once
        if self._backprop.reset(needs):
            self.stored.discard_slots()
            warn_once(
                "An optimizer or a callback now needs the parameters cut otherwise than in this Trainer's last run. "
                "So the optimizer's state starts afresh. To keep it, resume from a checkpoint."
            )
        for member in self.optimizers.collective:
            member.follow_layout(self.replicas)
        for phase in _PHASES:  # Each phase is logged, even if it never runs.
            timed(phase)

    def check_trainable(self) -> None:
        checks.check_trainable(self.model, self.topology)

    def micro_batch_count(self, own: int, most: int) -> int:
        """Return how many micro-batches this rank must run for an update, including fillers."""
        return self._backprop.schedule.micro_batch_count(own, most)

    def evaluation_size(self, own: int, most: int) -> int:
        """Return how many batches this rank must run in one round of evaluation, including fillers."""
        return most if self.replicas.evaluates_in_lockstep else own

    def backward(self, loss: paddle.Tensor) -> None:
        """Run the backward pass of a training step."""
        self._backprop.backward(loss)

    def update(self, batch: UpdateBatch, steps: StepFunctions, number: int) -> Update:
        """Make update `number`. Callbacks can read its gradients until `clear` is called."""
        self.clear()
        try:
            losses = self._backprop.run(batch, steps)
            steps.before_optimizer()
            with timed("optimizer-step"):
                gradients, joined, update = self._measure(losses)
                self.skipped = update.skipped = not update.is_finite
                if self.skipped:
                    self._back_off(gradients, update, number)
                    return update
                if steps.should_skip(update.grad_norm, number):
                    self.skipped = update.skipped = True
                    self.optimizers.advance_schedules()
                    return update
                self._clip(joined, update)
                step = self._step_offloaded if self._offload.is_on else self._step
                step(gradients, lambda: self._rerun(batch, steps, number), update)
                self.optimizers.advance_schedules()
                if self.precision.scaler:
                    self.precision.scaler.note_success()
            with timed("all-reduce"):
                self.replicas.publish(self._backprop.used)
                self._share_criterion()
                if offers(self.model, SupportsAfterUpdate):
                    update.losses |= self.model.after_update(losses.counts)
            return update
        finally:
            self._has_old_gradients = True

    def clear(self) -> None:
        """Zero or release the gradients of the last update, unless that is already done."""
        if self._has_old_gradients:
            self._has_old_gradients = False
            with timed("optimizer-step"):
                self.optimizers.clear(self._args.release_grads)
                self._backprop.clear(self._args.release_grads, self.optimizers.parameters())

    def finish(self) -> None:
        """End a run: clear the gradients, and wait for the weights that are still being gathered."""
        self.clear()
        self.replicas.finish_training()
        self._offload.settle()

    def gradients(self) -> dict[str, paddle.Tensor]:
        """Return the live, unscaled gradients of those `master_weights` that the update used."""
        return self._backprop.gradients()

    def squared_gradient_norms(self) -> dict[str, float]:
        """Return the sum of squares of each gradient of the whole model. Every rank must call it."""
        return self._measure_all().squared_norms

    def master_weights(self) -> dict[str, paddle.Tensor]:
        """Return the weights or shards that this rank updates. After changing them, call `publish_weights`."""
        self.replicas.await_weights()
        if self._offload.is_on and self.masters.copies():
            warn_once("A callback reads the master weights, so they stay on the device until each next update.")
            self._offload.fetch(self.masters.copies().values())
        return self.masters.weights()

    def shards(self) -> dict[str, Shard]:
        """Return which part of the whole tensors each of the `master_weights` is."""
        return {name: self.replicas.shards[name] for name in self.replicas.updated}

    def publish_weights(self) -> None:
        """Copy the master weights into the model on all ranks. Every rank must call it."""
        self.replicas.await_weights()
        self._offload.fetch(self.masters.copies().values() if self._offload.is_on else ())
        self.masters.write_weights(self.parameters)
        self.replicas.publish(self.parameters)
        self._share_criterion()

    def sample(self, batch: UpdateBatch, steps: StepFunctions) -> dict[str, paddle.Tensor]:
        """Return the unscaled gradients of `batch`, and change nothing. Every rank must call it."""
        with self._backprop.isolated():
            self._backprop.run(batch, steps)
            while (scaler := self.precision.scaler) and not self._measure_all().is_finite and scaler.back_off():
                self._backprop.clear(release=True)
                self._backprop.run(batch, steps)
            return {name: gradient.detach().clone() for name, gradient in self.gradients().items()}

    def _measure_all(self) -> Update:
        return measure(self.gradients(), Losses(), (), self.replicas)

    def _share_criterion(self) -> None:
        """Broadcast the criterion. Only the last pipeline stage trains it, but every rank evaluates with it."""
        for name, parameter in self._criterion_parameters.items():
            self.replicas.placements[name].mirrors.broadcast_(parameter, self.replicas.placements[name].source)

    def _measure(self, losses: Losses) -> tuple[Gradients, Gradients, Update]:
        """Return the gradients that the optimizers will use, the same as runs, and the norms of those runs."""
        self.optimizers.refresh()
        trained, shards = self.optimizers.parameters(), self.replicas.shards
        found = self.gradients()
        gradients = {name: found[name] for name in found if name in trained and not trained[name].stop_gradient}
        joined = self.masters.runs.joined(gradients, lambda name: (shards[name].owner, self.optimizers.clip_unit(name)))
        return gradients, joined, measure(joined, losses, self.optimizers.clips, self.replicas)

    def _back_off(self, gradients: Gradients, update: Update, number: int) -> None:
        """Lower the loss scale, or else raise the error. All ranks have the same `update`, so they do the same."""
        if not (self.precision.scaler and self.precision.scaler.back_off()):
            by_parameter = measure(gradients, Losses(), (), self.replicas).squared_norms
            raise Update(update.losses, by_parameter).failure(number)

    def _clip(self, joined: Gradients, update: Update) -> None:
        squares, names = update.squared_norms, self.replicas.whole_names
        for clip in self.optimizers.clips:
            clip.apply(self.parameters, joined, update.clipped_squares[clip.key], lambda name: squares[names[name]])

    def _step(self, gradients: Gradients, rerun: Callable[[], Update], first: Update) -> None:
        """Step the optimizers. A closure first returns the loss that is known, and then runs the batch again."""
        self.masters.attach(gradients)
        try:
            if self.optimizers.needs_closure:
                self._step_with_closure(gradients, rerun, first)
            else:
                self.optimizers.step(gradients.keys(), self.masters.stand_ins())
        finally:
            self.masters.detach()
            self.masters.write_weights(gradients)

    def _step_offloaded(self, gradients: Gradients, rerun: Callable[[], Update], first: Update) -> None:
        """Step piece by piece. Other optimizers than the built-in AdamW get all of their state at once."""
        masters, pieces = self.masters.copies(), [list(self.parameters)]
        if self.optimizers.can_step_in_pieces:
            pieces = list(in_pieces(self.masters.runs.of(gradients), gradients))

        def state_of(names: Collection[str]) -> list[paddle.Tensor]:
            return [*(masters[name] for name in names if name in masters), *self.optimizers.state_of(names)]

        def step(names: Collection[str]) -> None:
            self._step({name: gradients[name] for name in names if name in gradients}, rerun, first)

        self._offload.run(pieces, state_of, step)

    def _step_with_closure(self, names: Mapping[str, Any], rerun: Callable[[], Update], first: Update) -> None:
        weights = {name: weight for name, weight in self.masters.weights().items() if name in names}
        before = {name: weight.detach().clone() for name, weight in weights.items()}
        dtype = next((weight.dtype for weight in weights.values()), None)
        ready = [first] if len(self.optimizers.members) == 1 else []  # Other optimizers have moved the weights.

        def closure() -> paddle.Tensor:
            return paddle.to_tensor((ready.pop() if ready else rerun()).losses["loss"], dtype=dtype)

        try:
            self.optimizers.step(names.keys(), self.masters.stand_ins(), closure)
        except NonFiniteError:  # The optimizer has already moved the weights.
            for name, weight in before.items():
                weights[name].set_value(weight)
            raise

    def _rerun(self, batch: UpdateBatch, steps: StepFunctions, number: int) -> Update:
        """Run the batch with the current master weights. A line search cannot skip, so an overflow is retried."""
        self.masters.write_weights(self.parameters)
        while True:
            self.masters.detach()
            self._backprop.clear(release=True)
            with paddle.enable_grad():
                gradients, joined, update = self._measure(self._backprop.run(batch, steps.without_callbacks()))
            if update.is_finite:
                self._clip(joined, update)
                self.masters.attach(gradients)
                return update
            self._back_off(gradients, update, number)
