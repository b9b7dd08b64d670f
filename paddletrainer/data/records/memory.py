"""Rows that a program holds. They are read as the JSON Lines file that could be written from them."""

import datetime
import hashlib
import json
import math
import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sized
from functools import cached_property
from typing import Any

from paddletrainer.data.records.json_rows import parse_json
from paddletrainer.data.records.record import Record, Warn, field_name
from paddletrainer.data.records.text import MAX_ROW_CHARACTERS
from paddletrainer.errors import UserError

_ARROW_BATCH = 256


class RowsInMemory:
    """A list of dicts, a `datasets.Dataset`, a `DataFrame`, or any other iterable of rows. Messages call it `name`."""

    def __init__(self, rows: Any, name: str) -> None:
        self.name = name
        if isinstance(rows, Mapping):
            raise UserError(
                f"{name} is a mapping with the keys {reprlib.repr(list(rows))}, but it must be a list of rows. "
                "If it holds several splits, give one of them."
            )
        if hasattr(rows, "itertuples"):  # A DataFrame iterates over the names of its columns.
            rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
        if not isinstance(rows, Iterable) and not hasattr(rows, "__getitem__"):
            raise UserError(f"{name} is {reprlib.repr(rows)}, but it must be a list of rows.")
        self._is_arrow = hasattr(rows, "features") and getattr(rows, "format", {}).get("type", "custom") != "custom"
        # The rows are read several times. An iterator allows that only once, and a transform may be random.
        self._rows: Any = rows if self._is_arrow else _as_list(rows)

    def __str__(self) -> str:
        return self.name

    @cached_property
    def checksum(self) -> str:
        digest, warnings = hashlib.sha256(), list[str]()
        for record in self.read((), warnings.append):
            digest.update(json.dumps([record.fields, sorted(record.nulls)]).encode())
        return digest.hexdigest()

    def read(self, columns: Collection[str], warn: Warn) -> Iterator[Record]:
        for index, row in enumerate(self._arrow_rows(columns, warn) if self._is_arrow else self._rows):
            with Record({}, self, index).naming_errors():
                fields = _as_json(row)
            yield Record.of(fields.items(), columns, self, index)

    def _arrow_rows(self, columns: Collection[str], warn: Warn) -> Iterator[dict[str, Any]]:
        """Undo what Arrow does to nested rows, as for a Parquet file."""
        from paddletrainer.data.records.arrow_values import JsonValues  # It imports pyarrow, which is optional.

        def batches(names: list[str] | None = None) -> Iterator[Any]:
            tables = self._rows.with_format("arrow", columns=names).iter(_ARROW_BATCH)
            return (batch for table in tables for batch in table.to_batches())

        values = JsonValues(self._rows.features.arrow_schema, batches)
        for index, row in enumerate(row for batch in batches() for row in batch.to_pylist()):
            with Record({}, self, index).naming_errors():
                fields = values.restore(row)
            for place, warning in values.take_warnings():
                if field_name(place[0]) in columns:
                    warn(
                        f"{self.name}: {place[0]!r} {warning.replace('Parquet', 'Arrow')} "
                        "To keep the rows exactly, give a list of dicts."
                    )
            yield fields


def _as_list(rows: Any) -> list[Any]:
    if isinstance(rows, Sized) and not isinstance(rows, Iterable):  # Such a data set need not raise IndexError.
        return [rows[index] for index in range(len(rows))]  # type: ignore[index]
    return list(rows)


def _as_json(row: Any) -> dict[str, Any]:
    """Return a copy of the row that has only JSON's types, and has passed the checks of a file's row."""
    if not isinstance(row, Mapping):
        raise UserError(f"a row must be a dict, but is {reprlib.repr(row)}.")
    # Data frames write a missing value as NaN.
    fields = {name: None if isinstance(value, float) and math.isnan(value) else value for name, value in row.items()}
    try:
        text = json.dumps(fields, ensure_ascii=False, default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(f"the row cannot be written as JSON: {error}.") from None
    if len(text) > MAX_ROW_CHARACTERS:
        raise UserError(f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Split it.")
    return parse_json(text)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, datetime.date):
        return value.isoformat()
    raise TypeError(f"it holds a value of the type {type(value).__name__}. Convert that value, or remove its field")
