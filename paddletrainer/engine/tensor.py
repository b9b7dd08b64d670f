"""What tensor parallel asks of the engine. The model's own layers do the rest."""

import contextlib
import weakref
from collections.abc import Iterator

import paddle
from paddle.distributed.fleet.utils.sequence_parallel_utils import is_sequence_parallel_parameter

from paddletrainer.distributed.shard import describe
from paddletrainer.distributed.topology import Topology
from paddletrainer.engine.gradients import unfrozen
from paddletrainer.engine.waiting import TimedCalls
from paddletrainer.errors import UserError
from paddletrainer.timers import get_timers

__all__ = ["TensorParallel"]

#: The parameters whose gradients are summed already. A second Trainer for the same model must not do it again.
_summed: weakref.WeakValueDictionary[int, paddle.Tensor] = weakref.WeakValueDictionary()


class TensorParallel:
    """Keeps the tensors that the group does not split equal on its ranks. Building it is collective."""

    def __init__(self, model: paddle.nn.Layer, topology: Topology) -> None:
        self._group = topology.tensor
        if self._group.size > 1:
            self._start_equal(model, topology)
            for parameter in filter(is_sequence_parallel_parameter, model.parameters()):
                self._sum_gradients(parameter)

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        """Count the layers' collectives as `time/all-reduce`, if the timers are on."""
        native = self._group.native
        if native is None or get_timers() is None:
            yield
            return
        process_group, native._pg = native._pg, TimedCalls(native._pg, "all-reduce")
        try:
            yield
        finally:
            native._pg = process_group

    def _start_equal(self, model: paddle.nn.Layer, topology: Topology) -> None:
        shards, tensors = describe(model, topology), model.state_dict()
        is_split = self._group.gather_numbers([shard.is_split for shard in shards.values()]).sum(axis=0) > 0
        if not topology.pipeline.gather_numbers([is_split.any()]).any():
            raise UserError(
                f"tensor_parallel_degree is {self._group.size}, but {type(model).__name__} has no layer that is split, "
                "so each rank would repeat the same work. Build it from fleet's parallel layers, after "
                "TrainingArguments, or use data parallel or sharding."
            )
        for name, split in zip(shards, is_split, strict=True):
            if not split:
                self._group.broadcast_(tensors[name])

    def _sum_gradients(self, parameter: paddle.Tensor) -> None:
        """Each rank saw a part of the sequence. Summed as it arrives, the gradient is whole for every later hook."""
        if _summed.get(id(parameter)) is parameter:
            return
        _summed[id(parameter)], group = parameter, self._group
        with unfrozen(parameter):
            parameter.register_hook(lambda gradient: group.sum_(gradient.clone().contiguous()))
