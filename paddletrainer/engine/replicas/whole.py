"""Data parallel: every data rank holds and updates all weights."""

import itertools
from collections.abc import Collection, Iterable

import paddle
from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients_with_group

from paddletrainer.distributed.group import Group
from paddletrainer.engine.gradients import gradient_of, make_dense, set_gradient
from paddletrainer.engine.replicas.single import Replicas
from paddletrainer.engine.running import running_tensors

__all__ = ["DataParallel", "average", "dense_gradient"]

# Fleet copies all that it fuses at once, so it is given this much at a time.
_BUCKET_BYTES = 32 * 2**20
# From this size on, fusing saves less than its copies cost.
_LARGE_BYTES = 2 * 2**20


class DataParallel(Replicas):
    """Gradients are reduced once, after the window. `paddle.DataParallel` would pin them, and fail under recompute."""

    def reduce(self, used: Collection[str]) -> set[str]:
        active = self._on_any_rank(used)
        self._average([name for name in active if not self.parameters[name].stop_gradient])
        return set(active)

    def publish(self, names: Collection[str]) -> None:
        """Running statistics follow the first data rank, so that all evaluate the model that is saved."""
        for tensor in running_tensors(self.model, stored_only=True):
            self.topology.replicas.broadcast_(tensor)

    def _average(self, names: list[str]) -> None:
        average([self.parameters[name] for name in names], self.topology.replicas)

    def _on_any_rank(self, names: Collection[str]) -> list[str]:
        flags = self.topology.replicas.gather_numbers([name in names for name in self.parameters])
        return list(itertools.compress(self.parameters, flags.sum(axis=0)))


@paddle.no_grad()
def average(parameters: Iterable[paddle.Tensor], group: Group) -> None:
    """Replace the gradients by their means over the group. A missing one counts as zero."""
    if group.size == 1:
        return
    buckets: list[list[paddle.Tensor]] = []
    room = 0
    for parameter in parameters:
        gradient = dense_gradient(parameter)
        size = gradient.size * gradient.element_size()
        if not 0 < size < _LARGE_BYTES or gradient.ndim == 0:
            group.sum_(gradient.scale_(1 / group.size))
            continue
        if size > room:
            buckets.append([])
            room = _BUCKET_BYTES
        buckets[-1].append(parameter)
        room -= size
    for bucket in buckets:
        fused_allreduce_gradients_with_group(bucket, group.native)


def dense_gradient(parameter: paddle.Tensor) -> paddle.Tensor:
    """The parameter's live gradient, made fit for a collective if it is missing, sparse or strided."""
    make_dense(parameter)
    if (gradient := gradient_of(parameter)) is None:
        set_gradient(parameter, paddle.zeros(parameter.shape, parameter.dtype))
    elif not gradient.is_contiguous():
        set_gradient(parameter, gradient.clone().contiguous())
    return gradient_of(parameter)
