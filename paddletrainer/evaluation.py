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
    """Takes outputs to the host at once. With `by_batch`, `compute_metrics` may be called on a part of them."""

    def __init__(self, replicas: Group, compute_metrics: Callable[..., Any] | None, by_batch: bool) -> None:
        self.rows = 0
        # Rows past this are repeats, with which a user's sampler has evened out the ranks.
        self.limit: int | None = None
        # If not, each round's outputs are measured and dropped.
        self.keeps_outputs = True
        self._replicas, self._compute_metrics, self._by_batch = replicas, compute_metrics, by_batch
        self._losses = Means()
        self._rounds: list[EvalPrediction] = []
        self._rows_out = 0

    def add_losses(self, losses: Mapping[str, Any], weight: float) -> None:
        means = {name: float(np.mean(to_arrays(value))) for name, value in losses.items() if value is not None}
        self._losses.add(means, weight)

    def add_outputs(self, predictions: Any, labels: Any) -> None:
        """Take one round's outputs of all ranks."""
        if self._rounds and self._compute_metrics and not self.keeps_outputs:
            self._measure(self._rounds.pop(), is_last=False)  # held back until it was known not to be the last
        outputs = to_arrays(EvalPrediction(predictions, labels))
        if self.limit is not None:
            room = max(0, self.limit - self._rows_out)
            self._rows_out += find_batch_size(outputs) or 0
            outputs = map_leaves(lambda rows: rows[:room] if np.ndim(rows) else rows, outputs)
        self._rounds.append(outputs)

    def finish(self, prefix: str) -> EvalLoopOutput:
        """Collective. Every rank gets the same result."""
        outputs = join(self._rounds) or EvalPrediction(None, None)
        metrics = {
            name if name.startswith(f"{prefix}_") else f"{prefix}_{name}": _plain(value)
            for name, value in {**self._all_losses(), **(self._measure(outputs, is_last=True) or {})}.items()
        }
        predictions, labels = outputs if self.keeps_outputs or not self._compute_metrics else (None, None)
        return EvalLoopOutput(predictions, labels, metrics, min(self.rows, self.limit or self.rows))

    def _measure(self, outputs: EvalPrediction, is_last: bool) -> Any:
        if self._compute_metrics is None or outputs.predictions is None or outputs.label_ids is None:
            return None
        return self._compute_metrics(outputs, **({"compute_result": is_last} if self._by_batch else {}))

    def _all_losses(self) -> dict[str, float]:
        merged = Means()
        for means, weights in self._replicas.gather_objects((self._losses.result(), self._losses.weights)):
            for name, mean in means.items():
                merged.add({name: mean}, weights[name])
        return merged.result()


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic | np.ndarray | paddle.Tensor) and value.size == 1 else value
