"""Nested plain data, arrays and tensors as bytes. Reading them back runs no code that the sender chose."""

import collections
import functools
import io
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle

__all__ = ["decode", "encode"]

_PLAIN = frozenset({type(None), bool, int, float, str, bytes, bytearray, list, tuple, dict, set, frozenset})
_SUBCLASSED: tuple[Any, ...] = (int, float, list, tuple)
_ATTACHED_SIZE = 2**16


def encode(value: Any, attachments: list[paddle.Tensor] | None = None) -> bytes:
    """Subclasses of the plain types, such as a tokenizer's mapping, lose their class. A tuple keeps its field names.

    Given `attachments`, large tensors on the device are added to it and not copied, for the caller to send as they are.
    """
    buffer = io.BytesIO()
    writer = _Writer(buffer, protocol=5)
    writer.attachments = attachments
    writer.dump(value)
    return buffer.getvalue()


def decode(data: bytes, attachments: list[paddle.Tensor] | None = None) -> Any:
    """The tensors that were attached are added to `attachments`, empty, for the caller to receive into."""
    reader = _Reader(io.BytesIO(data))
    reader.attachments = [] if attachments is None else attachments
    return reader.load()


class _Writer(pickle.Pickler):
    attachments: list[paddle.Tensor] | None

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if type(value) in _PLAIN:
            return None
        if isinstance(value, paddle.Tensor):
            return self._tensor(value)
        if isinstance(value, np.generic):
            return "scalar", np.asarray(value)
        if isinstance(value, np.ndarray):
            if value.dtype.hasobject:
                return "objects", list(value.flat), value.shape
            return "array", np.lib.format.dtype_to_descr(value.dtype), value.shape, bytearray(value.tobytes())
        if isinstance(value, Mapping):
            return "plain", dict(value)
        if isinstance(value, str):
            return "plain", str.__str__(value)
        if isinstance(value, tuple) and (fields := getattr(value, "__match_args__", None)):
            return "named", type(value).__name__, fields, tuple(value)
        for kind in _SUBCLASSED:
            if isinstance(value, kind):
                return "plain", kind(value)
        raise TypeError(
            f"A {type(value).__name__} cannot be sent to another process. "
            "Use numbers, text, arrays and tensors, in lists, tuples and dicts."
        )

    def _tensor(self, tensor: paddle.Tensor) -> tuple[Any, ...]:
        on_host = tensor.place.is_cpu_place()
        is_large = tensor.is_floating_point() and tensor.size >= _ATTACHED_SIZE
        if self.attachments is not None and is_large and on_host == (paddle.get_device() == "cpu"):
            self.attachments.append(tensor.contiguous())
            return "attached", list(tensor.shape), str(tensor.dtype).removeprefix("paddle.")
        return "tensor", tensor.numpy(), on_host


class _Reader(pickle.Unpickler):
    attachments: list[paddle.Tensor]

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"Another process sent a {module}.{name}, which is not plain data.")

    def persistent_load(self, record: tuple[Any, ...]) -> Any:
        match record:
            case "tensor", array, on_host:
                return paddle.to_tensor(array, place=paddle.CPUPlace() if on_host else None)
            case "attached", shape, dtype:
                self.attachments.append(paddle.empty(shape, dtype))
                return self.attachments[-1]
            case "named", name, fields, values:
                return _named_tuple(name, fields)(*values)
            case "scalar", array:
                return array[()]
            case "objects", items, shape:
                return np.fromiter(items, object, len(items)).reshape(shape)
            case "array", dtype, shape, data:
                return np.frombuffer(data, np.lib.format.descr_to_dtype(dtype)).reshape(shape)
            case "plain", value:
                return value
        raise pickle.UnpicklingError("Another process sent a record of an unknown kind.")


@functools.lru_cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields)  # which accepts nothing but identifiers
