"""Sharding stage 3: each rank of the sharding group keeps and updates one slice of every large parameter."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace

import paddle
import paddle.distributed as dist

from paddletrainer.distributed.shard import Shard
from paddletrainer.distributed.topology import Topology
from paddletrainer.engine.gradients import add_gradient, drop_gradient, gradient_of, is_16_bit
from paddletrainer.engine.replicas.gathering import Gathering
from paddletrainer.engine.replicas.owners import first_owners
from paddletrainer.engine.replicas.sliced import SlicedWeights
from paddletrainer.engine.replicas.whole import DataParallel, average, dense_gradient
from paddletrainer.engine.waiting import timed_apart
from paddletrainer.errors import UserError

__all__ = ["Stage3"]


class Stage3(DataParallel):
    """A weight is whole only while its layer runs. Small parameters stay whole, as under data parallel."""

    trains_in_lockstep = evaluates_in_lockstep = True

    def __init__(self, model: paddle.nn.Layer, topology: Topology) -> None:
        super().__init__(model, topology)
        self._weights = SlicedWeights(model, topology.sharding)
        self._gathering = Gathering(model, self._weights)
        owners = first_owners(self)
        for name in filter(self._is_sliced, self.parameters):
            piece, flat_range = self._weights.slice_of(self.parameters[name])
            if is_16_bit(piece):  # micro-batches add up here
                piece.main_grad = None
            self.held[name] = piece
            self.shards[name] = replace(self.shards[name], flat_range=flat_range, owner=owners[name])

    def kept(self) -> Iterator[tuple[str, paddle.Tensor, Shard]]:
        self._gathering.check_in_charge()
        return super().kept()

    def micro_batch(self) -> AbstractContextManager[None]:
        return self._gathering.passes(timed=True)

    def evaluation_batch(self) -> AbstractContextManager[None]:
        return self._gathering.passes(timed=False)

    @paddle.no_grad()
    def accumulated(self, name: str) -> None:
        parameter = self.parameters[name]
        self._gathering.note_gradient(parameter)
        if not self._is_sliced(name) or gradient_of(parameter) is None:
            return
        piece, group = self.held[name], self.topology.sharding
        whole = dense_gradient(parameter).flatten().scale_(1 / group.size)
        if padding := piece.size * group.size - whole.size:
            whole = paddle.concat([whole, paddle.zeros([padding], whole.dtype)])
        mean = paddle.empty(piece.shape, whole.dtype)
        with timed_apart("all-reduce"):
            dist.stream.reduce_scatter(mean, whole, group=group.native)
        add_gradient(piece, mean)
        drop_gradient(parameter)

    def _average(self, names: list[str]) -> None:
        routes = self.topology.sharding.gather_numbers([self._gathering.take_route()])
        if (routes != routes[0]).any():
            raise UserError(
                "Under sharding=stage3 all ranks must run the same layers in the same order, but they did not. "
                "Use sharding=stage2 for a model that branches on its data."
            )
        average([self.held[name] for name in names if self._is_sliced(name)], self.topology.data)
        super()._average([name for name in names if not self._is_sliced(name)])

    def _is_sliced(self, name: str) -> bool:
        return self.parameters[name] in self._weights
