"""Picks the hidden states of some tokens, wherever sequence and context parallel have put them."""

import paddle
import paddle.nn.functional as F

from paddletrainer.models.layers.region import Region, within
from paddletrainer.models.outputs import backward_once
from paddletrainer.models.unpadding import Tokens
from paddletrainer.parallel.context import sum_over_context
from paddletrainer.parallel.tensor import sum_over_group


def select(hidden: paddle.Tensor, sources: paddle.Tensor, tokens: Tokens, region: Region) -> paddle.Tensor:
    """Return a row for each of `sources`, for a use that is the same on all ranks.

    `sources` count from the first of `tokens.own`. A row is zero if no context rank has its token.
    """
    count, is_split = tokens.own.stop - tokens.own.start, region.layout.sequence_parallel
    indices, is_mine = within(sources, region.share(count) if is_split else range(count))
    rows = F.embedding(indices, hidden) * is_mine.astype(hidden.dtype).unsqueeze(1)
    rows = sum_over_group(rows, region.group) if is_split else rows
    return backward_once(sum_over_context(rows, region.context) if tokens.is_divided else rows)


def padded(hidden: paddle.Tensor, tokens: Tokens, region: Region) -> paddle.Tensor:
    """Return the hidden states of the whole batch as [rows, tokens, channels], with zeros at padding."""
    return select(hidden, tokens.on_device["padded_sources"], tokens, region).reshape([*tokens.shape, hidden.shape[-1]])
