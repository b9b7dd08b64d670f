"""The engine's part of tensor parallel. The model's own layers do the rest."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import paddle
from paddle.distributed.fleet.utils.sequence_parallel_utils import is_sequence_parallel_parameter

from paddletrainer.backend import fleet
from paddletrainer.backend.gradients import unfrozen
from paddletrainer.distributed.placement import place_model
from paddletrainer.distributed.topology import Topology
from paddletrainer.errors import UserError
from paddletrainer.monitoring.timers import TimedCalls, get_timers
from paddletrainer.training.protocols import ForeignPrefixModel, offers

#: The parameters that already have the hook that sums their gradients. A second Trainer must not add another.
_summed: weakref.WeakValueDictionary[int, paddle.Tensor] = weakref.WeakValueDictionary()


def synchronize_mirrors(model: paddle.nn.Layer, topology: Topology) -> None:
    """Make the tensors that the tensor group copies equal on its ranks, and keep them so. Every rank must call it."""
    if (group := topology.tensor).size == 1:
        return
    placed, tensors = place_model(model, topology), model.state_dict()
    # The ranks must agree, because an uneven split can leave a whole tensor on one rank and nothing on another.
    is_copied = group.gather_numbers([placement.mirrors is group for placement, _ in placed.values()]).min(axis=0)
    if topology.pipeline.gather_numbers([all(is_copied)]).all():
        raise UserError(
            f"tensor_parallel_degree is {group.size}, but {type(model).__name__} has no layer that is split, "
            "so each rank would repeat the same work. Build it from fleet's parallel layers, after "
            "TrainingArguments, or use data parallel or sharding."
        )
    for (name, (placement, _)), copied in zip(placed.items(), is_copied, strict=True):
        if copied:
            placement.mirrors.broadcast_(tensors[name], placement.source)
    # This hook runs first, so later hooks see the sum.
    for parameter in _with_partial_gradients(model):
        if _summed.get(id(parameter)) is not parameter:
            _summed[id(parameter)] = parameter
            with unfrozen(parameter):
                parameter.register_hook(lambda gradient: group.sum_(gradient.clone().contiguous()))


def _with_partial_gradients(model: paddle.nn.Layer) -> Iterator[paddle.Tensor]:
    """Yield the copied parameters of whose gradient each rank computes only a part."""
    yield from filter(is_sequence_parallel_parameter, model.parameters())  # Each rank sees some of the tokens.
    if offers(model, ForeignPrefixModel):
        # In PaddleNLP's prefix tuning, each rank uses the prefixes of its own attention heads.
        yield from (each for each in model.prefix_encoder.parameters() if not each.is_distributed)


@contextmanager
def timed_collectives(topology: Topology) -> Iterator[None]:
    """Count the layers' own collectives inside the block as `time/all-reduce`, if the timers are on."""
    with ExitStack() as stack:
        for group in topology.inside_layers if get_timers() else ():
            if group.native is not None:
                stack.enter_context(fleet.wrapping_calls(group.native, lambda calls: TimedCalls(calls, "all-reduce")))
        yield
