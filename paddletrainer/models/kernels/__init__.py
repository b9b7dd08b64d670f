"""The decoder's kernels. This is the one place where an implementation is chosen; `plain.py` says what each does."""

from collections.abc import Callable
from typing import Any

import paddle

from paddletrainer import logs
from paddletrainer.distributed.group import Group
from paddletrainer.models.kernels import cpu, fused, plain, trial

__all__ = ["attend", "matmul", "rms_norm", "rotate", "softmax", "swiglu", "try_fused"]

_passed: dict[tuple[str, paddle.dtype], bool] = {}
_tried_head_dims: set[int] = set()


def try_fused(head_dim: int, group: Group) -> None:
    """Compare the fused kernels with the plain ones. One is used only if it agrees on all of the group's cards."""
    if head_dim in _tried_head_dims:
        return
    _tried_head_dims.add(head_dim)
    cases = [(name, dtype) for name, dtypes in fused.DTYPES.items() for dtype in dtypes if _card_has(dtype)]
    mine = [trial.disagreement(name, getattr(fused, name), dtype, head_dim) for name, dtype in cases]
    for (name, dtype), *faults in zip(cases, *group.gather_objects(mine), strict=False):
        fault = next(filter(None, faults), None)
        _passed[name, dtype] = _passed.get((name, dtype), True) and fault is None
        if fault:
            logs.warn_once(f"The fused kernel for {name} in {dtype} is not used, as {fault}. The plain one is slower.")


def _card_has(dtype: paddle.dtype) -> bool:
    return dtype != paddle.bfloat16 or paddle.amp.is_bfloat16_supported()


def _chosen(name: str) -> Callable[..., Any]:
    def kernel(x: paddle.Tensor, *arguments: Any) -> Any:
        if x.place.is_cpu_place():
            return getattr(cpu, name)(x, *arguments)
        return getattr(fused if _passed.get((name, x.dtype)) else plain, name)(x, *arguments)

    return kernel


def matmul(a: paddle.Tensor, b: paddle.Tensor, transpose_a: bool = False, transpose_b: bool = False) -> paddle.Tensor:
    return _matmul(a, b, transpose_a, transpose_b)


_matmul = _chosen("matmul")
attend = _chosen("attend")
rms_norm = _chosen("rms_norm")
rotate = _chosen("rotate")
softmax = _chosen("softmax")
swiglu = _chosen("swiglu")
