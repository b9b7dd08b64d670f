"""Rows of pairs, with the reference model's scores. In a row, each chosen sample is followed by its rejected one."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from paddletrainer.data.tuning.rows import MappedRows, pad_rows
from paddletrainer.errors import UserError
from paddletrainer.io import tensor_file
from paddletrainer.monitoring.messages import warn_once


class ScoredPairs:
    """Adds `reference` to each row: its samples' log-probabilities, padded, and NaN until the row is scored."""

    def __init__(self, rows: MappedRows, needs_reference: bool) -> None:
        self.rows, self.rows_per_epoch = rows, rows.rows_per_epoch
        self.scores = np.full((len(rows), rows.counts.most_samples), np.nan if needs_reference else 0, np.float32)
        self._needs_reference, self._reference = needs_reference, None

    def use_reference(self, identity: Any) -> None:
        """Forget the scores of any other reference."""
        if self._needs_reference and self._reference not in (None, identity):
            self.scores[:] = np.nan
        self._reference = identity

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        return {**self.rows[index], "reference": self.scores[index]}

    def unscored(self, indices: np.ndarray) -> np.ndarray:
        return indices[np.isnan(self.scores[indices, 0])]

    def load(self, file: Path) -> bool:
        """Load the stored scores if they are intact, and return whether they were."""
        if not file.is_file():
            return False
        with suppress(UserError, OSError, KeyError):
            stored = tensor_file.TensorFile(file)
            scores = stored["scores"]
            if scores.shape == self.scores.shape and stored.metadata["sha256"] == _checksum(file, scores):
                self.scores[:] = scores
                return True
        warn_once(f"The reference scores in {file} are damaged, so they are computed again.")
        return False

    def save(self, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        tensor_file.save(file, {"scores": self.scores}, {"sha256": _checksum(file, self.scores)})


def _checksum(file: Path, scores: np.ndarray) -> str:
    """Hash the scores with the file's name, which identifies their model and rows."""
    return hashlib.sha256(f"{file.name} {scores.dtype}".encode() + scores.tobytes()).hexdigest()


def pad_pairs(rows: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return {**pad_rows(rows), "reference": np.stack([row["reference"] for row in rows])}


def sample_starts(batch: Mapping[str, Any]) -> np.ndarray:
    return (np.asarray(batch["position_ids"]) == 0) & (np.asarray(batch["attention_mask"]) == 1)


def sample_slots(batch: Mapping[str, Any]) -> np.ndarray:
    """Mark the entries of the batch's `reference` that belong to a sample."""
    return np.arange(batch["reference"].shape[1]) < sample_starts(batch).sum(axis=1, keepdims=True)


def chosen_totals(rows: Mapping[str, Any]) -> np.ndarray:
    """Count the labelled tokens of the chosen answers in a row or a batch, and count those answers."""
    is_real = np.asarray(rows.get("attention_mask", True), bool)
    ordinals = np.cumsum((np.asarray(rows["position_ids"]) == 0) & is_real)
    is_chosen_label = (ordinals % 2 == 1) & (np.asarray(rows["labels"]).ravel() >= 0)
    return np.array([is_chosen_label.sum(), ordinals[-1] // 2])
