"""Nested plain data, arrays and tensors as bytes. Reading them back runs no code that the sender chose."""

import io
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle

__all__ = ["decode", "encode"]

_PLAIN = frozenset({type(None), bool, int, float, str, bytes, bytearray, list, tuple, dict, set, frozenset})


def encode(value: Any) -> bytes:
    """Subclasses of the plain types, such as a named tuple or a tokenizer's mapping, lose their class."""
    buffer = io.BytesIO()
    _Writer(buffer, protocol=5).dump(value)
    return buffer.getvalue()


def decode(data: bytes) -> Any:
    return _Reader(io.BytesIO(data)).load()


class _Writer(pickle.Pickler):
    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if type(value) in _PLAIN:
            return None
        if isinstance(value, paddle.Tensor):
            return "tensor", value.numpy(), value.place.is_cpu_place()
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
        for kind in (int, float, list, tuple):
            if isinstance(value, kind):
                return "plain", kind(value)
        raise TypeError(
            f"A {type(value).__name__} cannot be sent to another process. "
            "Use numbers, text, arrays and tensors, in lists, tuples and dicts."
        )


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"Another process sent a {module}.{name}, which is not plain data.")

    def persistent_load(self, record: tuple[Any, ...]) -> Any:
        match record:
            case "tensor", array, on_host:
                return paddle.to_tensor(array, place=paddle.CPUPlace() if on_host else None)
            case "scalar", array:
                return array[()]
            case "objects", items, shape:
                return np.fromiter(items, object, len(items)).reshape(shape)
            case "array", dtype, shape, data:
                return np.frombuffer(data, np.lib.format.descr_to_dtype(dtype)).reshape(shape)
            case "plain", value:
                return value
        raise pickle.UnpicklingError("Another process sent a record of an unknown kind.")
