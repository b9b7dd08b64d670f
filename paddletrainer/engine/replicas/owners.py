"""Sharding stages 1 and 2: each parameter has one owner in the sharding group, which alone updates it."""

import collections
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import paddle
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer.dygraph_sharding_optimizer import (
    DygraphShardingOptimizer,
)

from paddletrainer.distributed.topology import Topology
from paddletrainer.engine.gradients import alias, drop_gradient, gradient_of, set_gradient, widened
from paddletrainer.engine.replicas.whole import DataParallel, average, dense_gradient
from paddletrainer.engine.waiting import timed_apart

__all__ = ["Stage1", "Stage2", "first_owners"]


class Stage1(DataParallel):
    """The optimizer's state is divided. Gradients are reduced to their owners once, after the window."""

    def __init__(self, model: paddle.nn.Layer, topology: Topology) -> None:
        super().__init__(model, topology)
        self._partitions: dict[str, DygraphShardingOptimizer] = {}
        # Fleet balances what it is given, and frozen parameters have no state until they are unfrozen.
        divisible = {name: each for name, each in self.parameters.items() if each.ndim and each.size}
        for is_frozen in (False, True):
            self._partition({name: each for name, each in divisible.items() if each.stop_gradient == is_frozen})
        owners = first_owners(self)
        for name in self._partitions:
            is_mine = self._owner(name) == topology.sharding.rank
            self.shards[name] = replace(self.shards[name], owner=owners[name] and is_mine)
            if not is_mine:
                del self.held[name]

    def publish(self, names: Collection[str]) -> None:
        for name in self._divided(names):
            self.topology.sharding.broadcast_(self.parameters[name], self._owner(name))
        super().publish(names)

    def _average(self, names: list[str]) -> None:
        divided = self._divided(set(names))
        self._reduce_to_owners(divided)
        average([self.held[name] for name in divided if name in self.held], self.topology.data)
        super()._average(sorted(set(names).difference(divided)))

    def _reduce_to_owners(self, names: list[str]) -> None:
        for name in names:
            parameter = self.parameters[name]
            dense_gradient(parameter)
            self._partitions[name].reduce_gradients([parameter], self.topology.hcg)
            if name not in self.held:  # what is left here is no mean
                drop_gradient(parameter)

    def _partition(self, parameters: dict[str, paddle.Tensor]) -> None:
        if parameters:
            # It would cut down the optimizer that it is given for good, and takes only one, without groups.
            optimizer = SimpleNamespace(_parameter_list=list(parameters.values()), _apply_optimize=lambda: None)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "nccl reduce_avg")
                self._partitions |= dict.fromkeys(parameters, DygraphShardingOptimizer(optimizer, self.topology.hcg))

    def _divided(self, names: Collection[str]) -> list[str]:
        """Those of `names` that have an owner, in an order that all ranks share."""
        return [
            name
            for name, parameter in self.parameters.items()
            if name in names and name in self._partitions and parameter.name in self._partitions[name]._param2rank
        ]

    def _owner(self, name: str) -> int:
        return self._partitions[name]._param2rank[self.parameters[name].name]


@dataclass
class _Progress:
    """Of one window."""

    sums: dict[str, paddle.Tensor] = field(default_factory=dict)  # the reduced gradients that this rank owns
    queue: collections.deque[str] = field(default_factory=collections.deque)  # still to reduce in this pass
    waiting: set[str] = field(default_factory=set)  # those whose gradient has arrived, and is not reduced


class Stage2(Stage1):
    """Gradients are divided too: each goes to its owner during the backward pass that makes it.

    All ranks reduce in one order, whichever parameters they use. `GroupShardedStage2` reduces in the order of
    arrival, and only a pass's first arrival, which is wrong for a branch or for a weight that recompute visits twice.
    """

    trains_in_lockstep = True

    def __init__(self, model: paddle.nn.Layer, topology: Topology) -> None:
        super().__init__(model, topology)
        self._progress = _Progress()
        self._last_used = set(self.parameters)

    @contextmanager
    def window(self) -> Iterator[None]:
        outer, self._progress = self._progress, _Progress()
        try:
            yield
        finally:
            self._progress = outer

    @contextmanager
    def micro_batch(self) -> Iterator[None]:
        trained = self._divided({name for name, each in self.parameters.items() if not each.stop_gradient})
        trained.reverse()
        # One that gets no gradient would hold up all behind it.
        queue = collections.deque(sorted(trained, key=lambda name: name not in self._last_used))
        self._progress.queue = queue
        yield
        with timed_apart("all-reduce"):
            while queue:
                self._collect(queue.popleft())

    def accumulated(self, name: str) -> None:
        queue, waiting = self._progress.queue, self._progress.waiting
        waiting.add(name)
        with timed_apart("all-reduce"):
            while queue and queue[0] in waiting:
                self._collect(queue.popleft())

    def reduce(self, used: Collection[str]) -> set[str]:
        self._last_used = super().reduce(used)
        return set(self._last_used)

    def _reduce_to_owners(self, names: list[str]) -> None:
        late = set(self._on_any_rank(self._progress.waiting))
        for name in names:
            if name in late:
                self._collect(name)
            if name in self.held:
                set_gradient(self.held[name], self._progress.sums.pop(name))

    @paddle.no_grad()
    def _collect(self, name: str) -> None:
        """Fleet divides what it reduces, so the owner keeps the sum of earlier passes apart."""
        super()._reduce_to_owners([name])
        self._progress.waiting.discard(name)
        if name in self.held:
            sums, mean = self._progress.sums, widened(alias(gradient_of(self.held[name])))
            sums[name] = sums[name].add_(mean) if name in sums else mean
            drop_gradient(self.held[name])


def first_owners(policy: DataParallel) -> dict[str, bool]:
    """Whether the first rank of this sharding group owns each tensor, so that its group may share that out."""
    flags = policy.topology.sharding.gather_numbers([shard.owner for shard in policy.shards.values()])[0]
    return dict(zip(policy.shards, map(bool, flags), strict=True))
