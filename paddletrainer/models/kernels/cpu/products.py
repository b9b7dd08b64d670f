"""Paddle's matrix product, with its result in the pool."""

import paddle

from paddletrainer.models.kernels.cpu import memory

__all__ = ["matmul"]


def matmul(a: paddle.Tensor, b: paddle.Tensor, transpose_a: bool, transpose_b: bool) -> paddle.Tensor:
    rows, columns = a.shape[transpose_a], b.shape[not transpose_b]
    if rows * columns * a.element_size() < memory.SMALLEST:
        return paddle.matmul(a, b, transpose_a, transpose_b)
    return paddle.matmul(a, b, transpose_a, transpose_b, out=memory.new((rows, columns), a.dtype)[0])
