import collections
import os
import pickle

import numpy as np
import paddle
import pytest

from paddletrainer.distributed.wire import decode, encode


@pytest.mark.parametrize(
    "value",
    [
        {"text": "é", 3: [None, True, 2**70, (1.5, b"\0")], "names": {"a"}},
        np.arange(6, dtype="uint16").reshape(2, 3).T,
        np.zeros((0, 3)),
        np.array(["a", "bc"]),
        np.array([{"a": 1}, None], object),
        np.float32(0.1),
    ],
)
def test_values_arrive_as_they_were(value):
    arrived = decode(encode(value))
    np.testing.assert_equal(arrived, value)
    assert type(arrived) is type(value)
    assert getattr(arrived, "dtype", None) == getattr(value, "dtype", None)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "int64", "float16", "bfloat16", "float64", "complex64"])
@pytest.mark.parametrize("shape", [[], [0, 2], [2, 3]])
def test_tensors_keep_dtype_and_shape(dtype, shape):
    tensor = paddle.ones(shape).astype(dtype)
    arrived = decode(encode(tensor))
    assert (arrived.dtype, arrived.shape, arrived.tolist()) == (tensor.dtype, shape, tensor.tolist())


def test_subclasses_arrive_as_their_plain_type():
    pair = collections.namedtuple("pair", "first second")
    arrived = decode(encode(collections.UserDict(a=pair(1, 2))))
    assert arrived == {"a": (1, 2)}
    assert arrived["a"].second == 2


def test_other_objects_are_neither_sent_nor_read():
    with pytest.raises(TypeError, match="A range cannot be sent"):
        encode([range(3)])
    with pytest.raises(pickle.UnpicklingError, match="getpid"):
        decode(pickle.dumps(os.getpid))
