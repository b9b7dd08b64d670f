"""What an evaluation gathers: losses from every rank, and outputs for the metrics."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import paddle

from paddletrainer.distributed.group import Group
from paddletrainer.nested import find_batch_size, join, map_leaves, pad_to, to_arrays, to_tensors
from paddletrainer.state import EvalLoopOutput, EvalPrediction, Means

__all__ = ["Evaluation", "gather_rows", "pad_across"]


def gather_rows(tensors: Any, replicas: Group) -> Any:
    """The rows of all data ranks, in their order. A rank without any passes None."""
    if replicas.size == 1:
        return tensors
    return to_tensors(join([rows for rows in replicas.gather_objects(to_arrays(tensors)) if rows is not None]))


def pad_across(tensors: Any, replicas: Group, padding: int) -> Any:
    """Pad each tensor to the largest shape that it has on any data rank, except along the first axis."""

    def pad(tensor: Any) -> Any:
        if not isinstance(tensor, paddle.Tensor) or replicas.size == 1:
            return tensor
        shape = replicas.gather_numbers(tensor.shape[1:]).max(axis=0).astype(int)
        return paddle.to_tensor(pad_to(to_arrays(tensor), shape, padding), tensor.dtype)

    return map_leaves(pad, tensors)


class Evaluation:
    """Outputs go to the host at once. With `by_batch` they go to `compute_metrics` and are not kept."""

    def __init__(self, replicas: Group, compute_metrics: Callable[..., Any] | None, by_batch: bool, limit: int | None):
        """Rows past `limit` are repeats, with which a user's sampler has evened out the ranks."""
        self.rows = 0
        self._replicas, self._compute_metrics, self._limit = replicas, compute_metrics, limit
        self._by_batch = by_batch and compute_metrics is not None
        self._losses = Means()
        self._predictions: list[Any] = []
        self._labels: list[Any] = []
        self._rows_out = 0

    def add_losses(self, losses: Mapping[str, Any], weight: float) -> None:
        means = {name: float(np.mean(to_arrays(value))) for name, value in losses.items() if value is not None}
        self._losses.add(means, weight)

    def add_outputs(self, predictions: Any, labels: Any) -> None:
        """Take one round's outputs of all ranks."""
        if predictions is None and labels is None:
            return
        if self._by_batch and (self._predictions or self._labels):  # held back until it was known not to be the last
            self._measure(compute_result=False)
        predictions, labels = to_arrays((predictions, labels))
        if self._limit is not None:
            room = max(0, self._limit - self._rows_out)
            self._rows_out += find_batch_size((predictions, labels)) or 0
            predictions, labels = map_leaves(lambda rows: rows[:room] if np.ndim(rows) else rows, (predictions, labels))
        for kept, batch in ((self._predictions, predictions), (self._labels, labels)):
            if batch is not None:
                kept.append(batch)

    def finish(self, prefix: str) -> EvalLoopOutput:
        """Collective. Every rank gets the same result."""
        predictions = labels = None
        if self._by_batch:
            metrics = self._measure(compute_result=True) if self._predictions else {}
        else:
            predictions, labels = self._take()
            can_measure = self._compute_metrics is not None and predictions is not None and labels is not None
            metrics = self._compute_metrics(EvalPrediction(predictions, labels)) if can_measure else {}  # type: ignore[misc]
        named = {
            name if name.startswith(f"{prefix}_") else f"{prefix}_{name}": _plain(value)
            for name, value in {**self._all_losses(), **metrics}.items()
        }
        return EvalLoopOutput(predictions, labels, named, min(self.rows, self._limit or self.rows))

    def _take(self) -> EvalPrediction:
        taken = EvalPrediction(join(self._predictions), join(self._labels))
        self._predictions, self._labels = [], []
        return taken

    def _measure(self, compute_result: bool) -> Any:
        assert self._compute_metrics is not None
        return self._compute_metrics(self._take(), compute_result=compute_result)

    def _all_losses(self) -> dict[str, float]:
        merged = Means()
        for means, weights in self._replicas.gather_objects((self._losses.result(), self._losses.weights)):
            for name, mean in means.items():
                merged.add({name: mean}, weights[name])
        return merged.result()


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic | np.ndarray | paddle.Tensor) and value.size == 1 else value
