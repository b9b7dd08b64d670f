"""The labels of a classifier's batch: their checks, which run on the host, and the loss that they ask for."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F

from paddletrainer.backend.tensors import upload
from paddletrainer.errors import UserError
from paddletrainer.models.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, Labels

IGNORED = -100


@dataclass(frozen=True)
class SampleTargets:
    """`values` has a class for each sample, or a row with a number for each label."""

    problem_type: str
    values: np.ndarray

    @property
    def is_counted(self) -> np.ndarray:
        """Mark the samples that are in the loss."""
        return self.values != IGNORED if self.problem_type == SINGLE_LABEL else np.ones(len(self.values), bool)

    def losses(self, logits: paddle.Tensor) -> paddle.Tensor:
        """Return the loss of each sample. That of a sample which is not counted means nothing."""
        if self.problem_type == SINGLE_LABEL:
            return F.cross_entropy(logits, upload([self.values.clip(min=0)])[0], reduction="none").flatten()
        (wanted,) = upload([self.values.astype(str(logits.dtype).removeprefix("paddle."))])
        if self.problem_type == REGRESSION:
            return (logits - wanted).square().mean(axis=1)
        return (F.softplus(logits) - logits * wanted).mean(axis=1)  # This is the binary cross entropy.


def read_targets(given: Any, labels: Labels) -> SampleTargets:
    values = _numbers(given)
    if values.ndim == 0 or (values.ndim == 2 and values.shape[1] == 1):
        values = values.reshape(-1)
    is_table = values.ndim == 2 and values.shape[1] == labels.count
    problem_type = labels.problem_type or (
        REGRESSION if labels.count == 1 else MULTI_LABEL if is_table else SINGLE_LABEL
    )
    if problem_type == SINGLE_LABEL:
        return SampleTargets(problem_type, _classes(values, labels.count))
    if not is_table and (values.ndim, labels.count) != (1, 1):
        raise UserError(
            f"labels has the shape {list(values.shape)}, but {problem_type} with num_labels={labels.count} needs "
            f"[samples, {labels.count}]: a number for each label."
        )
    if problem_type == MULTI_LABEL and (outside := values[(values < 0) | (values > 1)]).size:
        raise UserError(
            f"labels holds {outside[0]}, but {problem_type} needs 1 for each label that applies and 0 for the others. "
            f'To predict other numbers, set problem_type="{REGRESSION}".'
        )
    return SampleTargets(problem_type, values.reshape(-1, labels.count))


def _numbers(given: Any) -> np.ndarray:
    if isinstance(given, paddle.Tensor) and given.dtype == paddle.bfloat16:
        given = given.astype("float32")
    values = np.array(None)
    with suppress(ValueError):  # NumPy refuses rows of different lengths.
        values = np.asarray(given)
    if values.dtype.kind not in "biuf":
        raise UserError("labels must hold numbers, equally many for each sample. config.label2id maps names to ids.")
    if (wrong := values[~np.isfinite(values)]).size:
        raise UserError(f"labels holds {wrong[0]}. Remove the rows that have no label.")
    return values


def _classes(values: np.ndarray, count: int) -> np.ndarray:
    if values.ndim != 1:
        raise UserError(
            f"labels has the shape {list(values.shape)}, but a classifier takes one class for each sample, in one flat "
            f'list. For several labels at once, give [samples, {count}] with problem_type="{MULTI_LABEL}".'
        )
    if (fractions := values[values != values.astype(np.int64)]).size:
        raise UserError(f"labels holds {fractions[0]}, which is no class. To predict a number, set num_labels=1.")
    classes = values.astype(np.int64)
    if (wrong := classes[(classes != IGNORED) & ((classes < 0) | (classes >= count))]).size:
        raise UserError(
            f"labels holds {wrong[0]}, but the classes run from 0 to {count - 1}, since num_labels is {count}. "
            f"Set num_labels, or number the classes from 0. A sample with the label {IGNORED} is left out of the loss."
        )
    return classes
