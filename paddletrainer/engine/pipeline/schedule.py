"""The schedule of a pipeline: the micro-batches of a window are in flight together."""

import copy
from typing import Any

import paddle

from paddletrainer.distributed.topology import Topology
from paddletrainer.engine.pipeline.model import StagedModel
from paddletrainer.engine.pipeline.scheduler import Scheduler
from paddletrainer.engine.pipeline.ties import Tie
from paddletrainer.engine.schedule import Losses
from paddletrainer.engine.waiting import timed_apart
from paddletrainer.engine.window import Steps, Window
from paddletrainer.errors import UserError
from paddletrainer.objective import collect_loss_parts

__all__ = ["Pipeline"]


class Pipeline:
    """Every stage is given the window, and all get the same losses back. Building it is collective."""

    #: The weights are applied in `run`, so nothing is left for `Engine.backward`.
    loss_factor = 1.0

    def __init__(self, model: StagedModel, topology: Topology, overridden: frozenset[str] = frozenset()) -> None:
        if "training_step" in overridden:
            raise UserError(
                f"pipeline_parallel_degree is {topology.pipeline.size}, and a pipeline cannot call an overridden "
                "training_step, as it orders the backward passes itself. Override compute_loss instead."
            )
        self._model, self._group = model, topology.pipeline
        self._scheduler = Scheduler(topology, model.stages.count)
        self._ties = [Tie(topology.among_stages(ranks), copies) for ranks, copies in model.stages.ties()]

    def window_size(self, held: int, most: int) -> int:
        return self._scheduler.window_size(held)

    def run(self, model: paddle.nn.Layer, window: Window, steps: Steps, loss_scale: float) -> Losses:
        losses, size = Losses(), len(window.batches)
        if not size:  # this replica still takes part in the reduction, with the same weights frozen as the others
            self._begin_window()
        for position, batch in enumerate(window.batches):
            with steps.observe(position, size, batch.inputs):
                if position == size - 1:
                    losses = self._run_together(window, steps, loss_scale)
        return losses

    def _run_together(self, window: Window, steps: Steps, loss_scale: float) -> Losses:
        losses = Losses()

        def forward(index: int, position: int, hidden: Any) -> Any:
            batch = window.batches[position]
            with collect_loss_parts() as parts:
                output = self._model.run_stage(index, hidden, lambda: steps.loss(copy.copy(batch.inputs)))
            if batch.weight:
                losses.parts += [(name, value, batch.weight) for name, value in parts.items()]
            if index < self._model.stages.count - 1:
                return output
            if not batch.weight:  # its mean may be 0 / 0, which a factor of zero would not mend
                return output.detach()
            losses.terms.append(output.detach() * batch.weight)
            return output * (batch.weight * loss_scale)

        self._begin_window()
        self._scheduler.run(len(window.batches), forward)
        with timed_apart("pipeline-wait"):
            terms, parts = zip(*self._group.gather_objects((losses.terms, losses.parts)), strict=True)
        with timed_apart("all-reduce"):
            for tie in self._ties:
                tie.sum_gradients()
        return Losses(terms[-1], [part for of_stage in parts for part in of_stage])

    def _begin_window(self) -> None:
        with timed_apart("pipeline-wait"):
            for tie in self._ties:
                tie.begin_window()
