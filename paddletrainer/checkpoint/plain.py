"""`model_state.pdparams`, the file in which Paddle's users expect a plain layer's weights. Paddle is not needed."""

import collections
import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from paddletrainer.checkpoint import names

__all__ = ["with_ties", "write_state_dict"]


def with_ties(tensors: Mapping[str, Any], tied: Mapping[str, str]) -> Iterator[tuple[str, Any]]:
    """Each name with its tensor, as in a state dict, where a tied tensor stands under all of its names."""
    yield from tensors.items()
    yield from ((name, tensors[first]) for name, first in tied.items() if first in tensors)


def write_state_dict(folder: Path, tensors: Mapping[str, np.ndarray], tied: Mapping[str, str]) -> None:
    """Write a file for `paddle.load`, looking up one tensor at a time."""

    class StateDict:
        def __reduce__(self) -> tuple[Any, ...]:
            return collections.OrderedDict, (), None, None, with_ties(tensors, tied)

    with (folder / names.PLAIN_WEIGHTS).open("wb") as file:
        pickler = pickle.Pickler(file, protocol=4)
        pickler.fast = True  # or it would keep every array, in case one recurs
        pickler.dump(StateDict())
