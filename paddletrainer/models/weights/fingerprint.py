"""A digest that identifies a set of weights without reading all of their values."""

import hashlib
import math
import re
from collections.abc import Mapping

import numpy as np

from paddletrainer.io import tensor_file

_READ_WHOLE_UP_TO = 1 << 16
_SAMPLED_VALUES = 256
_LATER_EXPERT = re.compile(r"\.experts\.[1-9]")


def fingerprint(tensors: Mapping[str, np.ndarray]) -> str:
    """Return a digest of each tensor's shape and values, which is the same in every file format and folder.

    Only a sample of a large tensor is read. Training changes nearly all values, so it changes the sample too.
    Each layer's first expert stands for the others, which this rank may have no reason to read.
    """
    digests = []
    for name in filter(is_sampled, tensors):
        values = array = tensors[name]
        if places := sampled_places(array.shape):
            values = array[places]
        as_float32 = tensor_file.convert(np.asarray(values), "float32")
        digests.append(hashlib.sha256(repr(list(array.shape)).encode() + as_float32.tobytes()).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]


def is_sampled(name: str) -> bool:
    return not _LATER_EXPERT.search(name)


def sampled_places(shape: tuple[int, ...]) -> tuple[np.ndarray, ...] | None:
    """Return the index of the values that a fingerprint reads, or None if it reads all."""
    if (size := math.prod(shape)) <= _READ_WHOLE_UP_TO:
        return None
    return np.unravel_index(np.arange(_SAMPLED_VALUES) * (size - 1) // (_SAMPLED_VALUES - 1), shape)
