"""The collectives of tensor and sequence parallel, with their gradients. In a group of one each returns its input.

`group` is the tensor group of the current topology. Each function is fleet's operator of that purpose.
"""

import paddle
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.fleet.utils import sequence_parallel_utils as sequence_ops

from paddletrainer.distributed.group import Group

__all__ = ["copy_to_group", "gather_last_axis", "gather_sequence", "scatter_sequence", "sum_over_group"]


def copy_to_group(x: paddle.Tensor, group: Group) -> paddle.Tensor:
    """`x`, which is the same on all ranks, for a use that differs by rank: its gradients are summed."""
    if group.size == 1 or x.stop_gradient or 0 in x.shape:
        return x
    return mp_ops._c_identity(x, group.native)


def sum_over_group(x: paddle.Tensor, group: Group) -> paddle.Tensor:
    """The sum of the ranks' partial results. It overwrites `x`, which must be a fresh result."""
    if group.size == 1 or 0 in x.shape:
        return x
    return mp_ops._mp_allreduce(x.contiguous(), group=group.native, skip_c_identity_dynamic=True)


def gather_sequence(x: paddle.Tensor, group: Group) -> paddle.Tensor:
    """The ranks' equally long stretches of axis 0, joined, for a use that differs by rank."""
    return x if group.size == 1 else sequence_ops.AllGatherOp.apply(x.contiguous())


def scatter_sequence(x: paddle.Tensor, group: Group) -> paddle.Tensor:
    """This rank's stretch of the sum of the ranks' partial results. The degree must divide axis 0."""
    return x if group.size == 1 else sequence_ops.ReduceScatterOp.apply(x.contiguous())


def gather_last_axis(x: paddle.Tensor, group: Group) -> paddle.Tensor:
    """The ranks' equally wide stretches of the last axis, joined, for a use that is the same on all ranks."""
    if group.size == 1:
        return x
    if 0 in x.shape:
        return paddle.concat([x] * group.size, axis=-1)
    return mp_ops._c_concat(x.contiguous(), group.native)
