"""The calls that fleet makes on NCCL groups, made of gloo's all-reduce and all-gather and of a store's messages."""

import ctypes
import os
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import paddle
from paddle import Tensor
from paddle.base import core

from paddletrainer.distributed.cpu_adapter.store import Mailbox, open_store, uninterrupted
from paddletrainer.distributed.layout import LOOPBACK, launched

__all__ = ["install"]

Tensors: TypeAlias = Tensor | list[Tensor]
_Op, _Native = core.ReduceOp, core.ProcessGroup
_create_gloo = core.ProcessGroupGloo.create
_mailboxes: dict[Any, Mailbox] = {}
#: The receives of a group's open send/recv batch, which wait until all of its sends are made.
_batches: dict[Any, list["_Task"]] = {}


def install() -> None:
    os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"  # the default, "auto", builds no group on a CPU
    if launched().host == LOOPBACK:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # or gloo binds to the address of the host's name
    core.ProcessGroupGloo.create = staticmethod(_create_group)
    for name, method in vars(_Methods).items():
        if callable(method):
            setattr(core.ProcessGroupGloo, name, method)
            if hasattr(_Native, f"{name}_on_calc_stream"):
                setattr(core.ProcessGroupGloo, f"{name}_on_calc_stream", method)


@uninterrupted()
def _create_group(job_store: Any, rank: int, size: int, group_id: int = 0) -> Any:
    store = open_store(job_store, group_id, rank)
    mailbox = Mailbox(store, "cpu_adapter", rank, size)
    mailbox.meet()
    group = _create_gloo(store, rank, size, group_id)
    _mailboxes[group] = mailbox
    return group


def _mailbox(group: Any) -> Mailbox:
    if group not in _mailboxes:  # the world group of a script that called init_parallel_env() itself
        _mailboxes[group] = Mailbox(core.create_or_get_global_tcp_store(), "cpu_adapter", group.rank(), group.size())
    return _mailboxes[group]


class _Task:
    """What a communication call returns. Only a receive has work left for `wait`."""

    def __init__(self, work: Callable[[], None] | None = None) -> None:
        self._work = work

    def wait(self, timeout: Any = None) -> bool:
        work, self._work = self._work, None
        if work:
            work()
        return True

    def is_completed(self) -> bool:
        return self._work is None


def _memory(tensor: Tensor, parts: int = 1) -> np.ndarray:
    """The writable bytes of `tensor`, one row per part. Writes bypass autograd, as NCCL's do."""
    if not tensor.is_contiguous():
        raise ValueError("Communication needs a contiguous tensor.")
    raw = (ctypes.c_uint8 * (tensor._numel() * tensor.element_size())).from_address(tensor.data_ptr())
    raw.owner = tensor  # keeps a temporary tensor alive
    return np.frombuffer(raw, np.uint8).reshape(parts, len(raw) // parts)


def _write(outputs: Tensors, rows: Any) -> _Task:
    if isinstance(outputs, Tensor):
        _memory(outputs, len(rows))[:] = rows
    else:
        for tensor, row in zip(outputs, rows, strict=True):
            _memory(tensor)[:] = row
    return _Task()


def _joined(tensors: Tensors) -> Tensor:
    return tensors if isinstance(tensors, Tensor) else paddle.concat([tensor.detach().flatten() for tensor in tensors])


def _gathered(group: Any, data: np.ndarray) -> np.ndarray:
    """Every member's bytes, one row per rank."""
    rows = paddle.empty([group.size(), data.size], "uint8")
    if data.size:
        _mailbox(group).meet()
        _Native.all_gather_into_tensor(group, rows, paddle.to_tensor(data), True)
    return _memory(rows, group.size())


class _Methods:
    """Set on `core.ProcessGroupGloo`, so `self` is the gloo group. Every collective is done when it returns."""

    def barrier(self: Any, device_id: int = -1) -> _Task:
        _mailbox(self).meet()
        _mailbox(self).leave()
        return _Task()

    def broadcast(self: Any, tensor: Tensor, src: int, sync_op: bool = True) -> _Task:
        _mailbox(self).meet()
        _Native.broadcast(self, tensor, src, True)
        return _Task()

    def all_reduce(self: Any, tensor: Tensor, op: Any = _Op.SUM, sync_op: bool = True) -> _Task:
        if not _memory(tensor).size:
            return _Task()
        if tensor.dtype in (paddle.float16, paddle.bfloat16):  # gloo sums these wrongly
            wide = tensor.detach().astype("float32")
            self.all_reduce(wide, op)
            return _write(tensor, _memory(wide.astype(tensor.dtype)))
        _mailbox(self).meet()
        _Native.all_reduce(self, tensor, _Op.SUM if op == _Op.AVG else op, True)
        if op == _Op.AVG:
            _write(tensor, _memory((tensor.detach() / self.size()).astype(tensor.dtype)))
        return _Task()

    def reduce(self: Any, tensor: Tensor, dst: int, op: Any = _Op.SUM, sync_op: bool = True) -> _Task:
        return self.all_reduce(tensor if self.rank() == dst else tensor.detach().clone(), op)

    def reduce_scatter(self: Any, out: Tensor, inputs: Tensors, op: Any, sync_op: bool = True) -> _Task:
        total = _joined(inputs).detach().clone()
        self.all_reduce(total, op)
        return _write([out], [_memory(total, self.size())[self.rank()]])

    def all_gather_into_tensor(self: Any, out: Tensors, tensor: Tensor, sync_op: bool = True) -> _Task:
        return _write(out, _gathered(self, _memory(tensor)))

    def all_gather(self: Any, first: Tensors, second: Tensor, sync_op: bool | None = None) -> _Task:
        # Paddle overloads this name: (output list, input, sync_op) and (input, output).
        out, tensor = (first, second) if isinstance(first, list) else (second, first)
        return self.all_gather_into_tensor(out, tensor)

    def all_gather_partial(self: Any, out: Tensor, tensor: Tensor, parts: int, index: int) -> _Task:
        return _write(out, _gathered(self, _memory(tensor, parts)[index]))

    def all_to_all(self: Any, out: Tensors, inputs: Tensors, sync_op: bool = True) -> _Task:
        everything = _gathered(self, _memory(_joined(inputs)))
        return _write(out, everything.reshape(self.size(), self.size(), -1)[:, self.rank()])

    def send_partial(self: Any, tensor: Tensor, dst: int, parts: int, index: int, sync_op: bool = True) -> _Task:
        _mailbox(self).send(_memory(tensor, parts)[index].tobytes(), dst)
        return _Task()

    def recv_partial(self: Any, tensor: Tensor, src: int, parts: int, index: int, sync_op: bool = True) -> _Task:
        key = _mailbox(self).expect(src)

        def receive() -> None:
            _memory(tensor, parts)[index] = np.frombuffer(_mailbox(self).receive(key), np.uint8)

        task = _Task(receive)
        if self in _batches:
            _batches[self].append(task)
        elif sync_op:
            task.wait()
        return task

    def send(self: Any, tensor: Tensor, dst: int, sync_op: bool = True) -> _Task:
        return self.send_partial(tensor, dst, 1, 0)

    def recv(self: Any, tensor: Tensor, src: int, sync_op: bool = True) -> _Task:
        return self.recv_partial(tensor, src, 1, 0, sync_op)

    def _start_coalescing(self: Any) -> None:
        _batches[self] = []

    def _end_coalescing(self: Any, tasks: Any = None) -> None:
        for task in _batches.pop(self):
            task.wait()

    allreduce, reduce_scatter_tensor, all_to_all_tensor = all_reduce, reduce_scatter, all_to_all
