"""The memory of the CPU kernels: NumPy's views of tensors, and a pool for their large results.

On a CPU, Paddle asks the C library for each tensor, aligned to a page. Small objects settle in the gaps between such
blocks and keep them from merging when freed, so the heap grows to half again what a model's activations need. The
largest tensors are mapped afresh each time instead, and faulting them in takes half as long as their product. The
pool avoids both, and NumPy backs it with huge pages.
"""

import bisect
import collections
import math
import threading
from collections.abc import Sequence

import numpy as np
import paddle
from paddle import _C_ops

from paddletrainer.tensorfile import Loan

__all__ = ["new", "view"]

#: Smaller tensors, in bytes, are left to Paddle.
SMALLEST = 2**19
#: The pool grows by this many bytes of address space, which cost nothing until they are used.
SEGMENT = 2**30
_ALIGNMENT = 4096
_TYPES: dict[paddle.dtype, np.dtype] = {paddle.float32: np.dtype("float32"), paddle.float64: np.dtype("float64")}
_HOST = paddle.CPUPlace()

_segments: list["_Segment"] = []
_lock = threading.Lock()


def view(tensor: paddle.Tensor) -> np.ndarray:
    """The tensor's own memory, at a fifth of what DLPack costs. A small model would feel that."""
    tensor = tensor.detach() if tensor.is_contiguous() else tensor.detach().contiguous()
    return np.asarray(Loan(tensor, tensor.data_ptr(), tensor.shape, _TYPES[tensor.dtype]))


def new(shape: Sequence[int], dtype: paddle.dtype) -> tuple[paddle.Tensor, np.ndarray]:
    """A tensor that is yet to be filled, and its memory."""
    size = math.prod(shape) * _TYPES[dtype].itemsize
    if size < SMALLEST:
        tensor = _C_ops.empty(list(shape), dtype, _HOST)
        return tensor, view(tensor)
    block = _take(size + -size % _ALIGNMENT)
    array = np.asarray(Loan(block, block.span.start, shape, _TYPES[dtype]))
    return paddle.base.core.eager.Tensor(value=array, place=_HOST, zero_copy=True), array


class _Block:
    def __init__(self, segment: "_Segment", span: range) -> None:
        self._segment, self.span = segment, span

    def __del__(self) -> None:
        # This can run in any thread and in the middle of `take`, so it only leaves a note.
        self._segment.returned.append(self.span)


class _Segment:
    """Gives out the lowest free stretch that fits, which keeps the memory in use close together."""

    def __init__(self, size: int) -> None:
        self._memory = np.empty(size + _ALIGNMENT, np.uint8)
        start = self._memory.ctypes.data + -self._memory.ctypes.data % _ALIGNMENT
        self._free = [range(start, start + size)]
        self.returned: collections.deque[range] = collections.deque()

    def take(self, size: int) -> _Block | None:
        while self.returned:
            self._merge(self.returned.pop())
        for index, span in enumerate(self._free):
            if len(span) >= size:
                self._free[index : index + 1] = [span[size:]] if len(span) > size else []
                return _Block(self, span[:size])
        return None

    def _merge(self, span: range) -> None:
        index = bisect.bisect(self._free, span.start, key=lambda free: free.start)
        if index < len(self._free) and self._free[index].start == span.stop:
            span = range(span.start, self._free.pop(index).stop)
        if index and self._free[index - 1].stop == span.start:
            index -= 1
            span = range(self._free.pop(index).start, span.stop)
        self._free.insert(index, span)


def _take(size: int) -> _Block:
    with _lock:
        while not (block := next(filter(None, (segment.take(size) for segment in _segments)), None)):
            _segments.append(_Segment(max(size, SEGMENT)))
        return block
