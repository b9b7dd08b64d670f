"""Rows that are already tokenized, with labels in either convention."""

import reprlib
from collections.abc import Mapping
from pathlib import Path

from paddletrainer.data.conversations import Remarks, RowReader, has
from paddletrainer.data.records import Record, read_records
from paddletrainer.data.records.memory import RowsInMemory
from paddletrainer.data.tuning.example import IGNORED, Sample

COLUMNS = ("input_ids", "labels", "attention_mask", "position_ids")


def read_tokens(record: Record, vocabulary_size: int | None = None) -> Sample:
    """Return the ids and labels as written, less the padding that an `attention_mask` marks."""
    input_ids = _integers(record, "input_ids")
    labels = _integers(record, "labels", len(input_ids))
    if has(record, "attention_mask"):
        mask = _integers(record, "attention_mask", len(input_ids))
        input_ids, labels = ([t for t, real in zip(row, mask, strict=True) if real] for row in (input_ids, labels))
    elif has(record, "position_ids") and _integers(record, "position_ids") != list(range(len(input_ids))):
        raise record.error("'position_ids' must count up from 0. Give one sample a row: zero_padding packs them.")
    for name, tokens in (("input_ids", input_ids), ("labels", [label for label in labels if label != IGNORED])):
        if vocabulary_size and tokens and not 0 <= min(tokens) <= max(tokens) < vocabulary_size:
            wrong = min(tokens) if min(tokens) < 0 else max(tokens)
            raise record.error(
                f"{name!r} holds {wrong}, but the model's ids go from 0 to {vocabulary_size - 1}, "
                f"and the label to ignore is {IGNORED}. Tokenize with this model's tokenizer."
            )
    return Sample(input_ids, labels)


def remarks(record: Record) -> Remarks:
    """Name the fields beside the tokens. A mask among them, such as TRL's `completion_mask`, has no effect."""
    row = RowReader(record)
    for name in filter(row.has, COLUMNS):
        row.value(name)
    return row.remarks()


def is_unshifted(row: Sample) -> bool | None:
    """Return whether the labels repeat the ids in place, as in Hugging Face, or None if both conventions fit."""

    def labels_are(tokens: list[int]) -> bool:
        return all(label in (IGNORED, token) for label, token in zip(row.labels, tokens, strict=False))

    if not labels_are(row.input_ids):
        return False
    return None if labels_are(row.input_ids[1:]) else True


def is_file_unshifted(file: Path | RowsInMemory, encoding: str, renames: Mapping[str, str] | None) -> bool:
    """Return the convention of the file's first row that shows one.

    If none does, every label in the file repeats its own id, which shifted labels do only by chance.
    """
    records = read_records([file], COLUMNS, encoding, renames=renames)
    verdicts = (is_unshifted(read_tokens(record)) for record in records if has(record, "input_ids"))
    return next((verdict for verdict in verdicts if verdict is not None), True)


def _integers(record: Record, name: str, length: int | None = None) -> list[int]:
    items = record.items(name)
    if wrong := [item for item in items if type(item) is not int]:
        raise record.error(f"{name!r} must hold whole numbers, but holds {reprlib.repr(wrong[0])}.")
    if length is not None and len(items) != length:
        raise record.error(f"{name!r} has {len(items)} items and 'input_ids' has {length}. They must be equally long.")
    return items
