"""The policy of a single data rank, which has nothing to share. The others build on it."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import paddle

from paddletrainer.distributed.shard import Shard, describe
from paddletrainer.distributed.topology import Topology
from paddletrainer.engine.running import running_tensors

__all__ = ["Replicas"]


class Replicas:
    """All tables go by this rank's dotted names. The methods are collective."""

    #: Whether passes communicate, so that every data rank must run equally many.
    trains_in_lockstep = evaluates_in_lockstep = False

    def __init__(self, model: paddle.nn.Layer, topology: Topology) -> None:
        self.model, self.topology = model, topology
        self.parameters: dict[str, paddle.Tensor] = {}
        #: What this rank updates: a parameter, or its own slice of one. Reduced gradients belong to these.
        self.held: dict[str, paddle.Tensor] = {}
        #: Which part of the whole tensors this rank keeps of each parameter.
        self.shards: dict[str, Shard] = {}
        #: The name that is the same on every layout.
        self.whole_names: dict[str, str] = {}
        self._outside: list[str] = []
        self.follow_model()
        for buffer in running_tensors(model, stored_only=True):
            topology.replicas.broadcast_(buffer)

    def follow_model(self) -> None:
        """Take in the model's new parameters, and let go of all that are not the model's."""
        current = dict(self.model.named_parameters())
        for name in self.parameters.keys() - current.keys():
            del self.parameters[name]
            self.held.pop(name, None)
        for name, tensor, shard in self._described():
            if name in current:
                self._take_in(name, tensor, shard)
        self._outside = [name for name in self._outside if name in current]
        self.add(current)

    def add(self, parameters: Mapping[str, paddle.Tensor]) -> None:
        """Take in parameters that the state dict lacks, such as a criterion's. Every data rank updates all of them."""
        model_ranks = self.topology.model
        owner = self.topology.replicas.rank == 0 and model_ranks.rank == model_ranks.size - 1  # it sees the loss
        for name, parameter in parameters.items():
            if self._take_in(name, parameter, replace(Shard.whole(name, tuple(parameter.shape)), owner=owner)):
                self._outside.append(name)

    def kept(self) -> Iterator[tuple[str, paddle.Tensor, Shard]]:
        """What this rank keeps of each parameter and stored buffer, as the model is now. This does not communicate."""
        for name, tensor, shard in self._described():
            is_known = tensor is self.parameters.get(name)
            yield (name, self.held.get(name, tensor), self.shards[name]) if is_known else (name, tensor, shard)
        for name in self._outside:
            yield name, self.parameters[name], self.shards[name]

    def window(self) -> AbstractContextManager[None]:
        """A block around a window's passes and its `reduce`. A sampled window may lie inside another."""
        return nullcontext()

    def micro_batch(self) -> AbstractContextManager[None]:
        return nullcontext()

    def evaluation_batch(self) -> AbstractContextManager[None]:
        return nullcontext()

    def accumulated(self, name: str) -> None:
        """A backward pass has added to this parameter's gradient. Only policies that train in lockstep are told."""

    def reduce(self, used: Collection[str]) -> set[str]:
        """Average the gradients over the data ranks, and return the names that any of them used."""
        return set(used)

    def publish(self, names: Collection[str]) -> None:
        """Give every rank that keeps one of these weights the values of the rank that updates it."""

    def _described(self) -> Iterator[tuple[str, paddle.Tensor, Shard]]:
        tensors = self.model.state_dict()
        names = {id(parameter): name for name, parameter in self.model.named_parameters()}
        for name, shard in describe(self.model, self.topology).items():
            yield names.get(id(tensors[name]), name), tensors[name], shard

    def _take_in(self, name: str, parameter: paddle.Tensor, shard: Shard) -> bool:
        """Whether it is new. It then starts from the first data rank's values."""
        if parameter is self.parameters.get(name):
            return False
        self.parameters[name] = self.held[name] = self.topology.replicas.broadcast_(parameter)
        self.shards[name] = shard
        # A fused tensor has blocks of several whole ones, and the same name of its own everywhere.
        names = {box.name for box in shard.boxes}
        self.whole_names[name] = names.pop() if len(names) == 1 else name
        return True
