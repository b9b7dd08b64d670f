"""The integers that the layers need from a micro-batch, as tensors. An accelerator gets all of them in one upload."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import paddle

from paddletrainer.backend import devices, tensors

if TYPE_CHECKING:
    from paddletrainer.models.unpadding import Tokens


class DeviceTokens:
    """Gives int64 tensors by the names in `_makers`. On a CPU, each is made only when it is first asked for."""

    def __init__(self, tokens: "Tokens") -> None:
        self._makers = _makers(tokens)
        self._tensors: dict[str, paddle.Tensor] = {}
        if devices.has_own_memory():
            uploaded = tensors.upload([make() for make in self._makers.values()])
            self._tensors = dict(zip(self._makers, uploaded, strict=True))

    def __getitem__(self, name: str) -> paddle.Tensor:
        if name not in self._tensors:
            self._tensors[name] = paddle.to_tensor(self._makers[name]())
        return self._tensors[name]


def _makers(tokens: "Tokens") -> dict[str, Callable[[], np.ndarray]]:
    """The makers do not refer to `tokens` itself. It holds them, and a cycle would keep device memory alive."""
    own, all_labels, all_owners = tokens.own, tokens.labels, tokens.owners
    ids, positions, places = tokens.ids[own], tokens.positions[own], tokens.places[own]
    extents, labels, owners = tokens.extents[own], all_labels[own], all_owners[own]
    scored, samples, shape, sample_count = tokens.scored, tokens.samples, tokens.shape, tokens.sample_count

    def padded_sources() -> np.ndarray:
        sources = np.full(shape, len(ids)).ravel()
        sources[places] = np.arange(len(places))
        return sources

    makers: dict[str, Callable[[], np.ndarray]] = {
        # These are about this rank's own tokens.
        "ids": lambda: ids,
        "positions": lambda: positions,
        "extents": lambda: extents,
        # The values that occur, in ascending order, and the index of each token's value among them.
        "distinct_ids": lambda: np.unique(ids),
        "index_in_ids": lambda: np.unique(ids, return_inverse=True)[1],
        "distinct_positions": lambda: np.unique(positions),
        "index_in_positions": lambda: np.unique(positions, return_inverse=True)[1],
        # For each place in the padded batch, the index of its token. Any other place points past the last token.
        "padded_sources": padded_sources,
        "scored": lambda: scored,
        "scored_labels": lambda: np.maximum(labels[scored], 0),
        "scored_owners": lambda: owners[labels[: len(owners)] >= 0],
        # These are about the tokens of all context ranks.
        "sample_ends": samples.ends,
        "last_tokens": lambda: np.cumsum(np.bincount(all_owners)) - 1,
        "label_counts": lambda: np.bincount(all_owners[all_labels[: len(all_owners)] >= 0], minlength=sample_count),
    }
    # The pooled tokens of all context ranks, counted from this rank's first token.
    return makers if (pooled := tokens.pooled) is None else makers | {"pooled": lambda: pooled - own.start}
