"""Runs a window on fleet's pipeline schedulers, which decide the order of the passes and do the sending."""

import itertools
from collections.abc import Callable
from typing import Any

import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import PipelineLayer, pipeline_parallel

from paddletrainer.distributed.topology import Topology
from paddletrainer.engine.waiting import TimedCalls
from paddletrainer.nested import leaves, map_leaves
from paddletrainer.timers import get_timers

__all__ = ["Scheduler"]

#: (stage index, position in the window, the stage's input) -> its output, or at the last stage the loss
Forward = Callable[[int, int, Any], Any]


class Scheduler:
    """One forward and one backward pass in turn, interleaved if a rank holds several stages."""

    def __init__(self, topology: Topology, stages: int) -> None:
        self._topology, self._degree = topology, topology.pipeline.size
        self._chunks = stages // self._degree
        self._strategy = fleet.DistributedStrategy()
        settings = self._strategy.hybrid_configs["pp_configs"]
        settings.enable_dynamic_shape = True  # micro-batches differ in length
        settings.delay_scale_loss = True  # the losses come weighted already

    def window_size(self, wanted: int) -> int:
        """Fleet interleaves as many micro-batches as there are ranks, or at least twice that."""
        if self._chunks == 1 or not wanted:
            return wanted
        return self._degree if wanted <= self._degree else max(wanted, 2 * self._degree)

    def run(self, size: int, forward: Forward) -> None:
        """Fleet fixes the window's size and its shapes when a scheduler is built, so each window gets its own."""
        kind = self._kind(size)
        # Only this mode of the interleaved scheduler lets shapes change.
        overlaps = kind is pipeline_parallel.PipelineParallelWithInterleave
        settings = self._strategy.hybrid_configs["pp_configs"]
        settings.overlap_p2p_comm, settings.use_batch_p2p_comm = overlaps, not overlaps
        # Sending a part from each tensor rank is wrong when they hold different values, as under sequence parallel.
        self._strategy.pipeline_configs = {"accumulate_steps": size, "enable_partial_send_recv": False}
        layers = _Chunks(forward, self._topology, self._chunks)
        scheduler = kind(layers, self._topology.hcg, self._strategy)
        _adjust(scheduler)
        scheduler.forward_backward_pipeline(itertools.repeat((None, None)), None)

    def _kind(self, size: int) -> Any:
        if self._chunks == 1:
            return pipeline_parallel.PipelineParallel
        if size == self._degree:
            return pipeline_parallel.PipelineParallelWithInterleaveFthenB
        return pipeline_parallel.PipelineParallelWithInterleave


class _Chunks(PipelineLayer):
    """What fleet's schedulers use of a `PipelineLayer`. It has no parameters, so they leave the weights alone."""

    def __init__(self, forward: Forward, topology: Topology, chunks: int) -> None:
        paddle.nn.Layer.__init__(self)
        self._forward, self._group = forward, topology.pipeline
        self._num_virtual_pipeline_stages, self._model_chunks = chunks, [None] * chunks
        self._positions = [itertools.count() for _ in range(chunks)]
        self._loss_fn = [lambda loss, labels: loss]
        self.shared_comm: dict[str, Any] = {}

    def forward(self, hidden: Any, chunk_id: int | None = None) -> Any:
        chunk = chunk_id or 0
        output = self._forward(chunk * self._group.size + self._group.rank, next(self._positions[chunk]), hidden)
        if all(tensor.stop_gradient for tensor in leaves(output)):
            # Fleet waits for a gradient of whatever it sends, also from a stage that is frozen.
            output = map_leaves(_asking_for_gradient, output)
        return output


def _asking_for_gradient(tensor: paddle.Tensor) -> paddle.Tensor:
    tensor = tensor.detach()
    tensor.stop_gradient = not tensor.is_floating_point()
    return tensor


def _adjust(scheduler: Any) -> None:
    backward_step = scheduler._backward_step

    def backward_step_with_zeros(received: Any, *args: Any, **kwargs: Any) -> Any:
        """The stage before waits for a gradient even of an input that played no part."""
        gradients = backward_step(received, *args, **kwargs)
        if isinstance(received, tuple):
            received = tuple(tensor for tensor in received if not tensor.stop_gradient)
        return None if received is None else map_leaves(_dense_or_zeros, received, gradients)

    scheduler._backward_step = backward_step_with_zeros
    # It would lose the losses' parts, and mistakes float64 for float16.
    scheduler._broadcast_final_loss = lambda *_: None
    # It would empty tensors that a stage passes on, though the batch or a backward pass may still need them.
    scheduler._release_output = lambda output: None
    if get_timers():
        scheduler._p2p_helper = TimedCalls(scheduler._p2p_helper, "pipeline-wait")


def _dense_or_zeros(tensor: paddle.Tensor, gradient: paddle.Tensor | None) -> paddle.Tensor:
    return paddle.zeros_like(tensor) if gradient is None else gradient.contiguous()
