"""Finds the loss, the logits and the labels, and counts the items that a loss averages over."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import paddle

from paddletrainer.backend.nested import leaves
from paddletrainer.data.loading.counting import count_rows
from paddletrainer.engine.loss_parts import report_loss_parts
from paddletrainer.errors import UserError
from paddletrainer.training.protocols import SupportsLossCount

_POSITION_LABELS = ["start_positions", "end_positions"]


def loss_of(outputs: Any) -> paddle.Tensor:
    """Return the entry "loss" of a dict, the first item of a sequence, or else the output itself."""
    if isinstance(outputs, Mapping):
        loss = outputs.get("loss")
        report_loss_parts(outputs.get("loss_parts", {}))
    else:
        loss = outputs[0] if isinstance(outputs, list | tuple) else outputs
    return loss if isinstance(loss, paddle.Tensor) else scalar_loss(loss)


def scalar_loss(loss: Any) -> paddle.Tensor:
    """Check that the loss is a scalar. A loss for each row could not be distinguished from a model's predictions."""
    if not isinstance(loss, paddle.Tensor) or math.prod(loss.shape) != 1:  # Paddle's `size` is much slower.
        found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, paddle.Tensor) else type(loss).__name__
        raise UserError(
            f"The loss must be one number, but it is {found}. Have the model return its mean loss first, "
            'or under the key "loss", or give the Trainer a criterion that takes the mean.'
        )
    return loss


def step_loss(result: Any) -> paddle.Tensor:
    """Return the result of `training_step` as a tensor. It is only logged, so it may be a plain number."""
    is_plain = isinstance(result, Real) or (isinstance(result, np.ndarray) and result.size == 1)
    return paddle.full([], np.asarray(result).item(), "float32") if is_plain else scalar_loss(result)


def loss_without_labels(outputs: Any) -> paddle.Tensor | None:
    """Return the entry "loss" or a leading scalar, from a model that needs no labels, such as an autoencoder."""
    if isinstance(outputs, Mapping):
        return None if outputs.get("loss") is None else loss_of(outputs)
    first = outputs[0] if isinstance(outputs, list | tuple) else outputs
    return first if isinstance(first, paddle.Tensor) and first.ndim == 0 else None


def logits_of(outputs: Any, ignore_keys: Sequence[str], loss: paddle.Tensor | None) -> Any:
    """Return all outputs but the loss. A single one is unwrapped."""
    if isinstance(outputs, Mapping):
        ignored = {*ignore_keys, "loss", "loss_parts"}
        rest = [value for key, value in outputs.items() if key not in ignored]
    else:
        rest = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
        if loss is not None and _starts_with_loss(rest, loss):
            del rest[0]
    rest = [value for value in rest if value is not None]
    if len(rest) == 1 and isinstance(rest[0], Mapping | list | tuple):  # the model's outputs, behind a criterion's loss
        return logits_of(rest[0], ignore_keys, loss=None)
    return rest[0] if len(rest) == 1 else tuple(rest) or None


def _starts_with_loss(outputs: Sequence[Any], loss: paddle.Tensor) -> bool:
    """Return whether a loss comes first. An overridden `compute_loss` may give the model's own, one per row, or none.

    The answer must not depend on sizes, or a batch of one row would be read in another way than the rest.
    """
    first = outputs[0] if outputs else None
    return first is loss or (isinstance(first, paddle.Tensor) and first.ndim <= (1 if outputs[1:] else 0))


def find_labels(inputs: Any, label_names: Sequence[str]) -> Any:
    """Return the labels of a batch, several as a tuple, or None unless it has them all."""
    if not isinstance(inputs, Mapping) or any(inputs.get(name) is None for name in label_names):
        return None
    labels = tuple(inputs[name] for name in label_names)
    return labels[0] if len(labels) == 1 else labels


def default_label_names(model: paddle.nn.Layer) -> list[str]:
    name = type(model).__name__
    return list(_POSITION_LABELS) if "UIE" in name or "QuestionAnswering" in name else ["labels"]


def take_labels(inputs: dict[str, Any], label_names: Sequence[str] | None) -> Any:
    """Remove from `inputs` what a criterion gets as its labels."""
    if "labels" in inputs:
        return inputs.pop("labels")
    for names in (_POSITION_LABELS, label_names):
        if names and all(name in inputs for name in names):
            return tuple(inputs.pop(name) for name in names)
    if "generator_labels" in inputs:
        return inputs["generator_labels"]
    raise UserError(f"The criterion needs labels, but the batch holds only {list(inputs)}. Name them in label_names.")


def count_labelled_tokens(inputs: Any, label_names: Sequence[str]) -> int | None:
    """Count the labels that are not negative, if they are integers with a sequence axis."""
    if not isinstance(inputs, Mapping):
        return None
    labels = next(leaves([inputs.get(name) for name in (*label_names, "labels")]), None)
    if labels is None or labels.ndim < 2:
        return None
    labels = np.asarray(labels)
    return int(np.count_nonzero(labels >= 0)) if labels.dtype.kind == "i" else None


def count_loss_items(
    inputs: Any, weighting: str, label_names: Sequence[str], counters: Sequence[SupportsLossCount]
) -> float:
    """Count what the batch's mean loss averages over. The `counters` are asked first."""
    if weighting == "batches":
        return 1
    if weighting == "auto":
        for counter in counters:
            if (count := counter.loss_count(inputs)) is not None:
                return float(count)
    tokens = None if weighting == "rows" else count_labelled_tokens(inputs, label_names)
    if tokens is None and weighting == "tokens":
        raise UserError(
            f'loss_weighting="tokens" needs integer labels with a sequence axis under {list(label_names)}. '
            'Set label_names, or use "rows".'
        )
    return count_rows(inputs) if tokens is None else tokens
