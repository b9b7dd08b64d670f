"""The head of a classifier, which scores each sample from the hidden state of one token."""

import paddle

from paddletrainer.models.kernels.precision import cast, wide_dtype
from paddletrainer.models.layers.base import SpecLayer, runs
from paddletrainer.models.layers.selection import select
from paddletrainer.models.specs.decoder import ScoreSpec
from paddletrainer.models.unpadding import Tokens


@runs(ScoreSpec)
class Score(SpecLayer):
    def forward(self, hidden: paddle.Tensor, tokens: Tokens) -> paddle.Tensor:
        """Return [samples, labels] on every rank. The product is tiny, and 16 bits would make close scores equal."""
        pooled, dtype = select(hidden, tokens.on_device["pooled"], tokens, self.region), wide_dtype(hidden.dtype)
        return paddle.matmul(cast(pooled, dtype), cast(self.weight, dtype), transpose_y=True)
