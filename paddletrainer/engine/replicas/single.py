"""The policy of a single data rank, which has nothing to share. The others build on it."""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import paddle

from paddletrainer.distributed.shard import Shard, describe
from paddletrainer.distributed.topology import Topology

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
        #: What this rank keeps of each parameter and stored buffer, and which part of the whole that is.
        self.kept: dict[str, paddle.Tensor] = {}
        self.shards: dict[str, Shard] = {}
        #: The name that is the same on every layout.
        self.whole_names: dict[str, str] = {}
        self.add_model()

    def add_model(self) -> None:
        """Take in those of the model's tensors that are new."""
        tensors, described = self.model.state_dict(), describe(self.model, self.topology)
        parameters = dict(self.model.named_parameters())
        names = {id(parameter): name for name, parameter in parameters.items()}
        for stored_name, shard in described.items():
            self._keep(names.get(id(tensors[stored_name]), stored_name), tensors[stored_name], shard)
        self.add(parameters)

    def add(self, parameters: Mapping[str, paddle.Tensor]) -> None:
        """Take in more parameters, such as a criterion's. Every data rank holds and updates all of them."""
        model_ranks = self.topology.model
        owner = self.topology.replicas.rank == 0 and model_ranks.rank == model_ranks.size - 1  # it sees the loss
        for name, parameter in parameters.items():
            if self.parameters.get(name) is not parameter:
                self._keep(name, parameter, replace(Shard.whole(name, tuple(parameter.shape)), owner=owner))
                self.parameters[name] = self.held[name] = parameter

    def refresh_buffers(self) -> None:
        """A layer may have replaced a buffer instead of writing into it. This does not communicate."""
        for name, tensor in self.model.state_dict().items():
            if name in self.kept and name not in self.parameters:
                self.kept[name] = tensor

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

    def _keep(self, name: str, tensor: paddle.Tensor, shard: Shard) -> None:
        if tensor is self.kept.get(name) or tensor is self.parameters.get(name):
            return
        self.kept[name], self.shards[name] = tensor, shard
        # A fused tensor has blocks of several whole ones, and the same name of its own everywhere.
        names = {box.name for box in shard.boxes}
        self.whole_names[name] = names.pop() if len(names) == 1 else name
        self.topology.replicas.broadcast_(tensor)
