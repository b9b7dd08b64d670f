"""Compares a kernel with the plain one, forward and backward, on packed rows and grouped heads."""

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from paddletrainer.models.kernels import plain
from paddletrainer.models.tokens import Samples

__all__ = ["disagreement"]

_LENGTHS = (5, 70, 1, 133)
_WINDOWS = (None, 24)
# The largest difference, as a share of the largest value.
_TOLERANCES = {paddle.float64: 1e-10, paddle.float32: 1e-4, paddle.float16: 1e-2, paddle.bfloat16: 5e-2}


def disagreement(name: str, kernel: Callable[..., Any], dtype: paddle.dtype, head_dim: int) -> str | None:
    """How the kernel fails to do what the plain one called `name` does, or None if it does the same."""
    exact = paddle.float64 if dtype == paddle.float64 else paddle.float32
    for shapes, settings in _cases(name, head_dim, exact):
        expected = _results(getattr(plain, name), shapes, settings, dtype, exact)
        try:
            found = _results(kernel, shapes, settings, dtype, dtype)
            errors = [np.abs(a - b).max() / np.abs(b).max() for a, b in zip(found, expected, strict=True)]
        except Exception as error:  # Paddle raises many kinds for a card or a shape that a kernel does not support.
            return f"it raised {type(error).__name__}: {str(error).strip():.200}"
        if not np.max(errors) <= _TOLERANCES[dtype]:
            return f"its results are off by {np.max(errors):.2g}"
    return None


def _cases(name: str, head_dim: int, exact: paddle.dtype) -> list[tuple[list[tuple[int, ...]], tuple[Any, ...]]]:
    """The shapes of the inputs that take gradients, and the arguments after them."""
    tokens = sum(_LENGTHS)
    queries, keys = (tokens, 4, head_dim), (tokens, 2, head_dim)
    angles = np.random.default_rng(0).uniform(-3, 3, (tokens, head_dim // 2))
    cases: dict[str, list[Any]] = {
        "attend": [([queries, keys, keys], (Samples(_LENGTHS), window, 0.0)) for window in _WINDOWS],
        "rms_norm": [([shape, shape[-1:]], (0.1,)) for shape in (queries, (tokens, 4 * head_dim))],
        "rotate": [([queries], (paddle.to_tensor(np.cos(angles), exact), paddle.to_tensor(np.sin(angles), exact)))],
        "swiglu": [([(tokens, 4 * head_dim)], ())],
    }
    return cases[name]


def _results(
    kernel: Callable[..., Any],
    shapes: list[Any],
    settings: tuple[Any, ...],
    rounding: paddle.dtype,
    dtype: paddle.dtype,
) -> list[np.ndarray]:
    """The output and the gradients, computed in `dtype` from values that `rounding` can hold."""
    generator = np.random.default_rng(1)

    def draw(shape: Any) -> paddle.Tensor:
        return paddle.to_tensor(generator.standard_normal(shape)).astype(rounding).astype(dtype)

    inputs = [draw(shape) for shape in shapes]
    for tensor in inputs:
        tensor.stop_gradient = False
    with paddle.set_grad_enabled(True):
        output = kernel(*inputs, *settings)
        output.backward(draw(tuple(output.shape)))
    return [tensor.astype("float64").numpy() for tensor in (output, *(tensor.grad for tensor in inputs))]
