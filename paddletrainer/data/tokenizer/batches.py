"""Pads token ids into batches, with the keywords of transformers."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from paddletrainer.backend.runtime import load_paddle
from paddletrainer.errors import UserError

_IGNORED = -100
_PADDINGS = {True: "longest", "longest": "longest", "max_length": "max_length", False: None, "do_not_pad": None}
_TRUNCATIONS = ("longest_first", "only_first", "only_second")


class BatchEncoding(dict[str, Any]):
    """A dict of the model's inputs, whose keys are attributes too."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The batch has no {name}. It has {', '.join(self)}.")
        return self[name]


def padding_strategy(padding: bool | str) -> str | None:
    """Return "longest", "max_length", or None for no padding."""
    if padding not in _PADDINGS:
        raise UserError(f'padding is {padding!r}. Use True, False, "longest" or "max_length".')
    return _PADDINGS[padding]


def truncation_strategy(truncation: bool | str | None) -> str | None:
    """Return the strategy by its name in `tokenizers`, or None for no truncation."""
    if truncation in (None, False, "do_not_truncate"):
        return None
    if truncation not in (True, *_TRUNCATIONS):
        raise UserError(f"truncation is {truncation!r}. Use True, False, or one of {', '.join(_TRUNCATIONS)}.")
    return _TRUNCATIONS[0] if truncation is True else str(truncation)


def checked_side(name: str, side: str) -> str:
    if side not in ("right", "left"):
        raise UserError(f'{name} is {side!r}. Use "right" or "left".')
    return side


def checked_count(name: str, count: int | None) -> int | None:
    if count is not None and (not isinstance(count, int | np.integer) or count < 1):
        raise UserError(f"{name} is {count!r}. Give a positive whole number, or None.")
    return count


def as_columns(rows: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> tuple[dict[str, list[Any]], bool]:
    """Return a list of all rows' values under each key, and whether `rows` was a single row."""
    if isinstance(rows, Mapping):
        columns = {key: as_lists(column) for key, column in rows.items()}
    else:
        keys = list(rows[0]) if len(rows) else ["input_ids"]
        if any(row.keys() != set(keys) for row in rows):
            raise UserError("The rows differ in their keys. Give every row the same keys.")
        columns = {key: [as_lists(row[key]) for row in rows] for key in keys}
    if "input_ids" not in columns:
        raise UserError(f"Padding needs input_ids, but the rows have {', '.join(columns) or 'nothing'}.")
    is_single = any(not isinstance(row, list) for row in columns["input_ids"][:1])
    return {key: [value] for key, value in columns.items()} if is_single else columns, is_single


def as_lists(value: Any) -> Any:
    """Turn arrays, tensors and tuples into lists, at every depth."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, list | tuple):
        return list(value) if all(type(each) is int for each in value) else [as_lists(each) for each in value]
    return value


def as_ids(row: Any) -> list[int]:
    """Return the ids to decode, of one row or of a single token."""
    row = as_lists(row)
    ids = list(row) if isinstance(row, Iterable) else [row]
    if ids and isinstance(ids[0], list):
        raise UserError("A row of ids has one axis, and this has more. Decode a batch of rows with batch_decode.")
    return [int(token) for token in ids if token != _IGNORED]


def pad_columns(columns: dict[str, list[Any]], fills: Mapping[str, int | None], length: int, side: str) -> None:
    """Pad the columns that have a fill value. A row that is longer than `length` stays as it is."""
    gaps = [max(length - len(row), 0) for row in columns["input_ids"]]
    if any(gaps) and fills["input_ids"] is None:
        raise UserError("The tokenizer has neither a pad token nor EOS, so it cannot pad. Set its pad_token.")
    for key in fills.keys() & columns.keys():
        pairs = zip(columns[key], ([fills[key]] * gap for gap in gaps), strict=True)
        columns[key] = [pad + row if side == "left" else row + pad for row, pad in pairs]


def as_batch(columns: Mapping[str, list[Any]], is_single: bool, return_tensors: str | None) -> BatchEncoding:
    """Return lists, or else arrays or tensors, in which a single row gets a batch axis."""
    if return_tensors is None:
        return BatchEncoding({key: rows[0] if is_single else rows for key, rows in columns.items()})
    if return_tensors not in ("np", "pd"):
        raise UserError(f'return_tensors is {return_tensors!r}. Use "pd" for Paddle\'s tensors, or "np" for arrays.')
    arrays = {key: _as_array(key, rows) for key, rows in columns.items()}
    convert = load_paddle().to_tensor if return_tensors == "pd" else np.asarray
    return BatchEncoding({key: convert(array) for key, array in arrays.items()})


def _as_array(key: str, rows: list[Any]) -> np.ndarray:
    try:
        array = np.array(rows)
    except ValueError:
        raise UserError(
            f"The rows of {key} differ in length, so they make no tensor. Set padding=True, or truncation=True if "
            "they exceed max_length. DataCollatorWithPadding pads labels too."
        ) from None
    return array if array.size else array.astype(np.int64)
