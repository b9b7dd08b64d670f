"""The LoRA adapter of one matrix product."""

import abc
import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F

from paddletrainer.distributed.group import Group
from paddletrainer.io import tensor_file
from paddletrainer.models.kernels.precision import cast, wide_dtype
from paddletrainer.models.layers.parts import Linear
from paddletrainer.models.layers.product import Recompute, product
from paddletrainer.models.lora.config import LoRAConfig
from paddletrainer.models.lora.modules import FACTORS
from paddletrainer.models.specs.parts import Share
from paddletrainer.models.weights.random import generator_for


class LowRankFactors(abc.ABC):
    """The factors of `x @ A @ B * scale`. They start as zeros, and are parameters of the layer that they adapt."""

    def __init__(self, linear: Any, config: LoRAConfig, targets: Collection[str]) -> None:
        self.config, self.is_enabled, linear.dropout = config, True, config.lora_dropout
        linear.add_zeros(factors := linear.spec.lora_parameters(linear.path, self.share(linear), config.r, targets))
        #: The paths of the adapted projections that this rank holds.
        self.targets = [box.name.removesuffix(".lora_A") for box in factors["lora_A"]]
        self._adapted, self._widths = {path.rpartition(".")[2] for path in self.targets}, self.column_widths(linear)
        linear.lora_B.optimize_attr["learning_rate"] = config.lora_plus_scale
        for side in "AB" if config.pissa else ():  # PiSSA keeps a frozen copy of the factors that it started from.
            boxes = [replace(box, name=box.name.replace(".lora_", ".start_")) for box in factors[f"lora_{side}"]]
            linear.add_zeros({f"start_{side}": boxes})
            getattr(linear, f"start_{side}").stop_gradient = True

    @abc.abstractmethod
    def share(self, linear: Any) -> Share:
        """Return this rank's share of the axis along which the weight is divided."""

    @abc.abstractmethod
    def splitting_group(self, linear: Any) -> Group:
        """Return the ranks that hold blocks of the same projections."""

    @abc.abstractmethod
    def column_widths(self, linear: Any) -> dict[str, int]:
        """Return how many of the weight's columns each projection has on this rank, by its name."""

    @abc.abstractmethod
    def change(self, linear: Any) -> paddle.Tensor:
        """Return what the adapter adds to this rank's part of the weight."""

    def initial_values(self, linear: Any, seed: int) -> dict[str, np.ndarray]:
        """Return whole tensors, so that the start does not depend on the layout."""
        inputs, rank, root = linear.spec.inputs, self.config.r, math.sqrt(self.config.scale)
        if not self.config.pissa:  # As in peft and PaddleNLP, A is Kaiming-uniform and B stays zero.
            bound, names = 1 / math.sqrt(inputs), (f"{path}.lora_A" for path in self.targets)
            return {name: generator_for(name, seed).uniform(-bound, bound, (inputs, rank)) for name in names}
        # Under PiSSA, the scaled product of A and B is the best approximation of the weight that has their rank.
        weights = linear.storage.gather(self.splitting_group(linear))
        values: dict[str, np.ndarray] = {}
        for path in self.targets:
            a, b = (x / root for x in _top_factors(tensor_file.convert(weights[f"{path}.weight"], "float64"), rank))
            values |= {f"{path}.lora_A": a, f"{path}.lora_B": b, f"{path}.start_A": a, f"{path}.start_B": -b}
        return values

    @paddle.no_grad()
    def merge(self, linear: Any) -> None:
        """Add the adapter to the weight, and remove it from the layer."""
        linear.storage.add(self.change(linear))
        for name in [name for name in linear.boxes if f".{name}" in FACTORS]:
            delattr(linear, name)
            del linear.boxes[name]
        linear.adapter = None

    def joined(
        self, linear: Any, a: paddle.Tensor, b: paddle.Tensor, dtype: paddle.dtype
    ) -> tuple[paddle.Tensor, paddle.Tensor]:
        """Return two thin matrices whose product is what the adapter adds to all projections."""
        a, b = cast(a, dtype), self._block_diagonal(cast(b, dtype))
        if self.config.pissa:
            # The starting point is subtracted here and not from the weight, so the base model never changes.
            a = paddle.concat([a, cast(linear.start_A, dtype)], axis=1)
            b = paddle.concat([b, self._block_diagonal(cast(linear.start_B, dtype))], axis=0)
        return a, b * self.config.scale

    def _block_diagonal(self, b: paddle.Tensor) -> paddle.Tensor:
        """Give each projection's B rows of its own, under the columns of that projection. The rest is zeros."""
        if len(self._widths) == 1:
            return b
        blocks = iter(paddle.split(b, [width for name, width in self._widths.items() if name in self._adapted], axis=1))
        rows, left, total = [], 0, sum(self._widths.values())
        for name, width in self._widths.items():
            if name in self._adapted:
                rows.append(F.pad(next(blocks), [0, 0, left, total - left - width]))
            left += width
        return paddle.concat(rows)


class LowRankAdapter(LowRankFactors):
    """The adapter of a `Linear`."""

    def __call__(self, linear: Linear, x: paddle.Tensor, recompute_x: Recompute | None) -> paddle.Tensor:
        if not self.is_enabled:
            return linear.storage.multiply(x, recompute_x)
        a, b = self._factors(linear, x.dtype)
        if not (linear.training and linear.dropout):
            return linear.storage.multiply(x, recompute_x, a, b)
        dropped = linear.region.dropout(x, linear.dropout, is_split=linear.spec.row_parallel)
        return linear.storage.multiply(x, recompute_x) + product(product(dropped, a), b)

    def share(self, linear: Linear) -> Share:
        return linear.region.share

    def splitting_group(self, linear: Linear) -> Group:
        return linear.region.group

    def column_widths(self, linear: Linear) -> dict[str, int]:
        projections = linear.spec.projections.items()
        return {name: sum(len(linear.region.share(size)) for size in sizes) for name, sizes in projections}

    def change(self, linear: Linear) -> paddle.Tensor:
        return paddle.matmul(*self._factors(linear, wide_dtype(linear.lora_A.dtype)))

    def _factors(self, linear: Linear, dtype: paddle.dtype) -> tuple[paddle.Tensor, paddle.Tensor]:
        region, row_parallel = linear.region, linear.spec.row_parallel
        a = linear.lora_A if row_parallel else region.replicated(linear.lora_A, inside=True)
        b = region.replicated(linear.lora_B, inside=True) if row_parallel else linear.lora_B
        return self.joined(linear, a, b, dtype)


def _top_factors(weight: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """Return U sqrt(S) and sqrt(S) V of the top singular values. The smaller Gram matrix gives them faster than SVD."""
    if weight.shape[0] > weight.shape[1]:
        b, a = _top_factors(weight.T, rank)
        return a.T, b.T
    on_device = tensor_file.from_host(weight)
    squares, vectors = paddle.linalg.eigh(paddle.matmul(on_device, on_device, transpose_y=True))
    top = vectors.numpy()[:, : -rank - 1 : -1]
    roots = np.maximum(squares.numpy()[: -rank - 1 : -1], np.finfo(np.float32).tiny) ** 0.25
    return top * roots, (top / roots).T @ weight
