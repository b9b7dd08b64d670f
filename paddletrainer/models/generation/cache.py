"""The cache for generation: the keys and values of attention, and the states of linear attention."""

import numpy as np
import paddle
import paddle.nn.functional as F

from paddletrainer.backend import tensors
from paddletrainer.backend.gradients import widened
from paddletrainer.models import kernels
from paddletrainer.models.kernels.precision import cast
from paddletrainer.models.unpadding import Samples

_LEAST_SPARE_SLOTS = 64


class KeyValueCache:
    """Holds each layer's keys and values as [rows * heads * slots, D], and writes a new token's in place.

    Prompts are padded on the left, so the new tokens of all rows have the same column. Column `c` lies in slot
    `c % slots`. A layer with a sliding window never has more slots than that, and overwrites its oldest column. Any
    other layer grows by a quarter when it is full. Attention reads all slots under a mask, because Paddle would copy
    a slice of them.
    """

    def __init__(self, prompt_lengths: np.ndarray, most_new_tokens: int) -> None:
        self.rows, self._width = len(prompt_lengths), int(prompt_lengths.max())
        self._padding = self._width - prompt_lengths
        self._most_columns = self._width + most_new_tokens
        self._columns = self._width
        self._layers: dict[str, list[paddle.Tensor]] = {}
        self._step_tables: dict[tuple[int, int], list[paddle.Tensor]] = {}
        #: What each layer of linear attention remembers of the rows. It does not grow with their length.
        self.recurrent: dict[str, tuple[paddle.Tensor, ...]] = {}

    def advance(self) -> None:
        """Begin the next column. Call this before each pass that takes one new token for each row."""
        self._columns += 1
        self._step_tables = {}

    def attend(
        self, layer: str, q: paddle.Tensor, k: paddle.Tensor, v: paddle.Tensor, samples: Samples, window: int | None
    ) -> paddle.Tensor:
        """A layer's first call takes the prompts. Each later call takes one new token for each row."""
        if layer not in self._layers:
            self._layers[layer] = self._prompts_in_slots([k, v], self._slots_with_spares(window))
            return kernels.attend(q, k, v, samples, window, 0.0)
        heads = k.shape[1]
        places, mask = self._tables(heads, self._make_room(layer, heads, window))
        keys, values = (
            held.scatter_(places, new[: self.rows].flatten(0, 1)).reshape([self.rows, heads, -1, new.shape[-1]])
            for held, new in zip(self._layers[layer], (k, v), strict=True)
        )
        queries = q[: self.rows].reshape([self.rows, heads, -1, q.shape[-1]]) * q.shape[-1] ** -0.5
        scores = widened(paddle.matmul(queries, keys, transpose_y=True))
        weights = F.softmax(scores + cast(mask, scores.dtype))
        mixed = (cast(weights, values.dtype) @ values).reshape([self.rows, q.shape[1], -1])
        # Under sequence parallel, filler tokens follow the rows.
        return mixed if len(q) == self.rows else F.pad(mixed, [0, len(q) - self.rows, 0, 0, 0, 0])

    def _slots_with_spares(self, window: int | None) -> int:
        wanted = self._columns + max(self._columns // 4, _LEAST_SPARE_SLOTS)
        return min(wanted, self._most_columns, window or wanted)

    def _tokens_in(self, slots: int) -> np.ndarray:
        """Return for each row and slot the index of its token within the row. It is negative for an empty slot."""
        last = self._columns - 1
        return last - (last - np.arange(slots)) % slots - self._padding[:, None]

    def _prompts_in_slots(self, flats: list[paddle.Tensor], slots: int) -> list[paddle.Tensor]:
        """Arrange tensors of [tokens, heads, D]. An empty slot repeats the row's first token, which the mask hides."""
        lengths, heads = self._width - self._padding, flats[0].shape[1]
        tokens = (np.cumsum(lengths) - lengths)[:, None] + np.maximum(self._tokens_in(slots), 0)
        (sources,) = tensors.upload([(tokens[:, None] * heads + np.arange(heads)[:, None]).ravel()])
        return [paddle.gather(flat.flatten(0, 1), sources) for flat in flats]

    def _make_room(self, layer: str, heads: int, window: int | None) -> int:
        """Grow the layer if the new column has no slot, and return its number of slots."""
        slots = len(self._layers[layer][0]) // (self.rows * heads)
        if self._columns <= slots or slots == window:
            return slots
        added = self._slots_with_spares(window) - slots
        self._layers[layer] = [
            F.pad(held.reshape([-1, slots, held.shape[-1]]), [0, 0, 0, added, 0, 0]).flatten(0, 1)
            for held in self._layers[layer]
        ]
        return slots + added

    def _tables(self, heads: int, slots: int) -> list[paddle.Tensor]:
        """Return where the new column goes, and the mask of the slots. Layers of one shape share them."""
        if (heads, slots) not in self._step_tables:
            places = np.arange(self.rows * heads) * slots + (self._columns - 1) % slots
            mask = np.where(self._tokens_in(slots) >= 0, 0, -np.inf).astype(np.float32)[:, None, None]
            self._step_tables[heads, slots] = tensors.upload([places, mask])
        return self._step_tables[heads, slots]
