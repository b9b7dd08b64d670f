"""What a checkpoint stores and restores, in the same form on every layout. No call here communicates."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.optimizer import LBFGS, Optimizer

from paddletrainer.distributed.shard import Shard
from paddletrainer.engine.masters import Masters
from paddletrainer.engine.optimizers import Optimizers
from paddletrainer.engine.rates import Rates
from paddletrainer.engine.replicas import Replicas
from paddletrainer.nested import map_leaves

__all__ = ["Held", "Stored"]

# Where these have one element, it counts for the whole parameter, even if this rank holds just one element of that.
_COUNTERS = ("beta1_pow_acc", "beta2_pow_acc", "m")


class Held(NamedTuple):
    """A live tensor, to be read or overwritten in place. Without a shard, it is no block of a whole tensor."""

    tensor: paddle.Tensor
    shard: Any


class Stored:
    """Every table goes by this rank's dotted names."""

    def __init__(self, replicas: Replicas, masters: Masters, optimizers: Callable[[], Optimizers]) -> None:
        self._replicas, self._masters, self._optimizers = replicas, masters, optimizers
        self._shards: dict[str, Shard] = replicas.shards
        self.rates = Rates(replicas, optimizers)

    def weights(self) -> dict[str, Held]:
        """Parameters and stored buffers. After overwriting them on all ranks, call `weights_changed`."""
        return {name: Held(tensor, shard) for name, tensor, shard in self._replicas.kept()}

    def weights_changed(self) -> None:
        self._masters.read_weights()

    def masters(self) -> dict[str, Held]:
        """The float32 masters of the 16-bit weights that this rank updates."""
        return {name: Held(tensor, self._shards[name]) for name, tensor in self._masters.copies().items()}

    def slots(self) -> dict[str, dict[str, Held]]:
        """The optimizers' tensors by parameter and then by kind, for the parameters that have any here."""
        found: dict[str, dict[str, Held]] = {}
        optimizers = self._optimizers()
        for member in optimizers.members:
            names = {parameter.name: name for name, parameter in optimizers.parameters(member).items()}
            for slot, tensors in member._accumulators.items():
                for name in (names[key] for key in tensors if key in names):
                    tensor = tensors[self._replicas.parameters[name].name]
                    found.setdefault(name, {}).update(_by_shape(slot, tensor, self._shards[name]))
        return found

    def allocate_slots(self, names: Collection[str]) -> None:
        """Give those of `names` that this rank updates the state that their first update would start from."""
        optimizers, masters = self._optimizers(), self._masters.weights()
        block = paddle.base.framework.default_main_program().global_block()
        for member in optimizers.members:
            held = [name for name in optimizers.parameters(member) if name in names and name in masters]
            member._create_accumulators(block, [self._masters.make(name) for name in held])

    def discard_slots(self) -> None:
        for member in self._optimizers().members:
            member._accumulators.clear()
            member._already_create_accumulator.clear()
            if isinstance(member, LBFGS):
                member.state.clear()

    def optimizer_kinds(self) -> list[str]:
        return [type(member).__name__ for member in self._optimizers().members]

    def extras(self) -> list[Any]:
        """For each optimizer: what a user's class adds to the state dict, the history of an LBFGS, or None."""
        return [
            _own_state(member) or (map_leaves(_to_array, dict(member.state)) if isinstance(member, LBFGS) else None)
            for member in self._optimizers().members
        ]

    def load_extras(self, extras: Sequence[Any]) -> None:
        for member, extra in zip(self._optimizers().members, extras, strict=True):
            if extra and _own_state(member) is not None:
                member.set_state_dict(member.state_dict() | extra)
                member._accumulators_holder = {}  # or Paddle refuses state for any parameter that has none yet
            elif extra:
                member.state.update(map_leaves(_to_tensor, extra))


def _own_state(optimizer: Optimizer) -> dict[str, Any] | None:
    if type(optimizer).set_state_dict is Optimizer.set_state_dict:
        return None
    paddles = Optimizer.state_dict(optimizer)
    return {key: value for key, value in optimizer.state_dict().items() if key not in paddles}


def _by_shape(slot: str, tensor: paddle.Tensor, shard: Shard) -> dict[str, Held]:
    """A slot is cut like its parameter, or is a stack of such, as ASGD's, or else is not cut at all."""
    shape = tuple(tensor.shape)
    if slot in _COUNTERS and shape == (1,):
        return {slot: Held(tensor, None)}
    if shape and shape[1:] == shard.held_shape:
        return {f"{slot}.{index}": Held(tensor[index], shard) for index in range(shape[0])}
    return {slot: Held(tensor, shard if shape == shard.held_shape else None)}


def _to_array(leaf: Any) -> Any:
    return leaf.numpy() if isinstance(leaf, paddle.Tensor) else leaf


def _to_tensor(leaf: Any) -> Any:
    return paddle.to_tensor(leaf) if isinstance(leaf, np.ndarray) else leaf
