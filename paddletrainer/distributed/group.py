"""The processes along one axis of the layout, and the collectives among them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from paddletrainer.distributed import lifeline, wire

__all__ = ["Group"]


class Group:
    """A Paddle process group. All members make the same calls in the same order; a group of one does nothing.

    Ranks, those of sources too, count within the group.
    """

    def __init__(self, native: Any = None) -> None:
        self.native = native if native is not None and native.nranks > 1 else None
        self.rank: int = self.native.rank if self.native else 0
        self.size: int = self.native.nranks if self.native else 1

    def __repr__(self) -> str:
        return f"Group(rank={self.rank}, size={self.size})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Group":
        return self  # a copy of a model talks over the same connections

    def sum_(self, tensor: paddle.Tensor) -> paddle.Tensor:
        """Sum over the members, in place and unseen by autograd."""
        if self.native and 0 not in tensor.shape:
            dist.all_reduce(tensor, dist.ReduceOp.SUM, self.native)
        return tensor

    def max_(self, tensor: paddle.Tensor) -> paddle.Tensor:
        """The largest value of any member, element by element, in place and unseen by autograd."""
        if self.native and 0 not in tensor.shape:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, self.native)
        return tensor

    def broadcast_(self, tensor: paddle.Tensor, source: int = 0) -> paddle.Tensor:
        """Overwrite `tensor` with the source's. One in host memory passes through the GPU, if the job has them."""
        if not self.native or 0 in tensor.shape:
            return tensor
        if tensor.place.is_cpu_place() and paddle.get_device() != "cpu":
            tensor.copy_(self.broadcast_(paddle.to_tensor(tensor.numpy()), source).cpu(), True)
        else:
            dist.broadcast(tensor, self.native.ranks[source], self.native)
        return tensor

    def gather_numbers(self, numbers: Sequence[float]) -> np.ndarray:
        """Every member's numbers as float64 rows, on all members. Each gives equally many."""
        row = np.asarray(numbers, np.float64)
        return self._gather_rows(row) if self.native and row.size else np.tile(row, (self.size, 1))

    def gather_objects(self, value: Any) -> list[Any]:
        """Every member's value, on all members. Values are nested plain data, arrays and tensors."""
        if not self.native:
            return [value]
        data = wire.encode(value)
        sizes = self._gather_rows(np.array([len(data)]))[:, 0]
        rows = self._gather_rows(np.frombuffer(data.ljust(sizes.max(), b"\0"), np.uint8))
        return [wire.decode(row[:size].tobytes()) for row, size in zip(rows, sizes, strict=True)]

    def broadcast_object(self, value: Any, source: int = 0) -> Any:
        """The source's value, on all members. What the others pass is ignored."""
        if not self.native:
            return value
        sending = self.rank == source
        attachments: list[paddle.Tensor] = []
        data = wire.encode(value, attachments) if sending else b""
        with lifeline.waiting():
            size = self.broadcast_(paddle.to_tensor([len(data)]), source).item()
        buffer = paddle.to_tensor(np.frombuffer(data, np.uint8)) if sending else paddle.empty([size], "uint8")
        self.broadcast_(buffer, source)
        if not sending:
            value = wire.decode(buffer.numpy().tobytes(), attachments)
        for tensor in attachments:
            self.broadcast_(tensor, source)
        return value

    def barrier(self) -> None:
        if self.native:
            with lifeline.waiting():
                dist.barrier(self.native)

    def _gather_rows(self, row: np.ndarray) -> np.ndarray:
        mine = paddle.to_tensor(row)
        rows = paddle.empty([self.size * row.size], mine.dtype)
        with lifeline.waiting():
            dist.stream.all_gather(rows, mine, self.native)
            return rows.numpy().reshape(self.size, row.size)
