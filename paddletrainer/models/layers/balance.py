"""What the routers chose in one pass, and the balance loss that follows from it.

A sample's loss is `experts * sum(f * p)`. For each expert, f is how often it is among a token's `top_k` best scores
and p is its mean probability, both over all of the sample's tokens. By default they are also taken over all layers, so
the gradient in one layer depends on the scores in all others. The sums are therefore made outside autograd, and join
the graph at the end of each pipeline stage. Their gradient is then known before the backward pass reaches any router,
whether or not that is recomputed.
"""

import functools
from typing import Any

import numpy as np
import paddle

from paddletrainer.backend import tensors
from paddletrainer.models.kernels.precision import cast
from paddletrainer.models.layers.expert_dispatch import Routes
from paddletrainer.models.layers.region import Region
from paddletrainer.models.specs.experts import RouterSpec
from paddletrainer.models.unpadding import Tokens
from paddletrainer.parallel.context import sum_over_context
from paddletrainer.parallel.tensor import sum_over_group


class RoutingRecord:
    """The routes of each mixture of experts in one stage, by its path. This record adds no loss."""

    def __init__(self) -> None:
        self.routes: dict[str, Routes] = {}

    def add(self, path: str, routes: Routes, scores: paddle.Tensor) -> None:
        self.routes[path] = routes

    def balanced(self, path: str, weights: paddle.Tensor, scores: paddle.Tensor) -> paddle.Tensor:
        """Return the router's weights. In the backward pass, they give the scores the gradient of the balance loss."""
        return weights

    def loads(self, is_counted: np.ndarray, experts: int) -> dict[str, np.ndarray]:
        """Return for each layer how many of this rank's counted tokens chose each expert."""
        choices = {path: routes.choices[is_counted].ravel() for path, routes in self.routes.items()}
        return {path: np.bincount(chosen, minlength=experts) for path, chosen in choices.items()}


class BalanceRecord(RoutingRecord):
    """Also adds up each sample's best experts and probabilities. A further row takes the uncounted tokens.

    The rows form one table for all `layers`, or one table for each if the router balances them separately.
    """

    def __init__(self, router: RouterSpec, owners: np.ndarray, samples: int, layers: list[str], region: Region) -> None:
        super().__init__()
        self._router, self._region, self._owners = router, region, owners
        self._tables = len(layers) if router.balances_each_layer else 1
        self._first_rows = {path: index % self._tables * (samples + 1) for index, path in enumerate(layers)}
        shape = [self._tables * (samples + 1), router.outputs]
        # A sum in 64 bits hardly depends on the order in which an accelerator adds.
        self._counts, self._probabilities = paddle.zeros(shape, "float64"), paddle.zeros(shape, "float64")
        self._gradient: paddle.Tensor | None = None

    def add(self, path: str, routes: Routes, scores: paddle.Tensor) -> None:
        super().add(path, routes, scores)
        rows, scores, experts = self._rows(path), scores.detach(), self._router.outputs
        # These are not always the routes: as in transformers, correction biases and groups have no part in the loss.
        best = scores.topk(self._router.top_k)[1].clip(0, experts - 1)
        cells = (rows.unsqueeze(1) * experts + best).flatten()
        counts = self._counts.flatten().index_add(cells, 0, paddle.ones(cells.shape, "float64"))
        self._counts = counts.reshape(self._counts.shape)
        self._probabilities = self._probabilities.index_add(rows, 0, self._as_probabilities(scores).astype("float64"))

    def balanced(self, path: str, weights: paddle.Tensor, scores: paddle.Tensor) -> paddle.Tensor:
        return weights if scores.stop_gradient else _Inject.apply(weights, self._as_probabilities(scores), self, path)

    def join(self, hidden: paddle.Tensor, earlier: paddle.Tensor | None) -> tuple[paddle.Tensor, paddle.Tensor]:
        """Return a stage's output, and the sums of all stages so far: the counts above the probabilities."""
        sums = paddle.stack([self._counts, self._probabilities])
        if not hidden.stop_gradient:
            hidden, sums = _Join.apply(hidden, sums, self)
        return hidden, sums if earlier is None else sums + earlier

    def sample_losses(self, sums: paddle.Tensor) -> paddle.Tensor:
        """Return each sample's balance loss from the sums of the last stage. It is `top_k` if the load is even."""
        sums = sum_over_context(sum_over_group(sums.clone(), self._region.group), self._region.context)
        counts, probabilities = sums[0].detach(), sums[1]
        # This is the sample's tokens times the table's layers. A sample without labels may have been left out.
        visits = (counts.sum(axis=1) / self._router.top_k).clip(min=1)
        losses = self._router.outputs * (counts * probabilities).sum(axis=1) / (visits * visits)
        return losses.reshape([self._tables, -1]).mean(axis=0)[:-1]

    def note_gradient(self, gradient: paddle.Tensor) -> None:
        self._gradient = gradient[1].contiguous()

    def token_gradients(self, path: str, dtype: paddle.dtype) -> paddle.Tensor:
        if self._gradient is None:  # The caller's loss uses nothing but the hidden states of earlier layers.
            return paddle.zeros([len(self._owners), self._router.outputs], dtype)
        return paddle.gather(cast(self._gradient, dtype), self._rows(path))

    def _rows(self, path: str) -> paddle.Tensor:
        return self._owners_on_device + self._first_rows[path]

    @functools.cached_property
    def _owners_on_device(self) -> paddle.Tensor:
        return tensors.upload([self._owners])[0]

    def _as_probabilities(self, scores: paddle.Tensor) -> paddle.Tensor:
        if self._router.scores == "softmax":
            return scores
        return scores / scores.sum(axis=1, keepdim=True).clip(min=self._router.smallest_sum)


def counted_owners(tokens: Tokens, region: Region, skips_tails: bool) -> np.ndarray:
    """Return the sample of each token that this rank routes, or `sample_count` for a token that does not count.

    Filler tokens never count. In a batch with labels, nor does a sample without any, because a micro-batch of such
    samples is never run. With `skips_tails`, nor do the tokens after a sample's last label.
    """
    owners = np.append(tokens.owners, np.full(len(tokens.ids) - len(tokens.owners), tokens.sample_count))
    labelled = np.flatnonzero(tokens.labels >= 0)
    if skips_tails or len(labelled):
        last_labels = np.full(tokens.sample_count + 1, -1)
        np.maximum.at(last_labels, owners[labelled], labelled)
        is_left_out = np.arange(len(owners)) > last_labels[owners] if skips_tails else last_labels[owners] < 0
        owners[is_left_out] = tokens.sample_count
    return np.split(owners[tokens.own], region.group.size)[region.group.rank]


class _Join(paddle.autograd.PyLayer):
    @staticmethod
    def forward(
        ctx: Any, hidden: paddle.Tensor, sums: paddle.Tensor, record: BalanceRecord
    ) -> tuple[paddle.Tensor, paddle.Tensor]:
        ctx.record = record
        return tensors.alias(hidden), sums.clone()

    @staticmethod
    def backward(ctx: Any, for_hidden: paddle.Tensor, for_sums: paddle.Tensor) -> tuple[paddle.Tensor, None]:
        ctx.record.note_gradient(for_sums)
        return for_hidden, None


class _Inject(paddle.autograd.PyLayer):
    @staticmethod
    def forward(
        ctx: Any, weights: paddle.Tensor, probabilities: paddle.Tensor, record: BalanceRecord, path: str
    ) -> paddle.Tensor:
        ctx.record, ctx.path = record, path
        return tensors.alias(weights)

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
        return gradient, ctx.record.token_gradients(ctx.path, gradient.dtype)
