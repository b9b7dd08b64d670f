"""The kernels of fleet's tensor-parallel layers that Paddle has for accelerators only."""

from typing import Any

import paddle

__all__ = ["install"]


def install() -> None:
    paddle._C_ops.c_identity = lambda tensor, *_: tensor.clone()
    paddle._C_ops.c_split = _split_last_axis
    paddle._C_ops.c_concat = lambda tensor, rank, size, ring_id, *_: _ConcatLastAxis.apply(tensor, ring_id)
    paddle._C_ops.c_softmax_with_cross_entropy = _softmax_with_cross_entropy


class _ConcatLastAxis(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, tensor: paddle.Tensor, ring_id: int) -> paddle.Tensor:
        ctx.group = paddle.distributed.get_group(ring_id)
        pieces: list[paddle.Tensor] = []
        paddle.distributed.all_gather(pieces, tensor.contiguous(), group=ctx.group)
        return paddle.concat(pieces, axis=-1)

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> paddle.Tensor:
        return _split_last_axis(gradient, ctx.group.rank, ctx.group.nranks)


def _split_last_axis(tensor: paddle.Tensor, rank: int, size: int, *_: Any) -> paddle.Tensor:
    return paddle.split(tensor, size, axis=-1)[rank].contiguous()


def _softmax_with_cross_entropy(
    logits: paddle.Tensor, labels: paddle.Tensor, ignore_index: int, ring_id: int, rank: int, size: int
) -> tuple[paddle.Tensor, paddle.Tensor]:
    logits = _ConcatLastAxis.apply(logits, ring_id)
    loss = paddle.nn.functional.cross_entropy(logits, labels, ignore_index=ignore_index, reduction="none")
    return _split_last_axis(paddle.nn.functional.softmax(logits), rank, size), loss
