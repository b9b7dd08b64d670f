"""Unpadding turns a batch into one flat sequence of tokens. It runs on the host, so it never waits for the device."""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from paddletrainer.errors import UserError
from paddletrainer.models.config import DecoderConfig
from paddletrainer.models.device_tokens import DeviceTokens


class SampleRun(NamedTuple):
    """Neighbouring samples of the same length, which attention processes as one batch."""

    start: int
    samples: int
    length: int

    @property
    def stop(self) -> int:
        return self.start + self.samples * self.length


class Samples:
    """The lengths of the samples in a flat sequence. Attention does not cross from one sample to another."""

    def __init__(self, lengths: Any, uploaded_ends: Any = None) -> None:
        self.lengths = np.asarray(lengths, np.int64)
        #: The result of `ends` as a tensor, if the device already has it.
        self.uploaded_ends = uploaded_ends
        #: Tensors that a kernel derives from the lengths, kept for the next layer.
        self.derived: dict[Any, Any] = {}

    def ends(self) -> np.ndarray:
        """Return for each token the index at which the next sample starts."""
        return np.repeat(np.cumsum(self.lengths), self.lengths)

    @functools.cached_property
    def runs(self) -> list[SampleRun]:
        runs = [SampleRun(0, 0, 0)]
        for length, equal in itertools.groupby(self.lengths.tolist()):
            runs.append(SampleRun(runs[-1].stop, len(list(equal)), length))
        return runs[1:]


@dataclass(frozen=True)
class Tokens:
    """The tokens of a batch that must be computed, in row order. One sample of filler tokens may follow them.

    The arrays cover the whole batch, also where context parallel gives this rank only the tokens in `own`.
    """

    ids: np.ndarray
    positions: np.ndarray
    #: For each token, its sample's largest position plus one. Tokens that `labelled_only` drops count too.
    extents: np.ndarray
    #: A label is negative where there is nothing to predict.
    labels: np.ndarray
    samples: Samples
    #: The shape of the batch, and the flat index in it of each token that is not filler.
    shape: tuple[int, ...]
    places: np.ndarray
    #: For each of those tokens, the index of its sample. The batch has `sample_count` samples.
    owners: np.ndarray
    sample_count: int
    #: The tokens whose hidden states this rank has. Sequence parallel divides them further.
    own: slice
    #: For a classifier, the index of the token whose hidden state stands for each sample.
    pooled: np.ndarray | None = None

    @property
    def is_divided(self) -> bool:
        return self.own.stop - self.own.start < len(self.ids)

    @functools.cached_property
    def scored(self) -> np.ndarray:
        """The indices within `own` of the tokens that have a label. If none has, the first token stands in for them."""
        labelled = np.flatnonzero(self.labels[self.own] >= 0)
        return labelled if labelled.size else np.zeros(1, np.int64)

    @functools.cached_property
    def share_of_labels(self) -> float:
        """The fraction of the batch's labels that lie in `own`. It is 0 if there are none."""
        has_label = self.labels >= 0
        return int(has_label[self.own].sum()) / max(int(has_label.sum()), 1)

    @functools.cached_property
    def on_device(self) -> DeviceTokens:
        return DeviceTokens(self)


