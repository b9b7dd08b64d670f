"""The default collators, and the removal of columns that the model does not take."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import paddle
from paddle.io.dataloader.collate import default_collate_fn

from paddletrainer.backend.nested import PADDING, to_tensors
from paddletrainer.errors import UserError

_LABEL_KEYS = ("label", "label_ids")


def default_data_collator(rows: Sequence[Any]) -> Any:
    """Stack each key. `label` and `label_ids` become `labels`; text and None are dropped."""
    if not isinstance(rows[0], Mapping):
        if not hasattr(rows[0], "__dict__"):
            return to_tensors(default_collate_fn(rows))
        rows = [vars(row) for row in rows]
    batch = {}
    for key, first in rows[0].items():
        if first is None or isinstance(first, str):
            continue
        stacked = _stack(key, rows)
        if stacked.dtype.kind in "US":
            continue
        is_label = key in _LABEL_KEYS
        has_own_type = isinstance(first, np.ndarray | np.generic | paddle.Tensor) and not is_label
        if stacked.dtype == np.float64 and not has_own_type and paddle.get_default_dtype() != "float64":
            stacked = stacked.astype(np.float32)
        if is_label and stacked.dtype.kind in "biu":
            stacked = stacked.astype(np.int64)
        batch["labels" if is_label else key] = stacked
    return to_tensors(batch)


def _stack(key: str, rows: Sequence[Mapping[str, Any]]) -> np.ndarray:
    try:
        return np.array([np.asarray(row[key]) for row in rows])
    except KeyError:
        raise UserError(f'Some rows have "{key}" and others do not. Give every row the same keys.') from None
    except ValueError:
        raise UserError(
            f'The rows differ in the shape of "{key}". Give the Trainer a tokenizer or a data_collator that pads them.'
        ) from None


@dataclass
class DataCollatorWithPadding:
    """Pads to the longest row: tokens as the tokenizer does, and a label for each token with -100.

    The keywords are those of the tokenizer's `pad`.
    """

    tokenizer: Any
    _: KW_ONLY
    padding: bool | str = True
    max_length: int | None = None
    pad_to_multiple_of: int | None = None

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> Any:
        if not isinstance(rows[0], Mapping) or "input_ids" not in rows[0]:
            return default_data_collator(rows)
        lengths = [len(row["input_ids"]) for row in rows]
        fills = self._fills(rows, lengths)
        padded = [dict(row) for row in rows]
        # Without a pad token, a real tokenizer refuses, and its EOS serves here.
        lacks_pad_token = "input_ids" in fills and getattr(self.tokenizer, "pad_token_id", None) is None
        if hasattr(self.tokenizer, "pad") and not lacks_pad_token:
            self._let_tokenizer_pad(padded)
        elif self._pad_keywords not in ({"padding": True}, {"padding": "longest"}):
            raise UserError(f"{self._pad_keywords} needs a tokenizer with a pad method and a pad_token.")
        elif "input_ids" not in fills and len(set(lengths)) > 1:
            raise UserError("The rows differ in length, but the tokenizer has no pad token. Set its pad_token.")
        elif "attention_mask" in getattr(self.tokenizer, "model_input_names", ["attention_mask"]):
            for row, length in zip(padded, lengths, strict=True):
                row.setdefault("attention_mask", self._pad([1] * length, max(lengths) - length, 0))
        longest = max(len(row["input_ids"]) for row in padded)
        for key, fill in fills.items():
            for row in padded:
                row[key] = self._pad(row[key], longest - len(row[key]), fill)
        return default_data_collator(padded)

    @property
    def _pad_keywords(self) -> dict[str, Any]:
        names = ("padding", "max_length", "pad_to_multiple_of")
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def _let_tokenizer_pad(self, rows: list[dict[str, Any]]) -> None:
        """Call the tokenizer's `pad`, which handles masks with several axes. It needs lists, and skips labels."""
        keys = [key for key, value in rows[0].items() if np.ndim(value) and key not in ("labels", *_LABEL_KEYS)]
        inputs = [
            {key: row[key] if np.ndim(row[key]) > 1 else np.asarray(row[key]).tolist() for key in keys} for row in rows
        ]
        for key, column in self.tokenizer.pad(inputs, **self._pad_keywords).items():
            for row, value in zip(rows, column, strict=True):
                row[key] = np.asarray(value, row[key].dtype) if isinstance(row.get(key), np.ndarray) else value

    def _fills(self, rows: Sequence[Mapping[str, Any]], lengths: list[int]) -> dict[str, int]:
        """Return the padding value for each key that has one entry per token."""
        known = {"token_type_ids": getattr(self.tokenizer, "pad_token_type_id", 0), "special_tokens_mask": 1}
        known |= dict.fromkeys(("labels", *_LABEL_KEYS), PADDING)
        fills = {
            key: known.get(key, 0)
            for key in rows[0]
            if all(np.shape(row.get(key, 0))[:1] == (length,) for row, length in zip(rows, lengths, strict=True))
        }
        del fills["input_ids"]
        ids = (getattr(self.tokenizer, name, None) for name in ("pad_token_id", "eos_token_id"))
        pad_id = next((each for each in ids if each is not None), None)
        return fills if pad_id is None else fills | {"input_ids": pad_id}

    def _pad(self, values: Any, missing: int, fill: int) -> Any:
        if not missing:
            return values
        array = np.asarray(values)
        on_left = getattr(self.tokenizer, "padding_side", "right") == "left"
        widths = [(missing, 0) if on_left else (0, missing), *[(0, 0)] * (array.ndim - 1)]
        padded = np.pad(array, widths, constant_values=fill)
        return padded.tolist() if isinstance(values, list) else padded


def default_collator(tokenizer: Any) -> Callable[[Any], Any]:
    return default_data_collator if tokenizer is None else DataCollatorWithPadding(tokenizer)


def without_unused_columns(dataset: Any, model: paddle.nn.Layer, label_names: Sequence[str]) -> Any:
    """Drop the columns of a Hugging Face data set that are neither arguments of `forward` nor labels."""
    table: Any = getattr(sys.modules.get("datasets"), "Dataset", ())
    if not isinstance(dataset, table):
        return dataset
    parameters = inspect.signature(model.forward).parameters
    wanted = {*parameters, *label_names, "label", "label_ids", "labels", "start_positions", "end_positions"}
    unused = [column for column in dataset.column_names if column not in wanted]
    if len(unused) == len(dataset.column_names) or parameters.keys() <= {"args", "kwargs"}:
        return dataset  # raw rows for a collator or a transform, or a wrapper that names no inputs
    return dataset.remove_columns(unused)
