"""How weights are stored. Each parameter holds this rank's blocks of one or more whole tensors."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import paddle

from paddletrainer.backend.gradients import widened
from paddletrainer.backend.tensors import is_on_host
from paddletrainer.distributed.group import Group
from paddletrainer.distributed.shard import Box, Shard
from paddletrainer.io import tensor_file
from paddletrainer.models.kernels.experts import Groups
from paddletrainer.models.kernels.precision import cast
from paddletrainer.models.layers.expert_product import grouped_product
from paddletrainer.models.layers.product import Recompute, product
from paddletrainer.models.layers.region import Region
from paddletrainer.models.layers.split_product import split_product


class FloatWeight(NamedTuple):
    """A rank's slice of a weight, stored as one floating-point parameter."""

    parameter: paddle.Tensor
    boxes: Sequence[Box]

    def multiply(self, x: paddle.Tensor, recompute_x: Recompute | None, *low_rank: paddle.Tensor) -> paddle.Tensor:
        return product(x, self.parameter, *low_rank, recompute_x=recompute_x)

    def multiply_split(
        self, x: paddle.Tensor, region: Region, row_parallel: bool, recompute_x: Recompute | None
    ) -> paddle.Tensor:
        return split_product(x, self.parameter, region, row_parallel, recompute_x)

    def multiply_groups(
        self, x: paddle.Tensor, groups: Groups, recompute_x: Recompute | None, scales: paddle.Tensor | None
    ) -> paddle.Tensor:
        return grouped_product(x, self.parameter, groups, recompute_x, scales)

    def gather(self, group: Group) -> dict[str, np.ndarray]:
        return gather(self.parameter, self.boxes, group)

    def values(self, dtype: paddle.dtype) -> paddle.Tensor:
        return cast(self.parameter, dtype)

    def is_sharded(self) -> bool:
        return list(self.parameter.shape) != local_shape(self.boxes)

    def add(self, change: paddle.Tensor) -> None:
        self.parameter.copy_(cast(widened(self.parameter) + change, self.parameter.dtype), True)


def local_shape(boxes: Iterable[Box]) -> list[int]:
    return np.max([np.add(box.local_offset, box.shape) for box in boxes], axis=0).tolist()


def fill(parameter: paddle.Tensor, boxes: Iterable[Box], wholes: Mapping[str, np.ndarray]) -> None:
    """Copy a parameter's blocks from the whole tensors, and read no other part of those."""
    dtype = tensor_file.host_dtype(parameter.dtype)
    values = tensor_file.host_view(parameter) if is_on_host(parameter) else np.zeros(parameter.shape, dtype)
    for box in boxes:
        values[box.local_slices] = tensor_file.convert(wholes[box.name][box.slices], dtype)
    if not is_on_host(parameter):
        tensor_file.assign(parameter, values)


def fill_share(tensor: paddle.Tensor, shard: Shard, wholes: Mapping[str, np.ndarray]) -> None:
    """Copy what a rank keeps of a parameter from the whole tensors, and read no other part of those."""
    if 0 not in shard.held_shape:
        dtype, arrays = tensor_file.host_dtype(tensor.dtype), {box.name: wholes[box.name] for box in shard.pieces()}
        tensor_file.assign(tensor, shard.fill(lambda name, at: tensor_file.convert(arrays[name][at], dtype), dtype))


def gather(parameter: paddle.Tensor, boxes: Sequence[Box], group: Group) -> dict[str, np.ndarray]:
    """Return the whole tensors that this parameter holds blocks of. All ranks of the group must make this call."""
    pieces = Shard(tuple(parameter.shape), tuple(boxes)).cut(tensor_file.host_view(parameter))
    mine = [(box.name, box.offset, values) for box, values in pieces]
    wholes = {box.name: np.empty(box.whole_shape, mine[0][2].dtype) for box in boxes}
    for theirs in group.gather_objects(mine):
        for name, offset, values in theirs:
            wholes[name][tuple(map(slice, offset, np.add(offset, values.shape)))] = values
    return wholes