def flatten(
    config: DecoderConfig,
    input_ids: Any,
    position_ids: Any = None,
    attention_mask: Any = None,
    labels: Any = None,
    *,
    labelled_only: bool = False,
    multiple: int = 1,
    context_rank: int = 0,
    context_ranks: int = 1,
) -> Tokens:
    """Drop the padding. `labelled_only` also drops the tokens after a sample's last label, which affect no loss.

    Each of the `context_ranks` gets the same number of tokens. It is never 0, and a multiple of `multiple`.
    """
    ids = _integers(input_ids, "input_ids")
    if ids.ndim != 2:
        raise UserError(f"input_ids has the shape {list(ids.shape)}. It must be [rows, tokens].")
    mask = np.ones(ids.shape, bool) if attention_mask is None else np.asarray(attention_mask)
    if problem := _mask_problem(mask, ids.shape):
        raise UserError(problem)
    real = mask != 0
    counted = np.cumsum(real, axis=1) - 1
    positions = counted
    if position_ids is not None:
        positions = _shaped(position_ids, "position_ids", ids.shape, ids.shape[1:], (1, ids.shape[1]))
    targets = np.full(ids.shape, -1) if labels is None else _shaped(labels, "labels", ids.shape)
    places = np.flatnonzero(real)
    starts = ((positions == 0) | (counted == 0)).ravel()[places]
    owners, sample_count = np.cumsum(starts) - 1, int(starts.sum())
    extents = np.maximum.reduceat(positions.ravel()[places], np.flatnonzero(starts)) + 1
    if labelled_only:
        needed = _up_to_last_label(owners, targets.ravel()[places] >= 0, sample_count)
        places, owners = places[needed], owners[needed]
    per_rank = multiple * max(math.ceil(len(places) / (multiple * context_ranks)), 1)
    filler = per_rank * context_ranks - len(places)
    lengths = np.append(np.bincount(owners), filler)
    tokens = Tokens(
        ids=np.append(ids.ravel()[places], np.zeros(filler, np.int64)),
        positions=np.append(positions.ravel()[places], np.zeros(filler, np.int64)),
        extents=np.append(extents[owners], np.ones(filler, np.int64)),
        labels=np.append(targets.ravel()[places], np.full(filler, -1)),
        samples=Samples(lengths[lengths > 0]),
        shape=ids.shape,
        places=places,
        owners=owners,
        sample_count=sample_count,
        own=slice(context_rank * per_rank, (context_rank + 1) * per_rank),
    )
    _check_ranges(tokens, config)
    return tokens


def count_labels(labels: Any, attention_mask: Any = None) -> int | None:
    """Count the tokens that are in the loss. Return None for labels or a mask that `flatten` would refuse."""
    if (array := _array(labels)) is None or (array.dtype.kind not in "iu" and array.size):
        return None
    mask = np.ones(array.shape, bool) if attention_mask is None else np.asarray(attention_mask)
    return None if _mask_problem(mask, array.shape) else int(((array >= 0) & (mask != 0)).sum())


def _array(values: Any) -> np.ndarray | None:
    """Return None for rows of different lengths, which NumPy refuses."""
    try:
        return np.asarray(values)
    except ValueError:
        return None


def _integers(values: Any, name: str) -> np.ndarray:
    if (array := _array(values)) is None:
        raise UserError(f"The rows of {name} differ in length. Pad them, and mark that in attention_mask.")
    if array.dtype.kind not in "iu" and array.size:
        raise UserError(f"{name} holds {array.dtype}. It must hold integers.")
    return array.astype(np.int64, copy=False)


def _shaped(values: Any, name: str, shape: tuple[int, ...], *broadcastable: tuple[int, ...]) -> np.ndarray:
    if (array := _integers(values, name)).shape not in (shape, *broadcastable):
        raise UserError(f"{name} has the shape {list(array.shape)}. It must have that of input_ids, {list(shape)}.")
    return np.broadcast_to(array, shape)


def _mask_problem(mask: np.ndarray, shape: tuple[int, ...]) -> str | None:
    if mask.shape != shape:
        return (
            f"attention_mask has the shape {list(mask.shape)}. It must have that of input_ids, {list(shape)}. "
            "To pack several samples into a row, start each one's position_ids at 0."
        )
    has_others = ((mask != 0) & (mask != 1)).any()
    return "attention_mask must hold 1 for a token and 0 for padding, and nothing else." if has_others else None


def _up_to_last_label(owners: np.ndarray, has_label: np.ndarray, sample_count: int) -> np.ndarray:
    last = np.full(sample_count, -1)
    np.maximum.at(last, owners[has_label], np.flatnonzero(has_label))
    return np.arange(len(owners)) <= last[owners]


def _check_ranges(tokens: Tokens, config: DecoderConfig) -> None:
    cure = "Use the tokenizer that belongs to the model."
    ids, labels = tokens.ids, tokens.labels
    for name, value in (("input_ids", ids.min()), ("input_ids", ids.max()), ("labels", labels.max(initial=0))):
        if not 0 <= value < config.vocab_size:
            raise UserError(f"{name} holds {value}, but the model's ids run from 0 to {config.vocab_size - 1}. {cure}")
    if tokens.positions.min() < 0:
        raise UserError(f"position_ids holds {tokens.positions.min()}. Positions count from 0.")
    if config.rope is None and tokens.positions.max() >= config.max_position_embeddings:
        raise UserError(
            f"A sample has {tokens.positions.max() + 1} tokens, but the model has learned only "
            f"{config.max_position_embeddings} positions. Use a max_length of at most that."
        )
