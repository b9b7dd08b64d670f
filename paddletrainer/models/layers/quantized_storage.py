"""A frozen weight that is stored as codes and scales. It is dequantized for each product, forward and backward."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import paddle

from paddletrainer.backend.tensors import FixedDtypeLayer
from paddletrainer.distributed.group import Group
from paddletrainer.distributed.shard import Box, Shard
from paddletrainer.models.kernels.experts import Groups
from paddletrainer.models.kernels.quantized import QuantizedMatrix
from paddletrainer.models.layers.expert_product import grouped_product
from paddletrainer.models.layers.product import Recompute, product
from paddletrainer.models.layers.region import Region
from paddletrainer.models.layers.storage import fill, fill_share, gather, local_shape
from paddletrainer.models.specs.quantization import Quantization
from paddletrainer.models.weights.quantizing import packed, quantize_into


class QuantizedWeight(NamedTuple):
    """The counterpart of `FloatWeight`."""

    matrix: QuantizedMatrix
    boxes: Sequence[Box]

    def multiply(self, x: paddle.Tensor, recompute_x: Recompute | None, *low_rank: paddle.Tensor) -> paddle.Tensor:
        weight = partial(self.matrix.dequantized, x.dtype)
        return product(x, weight(), *low_rank, recompute_x=recompute_x, recompute_weight=weight)

    def multiply_split(
        self, x: paddle.Tensor, region: Region, row_parallel: bool, recompute_x: Recompute | None
    ) -> paddle.Tensor:
        """The weight has no gradient, whose product could hide the traffic. So the collectives block."""
        return region.leave(self.multiply(x, None)) if row_parallel else self.multiply(region.enter(x), None)

    def multiply_groups(
        self, x: paddle.Tensor, groups: Groups, recompute_x: Recompute | None, scales: paddle.Tensor | None
    ) -> paddle.Tensor:
        return grouped_product(x, self.matrix, groups, recompute_x, scales)

    def values(self, dtype: paddle.dtype) -> paddle.Tensor:
        return self.matrix.dequantized(dtype)

    def gather(self, group: Group) -> dict[str, np.ndarray]:
        return gather(self.matrix.dequantized(paddle.float32), self.boxes, group)


class QuantizedParameters(FixedDtypeLayer):
    """Holds the `codes` and `scales` of a rank's `boxes`. They are parameters, so that sharding stage 3 divides them.

    They have a layer of their own, because Paddle casts whole layers.
    """

    def __init__(
        self, boxes: Sequence[Box], quantization: Quantization, zeros: Callable[..., paddle.Tensor], is_expert: bool
    ) -> None:
        super().__init__()
        self.boxes, self.quantization = tuple(boxes), quantization
        # All boxes cover the same inputs. Experts lie one below the other, and cover all of them.
        inputs, first, (rows, self._columns) = boxes[0].whole_shape[0], boxes[0].offset[0], local_shape(boxes)
        self._height = quantization.inputs_per_scale(inputs)
        self._skipped = first % self._height
        self._shapes = quantization.stored_shapes(inputs, range(first, first + rows), self._columns)
        self.codes, self.scales = map(zeros, self._shapes, (paddle.uint8, paddle.float32))
        for parameter in self.codes, self.scales:
            parameter.stop_gradient, parameter.is_quantized, parameter.is_expert = True, True, is_expert
            # No checkpoint joins the ranks' parts, so any axis will do.
            parameter.is_distributed, parameter.split_axis = not all(box.is_whole for box in boxes), 0

    @property
    def storage(self) -> QuantizedWeight:
        shape = self._columns, self._height, self._skipped
        return QuantizedWeight(
            QuantizedMatrix(self.codes, self.scales, self.quantization.algorithm, *shape), self.boxes
        )

    def load(self, wholes: Mapping[str, np.ndarray]) -> None:
        for name, values in self._quantize(wholes).items():
            fill(getattr(self, name), [Box.whole(name, values.shape)], {name: values})

    def load_shares(self, held: Mapping[str, tuple[paddle.Tensor, Shard]], wholes: Mapping[str, np.ndarray]) -> None:
        """Load what this rank keeps of both parameters under sharding stage 3."""
        if all(0 in shard.held_shape for _, shard in held.values()):
            return
        for name, values in self._quantize(wholes).items():
            tensor, shard = held[name]
            fill_share(tensor, replace(shard, boxes=(Box.whole(name, values.shape),)), {name: values})

    def _quantize(self, wholes: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return the values of both parameters, by their names."""
        (rows, _), (scale_rows, width) = self._shapes
        codes, scales = np.zeros((rows, width), np.uint8), np.zeros((scale_rows, width), np.float32)
        for box in self.boxes:
            mine, columns = box.local_slices
            theirs = slice(mine.start // self._height, -(-(mine.stop + self._skipped) // self._height))
            quantize_into(codes[mine, columns], scales[theirs, columns], wholes[box.name], box, self.quantization)
        return {"codes": packed(codes, self.quantization), "scales": scales}
