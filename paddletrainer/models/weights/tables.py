"""The token embedding and the head, which have a row for each token, at another size of the vocabulary."""

from collections.abc import Collection, Mapping

import numpy as np

from paddletrainer.io import tensor_file
from paddletrainer.io.tensor_maps import LazyTensors
from paddletrainer.models.config import DecoderConfig
from paddletrainer.models.weights import shapes

TABLES = (shapes.EMBEDDING, shapes.HEAD)
_ROWS_AT_ONCE = 4096


def tables_of(config: DecoderConfig) -> list[str]:
    """Return the names of a model's tables. A tied model and a classifier have only the embedding."""
    return [name for name in shapes.whole_shapes(config) if name in TABLES]


def fitted(
    weights: Mapping[str, np.ndarray], config: DecoderConfig, new_ids: Collection[int] = (), dtype: object = None
) -> Mapping[str, np.ndarray]:
    """Return `weights` with tables of the config's size.

    Further rows, and those of `new_ids`, start as the mean of the rows before them. A new token's logit is then the
    mean of the others, so the model's predictions hardly change. The mean is taken of the values in `dtype`.
    """

    def make(name: str) -> np.ndarray:
        array = weights[name]
        if not name.endswith(TABLES) or (len(array) == config.vocab_size and not new_ids):
            return array
        kept = tensor_file.convert(array[: config.vocab_size], array.dtype if dtype is None else dtype)
        return _resized(kept, config.vocab_size, new_ids)

    return LazyTensors(weights, make)


def untied(weights: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
    """Return the weights of a tied model with a head that equals the embedding."""
    names = [*weights, shapes.HEAD] if shapes.EMBEDDING in weights else weights
    return LazyTensors(names, lambda name: weights[shapes.EMBEDDING if name == shapes.HEAD else name])


def _resized(table: np.ndarray, rows: int, new_ids: Collection[int]) -> np.ndarray:
    known = table[: min(new_ids, default=0) or None]
    blocks = (known[start : start + _ROWS_AT_ONCE] for start in range(0, len(known), _ROWS_AT_ONCE))
    total = np.sum([tensor_file.convert(block, "float64").sum(axis=0) for block in blocks], axis=0)
    resized = np.empty((rows, table.shape[1]), table.dtype)
    resized[: len(table)] = table
    resized[[*new_ids, *range(len(table), rows)]] = tensor_file.convert(total / len(known), table.dtype)
    return resized
