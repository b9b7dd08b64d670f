"""How the next token is chosen from the logits. This runs on the device, and the logits never reach the host."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F

from paddletrainer.backend import tensors
from paddletrainer.models.generation.decoding import Decoding
from paddletrainer.models.unpadding import Tokens


class TokenChooser:
    """Chooses the tokens of one batch.

    Each row takes one uniform number a token from a NumPy generator of its own. So a seed means the same on every
    device and layout, and Paddle's generators, on which dropout depends, are left alone.
    """

    def __init__(self, decoding: Decoding, seeds: Sequence[Any], prompts: Tokens, vocabulary_size: int) -> None:
        self._decoding = decoding
        self._generators = [np.random.default_rng(seed) for seed in seeds]
        self._seen: paddle.Tensor | None = None
        if decoding.repetition_penalty != 1:
            seen = np.zeros((prompts.sample_count, vocabulary_size), bool)
            seen[prompts.owners, prompts.ids[: len(prompts.owners)]] = True
            (self._seen,) = tensors.upload([seen])

    def choose(self, logits: paddle.Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Return a token for each row, and its log-probability under the model. The host reads both at once."""
        scores = logits if self._seen is None else penalized(logits, self._seen, self._decoding.repetition_penalty)
        if self._decoding.do_sample:
            (uniform,) = tensors.upload([np.array([generator.random(1) for generator in self._generators])])
            chosen = draw(sampling_weights(scores, self._decoding), uniform)
        else:
            chosen = scores.argmax(-1, keepdim=True)
        if self._seen is not None:
            self._seen = self._seen | (paddle.arange(logits.shape[-1]) == chosen)
        # On a CPU, Paddle's log_softmax over a real vocabulary takes longer than a small model's whole pass.
        log_probs = paddle.index_sample(logits, chosen) - paddle.logsumexp(logits, -1, keepdim=True)
        both = paddle.concat([chosen.astype(log_probs.dtype), log_probs], axis=1).numpy()  # Exact for ids below 2**24.
        return both[:, 0].astype(np.int64), both[:, 1]


def penalized(logits: paddle.Tensor, seen: paddle.Tensor, penalty: float) -> paddle.Tensor:
    return paddle.where(seen, paddle.where(logits > 0, logits / penalty, logits * penalty), logits)


def sampling_weights(logits: paddle.Tensor, decoding: Decoding) -> paddle.Tensor:
    """Return weights that are proportional to the probabilities. Tokens that tie with the last kept one are kept."""
    # In 32 bits, a running sum over the vocabulary would lose the unlikely tokens.
    logits = logits.astype("float64") / decoding.temperature
    if 0 < decoding.top_k < logits.shape[-1]:
        least = paddle.topk(logits, decoding.top_k)[0].min(-1, keepdim=True)
        logits = paddle.where(logits < least, paddle.full_like(logits, -math.inf), logits)
    weights = F.softmax(logits)
    if decoding.top_p < 1:
        descending = paddle.sort(weights, descending=True)
        last = (descending.cumsum(-1) < decoding.top_p).sum(-1, keepdim=True).clip(max=logits.shape[-1] - 1)
        weights = paddle.where(weights < paddle.index_sample(descending, last), paddle.zeros_like(weights), weights)
    return weights


def draw(weights: paddle.Tensor, uniform: paddle.Tensor) -> paddle.Tensor:
    """Return for each row the first token at which the running sum passes its `uniform` share of the total."""
    sums = weights.cumsum(-1)
    return (sums <= uniform * sums[:, -1:]).sum(-1, keepdim=True)
