"""Checks the batches of a script's own `data_collator`, which may have been written for another library."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from paddletrainer.errors import UserError


@dataclass
class CheckedCollator:
    """Refuses the two kinds of batch on which the model would train without an error, and learn something else."""

    collate: Callable[[Any], Any]

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> Any:
        is_packed = any(np.equal(row.get("position_ids", ()), 0).sum() > 1 for row in rows)
        were_copies = all(map(_labels_are_inputs, rows))  # The collator may change the rows in place.
        batch = self.collate(rows)
        if not isinstance(batch, Mapping):
            return batch
        if is_packed and "position_ids" not in batch:
            raise UserError(
                "data_collator has left out position_ids, which keep the samples of a packed row apart. "
                "Pad them with 0 and return them too, or remove data_collator."
            )
        if _labels_are_inputs(batch) and not were_copies:
            raise UserError(
                "data_collator has made labels that equal input_ids, so the model would learn to repeat its input. "
                "The rows bring their labels, already shifted. Pad those with -100, or remove data_collator."
            )
        return batch


def _labels_are_inputs(batch: Mapping[str, Any]) -> bool:
    ids, labels = (np.asarray(batch.get(name, ())) for name in ("input_ids", "labels"))
    if ids.shape != labels.shape:
        return False
    is_label = labels >= 0
    return bool(is_label.any() and (labels == ids)[is_label].all())
