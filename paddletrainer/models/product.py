"""A matrix product that keeps as little as it can for the backward pass."""

from collections.abc import Callable
from typing import Any

import paddle

from paddletrainer.models import kernels
from paddletrainer.models.precision import cast

__all__ = ["Remake", "product"]

#: Computes a tensor again, cheaply, from others that are kept anyway.
Remake = Callable[[], paddle.Tensor]


def product(x: paddle.Tensor, weight: paddle.Tensor, remake: Remake | None = None) -> paddle.Tensor:
    """`x @ weight` in the dtype of `x`. It keeps `x` only if the weight is trained and there is no `remake`."""
    return _Product.apply(x, cast(weight, x.dtype), remake)


class _Product(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, x: paddle.Tensor, weight: paddle.Tensor, remake: Remake | None) -> paddle.Tensor:
        ctx.wanted = not x.stop_gradient, not weight.stop_gradient
        ctx.remake = remake
        ctx.save_for_backward(weight, None if remake or weight.stop_gradient else x)
        return kernels.matmul(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> tuple[paddle.Tensor | None, paddle.Tensor | None]:
        weight, x = ctx.saved_tensor()
        for_x = kernels.matmul(gradient, weight, transpose_b=True) if ctx.wanted[0] else None
        if not ctx.wanted[1]:
            return for_x, None
        return for_x, kernels.matmul(ctx.remake() if ctx.remake else x, gradient, transpose_a=True)
