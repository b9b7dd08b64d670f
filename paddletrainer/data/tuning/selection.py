"""Chooses the rows of a split among those of its data sets."""

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from paddletrainer.data.records import Record, read_records
from paddletrainer.data.records.data_sets import DataSet
from paddletrainer.data.records.formats import format_of
from paddletrainer.data.records.memory import RowsInMemory
from paddletrainer.data.records.text import read_document
from paddletrainer.data.tuning.counts import Counts
from paddletrainer.errors import UserError


@dataclass(frozen=True)
class Selection:
    """`dev_share` divides the rows in two, of which `is_dev` picks one. `limit` then caps each data set."""

    data_sets: Sequence[DataSet]
    encoding: str = "utf-8"
    renames: Mapping[str, str] = field(default_factory=dict)
    dev_share: float = 0.0
    is_dev: bool = False
    limit: int | None = None
    #: Whether a .txt file is one row of text.
    reads_documents: bool = False

    def __str__(self) -> str:
        return ", ".join(map(str, self.files))

    @property
    def files(self) -> list[Path | RowsInMemory]:
        return [file for data_set in self.data_sets for file in data_set.files]

    def settings(self) -> list[Any]:
        """Return everything besides the files' content on which the rows and their report depend."""
        data_sets = [(each.name, list(map(str, each.files)), each.limit) for each in self.data_sets]
        return [data_sets, self.encoding, self.renames, self.dev_share, self.is_dev, self.limit, self.reads_documents]

    def records(self, columns: Collection[str], counts: Counts) -> Iterator[tuple[int, Record]]:
        """Yield each chosen row with the number of its data set. What is left out is noted in `counts`."""
        last_dev_rank = self._last_dev_rank(columns, counts) if self.dev_share else None
        for number, data_set in enumerate(self.data_sets):
            records = self._read(data_set, columns, counts)
            if last_dev_rank is not None:
                records = (each for each in records if (_rank(each, columns) <= last_dev_rank) == self.is_dev)
            for record in _first(records, self.limit, data_set, counts):
                yield number, record

    def _read(self, data_set: DataSet, columns: Collection[str], counts: Counts) -> Iterator[Record]:
        def records() -> Iterator[Record]:
            for file in data_set.files:
                if self.reads_documents and isinstance(file, Path) and format_of(file) == ".txt":
                    yield Record({"text": read_document(file, self.encoding)}, file, 1)
                else:
                    yield from read_records([file], columns, self.encoding, counts.warn_of_file, self.renames)

        return _first(records(), data_set.limit, data_set, counts)

    def _last_dev_rank(self, columns: Collection[str], counts: Counts) -> int:
        """The dev rows are those of the lowest ranks. Equal rows have equal ranks, so they are never divided."""
        records = (record for data_set in self.data_sets for record in self._read(data_set, columns, counts))
        ranks = np.sort(np.fromiter((_rank(record, columns) for record in records), np.int64))
        if not len(ranks):
            raise UserError(f"{self} has no rows to learn from.")
        last = int(ranks[max(round(self.dev_share * len(ranks)), 1) - 1])
        if (held_out := np.count_nonzero(ranks <= last)) == len(ranks):
            raise UserError(
                f"dev_share is {self.dev_share}, which leaves none of the {len(ranks):,} rows of {self} to train on. "
                "Equal rows count as one. Lower it, or add rows."
            )
        if not self.is_dev:
            counts.note(f"dev_share takes {held_out:,} of the {len(ranks):,} training rows as the dev split.")
        return last


def _rank(record: Record, columns: Collection[str]) -> int:
    """Return a number that looks random, and follows from the fields that are trained. An id does not count."""
    known = {name: value for name, value in record.fields.items() if name in columns and value != ""}
    content = json.dumps(known or record.fields, sort_keys=True, default=repr).encode()
    return int.from_bytes(hashlib.sha256(content).digest()[:7], "big")


def _first(records: Iterator[Record], limit: int | None, data_set: DataSet, counts: Counts) -> Iterator[Record]:
    yield from islice(records, limit)
    if limit is not None and (rest := next(records, None)):
        counts.note(f"{data_set.name} is capped at {limit:,} rows. Those from {rest.place} on are left out.")
