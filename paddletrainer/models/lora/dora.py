"""DoRA: each output's weights are divided by their norm, and multiplied by a magnitude that is trained."""

from collections.abc import Collection

import numpy as np
import paddle

from paddletrainer.io import tensor_file
from paddletrainer.models.kernels.precision import cast, wide_dtype
from paddletrainer.models.layers.parts import Linear
from paddletrainer.models.layers.product import Recompute, product
from paddletrainer.models.lora.config import LoRAConfig
from paddletrainer.models.lora.low_rank import LowRankAdapter
from paddletrainer.models.lora.modules import MAGNITUDE, magnitude_boxes
from paddletrainer.parallel.tensor import sum_over_group

# The norm of an output without weights counts as this, so that the output stays zero.
_SMALLEST_NORM = 1e-7


class DoRAAdapter(LowRankAdapter):
    def __init__(self, linear: Linear, config: LoRAConfig, targets: Collection[str]) -> None:
        super().__init__(linear, config, targets)
        linear.add_zeros({MAGNITUDE: magnitude_boxes(linear.boxes["lora_B"])})

    def __call__(self, linear: Linear, x: paddle.Tensor, recompute_x: Recompute | None) -> paddle.Tensor:
        if not self.is_enabled:
            return linear.storage.multiply(x, recompute_x)
        (a, b), excess = self._factors(linear, x.dtype), cast(self._gains(linear) - 1, x.dtype)
        if not (linear.training and linear.dropout):
            y = linear.storage.multiply(x, recompute_x, a, b)
            return y + y * excess  # In 16 bits, a gain near 1 would round to 1.
        # As in peft, all that the adapter changes sees the dropout.
        dropped = linear.region.dropout(x, linear.dropout, is_split=linear.spec.row_parallel)
        change = product(product(dropped, a), b)
        adapted = linear.storage.multiply(dropped, None) + change
        return linear.storage.multiply(x, recompute_x) + change + adapted * excess

    def initial_values(self, linear: Linear, seed: int) -> dict[str, np.ndarray]:
        """The magnitudes start as the norms, so that the results do not change."""
        weights, values = linear.storage.gather(linear.region.group), super().initial_values(linear, seed)
        for path in self.targets:
            norms = np.linalg.norm(tensor_file.convert(weights[f"{path}.weight"], "float64"), axis=0)
            values[f"{path}.{MAGNITUDE}"] = norms
        return values

    def change(self, linear: Linear) -> paddle.Tensor:
        low_rank = super().change(linear)
        return low_rank + (linear.storage.values(low_rank.dtype) + low_rank) * (self._gains(linear) - 1)

    def _gains(self, linear: Linear) -> paddle.Tensor:
        """Return the magnitude over the norm for each of this rank's outputs, and 1 for those without an adapter."""
        magnitudes = linear.lora_magnitude_vector
        if linear.spec.row_parallel:
            magnitudes = linear.region.replicated(magnitudes, inside=True)
        norms = self._norms(linear)
        if len(self._adapted) == len(self._widths):
            return cast(magnitudes, norms.dtype) / norms
        own = iter(paddle.split(magnitudes, [width for name, width in self._widths.items() if name in self._adapted]))
        parts = zip(self._widths, paddle.split(norms, list(self._widths.values())), strict=True)
        joined = [cast(next(own), norms.dtype) if name in self._adapted else part for name, part in parts]
        return paddle.concat(joined) / norms

    @paddle.no_grad()
    def _norms(self, linear: Linear) -> paddle.Tensor:
        """Return the norm of each column of the adapted weight. As in the paper, it has no gradient."""
        dtype = linear.lora_magnitude_vector.dtype
        weight = super().change(linear).add_(linear.storage.values(wide_dtype(dtype)))
        squares = weight.multiply_(weight).sum(axis=0)
        if linear.spec.row_parallel:
            squares = sum_over_group(squares, linear.region.group)
        # They are rounded like the magnitudes, so that a 16-bit model starts with gains of 1.
        return cast(cast(squares.sqrt(), dtype), squares.dtype).clip(min=_SMALLEST_NORM)
