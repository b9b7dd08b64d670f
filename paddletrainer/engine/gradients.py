"""Where a parameter's gradient lives: in `main_grad` if it has that attribute, as in fleet, and else in `grad`."""

from collections.abc import Iterator
from contextlib import contextmanager

import paddle
from paddle import _C_ops

__all__ = [
    "add_gradient",
    "alias",
    "drop_gradient",
    "gradient_of",
    "is_16_bit",
    "make_dense",
    "set_gradient",
    "take_gradient",
    "unfrozen",
    "widened",
    "zero_gradient",
]

_16_BITS = (paddle.float16, paddle.bfloat16)


def gradient_of(parameter: paddle.Tensor) -> paddle.Tensor | None:
    attributes = vars(parameter)
    return attributes["main_grad"] if "main_grad" in attributes else parameter._grad_ivar()


def set_gradient(parameter: paddle.Tensor, gradient: paddle.Tensor) -> None:
    """Make `gradient` the parameter's own, without a copy if its dtype fits."""
    if hasattr(parameter, "main_grad"):
        parameter.main_grad = widened(gradient)
    else:
        fits = gradient.dtype == parameter.dtype
        parameter._copy_gradient_from(alias(gradient) if fits else gradient.astype(parameter.dtype))


def add_gradient(parameter: paddle.Tensor, gradient: paddle.Tensor) -> None:
    if (total := gradient_of(parameter)) is None:
        set_gradient(parameter, gradient)
    else:
        total.add_(gradient.astype(total.dtype))


def take_gradient(parameter: paddle.Tensor) -> paddle.Tensor | None:
    """Remove what autograd has left in `grad`, and return it as a dense tensor."""
    if (gradient := parameter._grad_ivar()) is None:
        return None
    taken = _dense(gradient, parameter) if gradient.is_selected_rows() else alias(gradient)
    parameter.clear_gradient(False)
    return taken


def make_dense(parameter: paddle.Tensor) -> None:
    if (gradient := parameter._grad_ivar()) is not None and gradient.is_selected_rows():
        set_gradient(parameter, take_gradient(parameter))


def drop_gradient(parameter: paddle.Tensor) -> None:
    if parameter._grad_ivar() is not None:
        parameter.clear_gradient(False)
    if hasattr(parameter, "main_grad"):
        parameter.main_grad = None


def zero_gradient(parameter: paddle.Tensor) -> None:
    if (gradient := gradient_of(parameter)) is not None:
        gradient.zero_()


def alias(tensor: paddle.Tensor) -> paddle.Tensor:
    """The same memory under another tensor. Unlike a detached one, it keeps the memory when `tensor` is cleared."""
    if tensor.is_selected_rows():
        return tensor.clone()
    other = paddle.Tensor()
    other.get_tensor()._share_data_with(tensor.get_tensor())
    return other


def is_16_bit(tensor: paddle.Tensor) -> bool:
    return tensor.dtype in _16_BITS


def widened(tensor: paddle.Tensor) -> paddle.Tensor:
    return tensor.astype("float32") if tensor.dtype in _16_BITS else tensor


@contextmanager
def unfrozen(parameter: paddle.Tensor) -> Iterator[None]:
    """Paddle takes hooks only on what needs a gradient, and a frozen parameter may need one later."""
    was_frozen, parameter.stop_gradient = parameter.stop_gradient, False
    try:
        yield
    finally:
        parameter.stop_gradient = was_frozen


def _dense(rows: paddle.Tensor, parameter: paddle.Tensor) -> paddle.Tensor:
    """The gradient of a sparse embedding, as a table."""
    merged = _C_ops.merge_selected_rows(rows)
    table = paddle.zeros(parameter.shape, parameter.dtype)
    return paddle.scatter_(table, paddle.to_tensor(merged.rows()), merged._get_tensor_from_selected_rows())
