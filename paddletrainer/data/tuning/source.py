"""Turns the rows of a split into examples."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import closing
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from paddletrainer.data.records import Record
from paddletrainer.data.records.memory import RowsInMemory
from paddletrainer.data.records.record import field_name
from paddletrainer.data.tuning.counts import Counts
from paddletrainer.data.tuning.example import Dropped, Encoder, Example
from paddletrainer.data.tuning.mixing import RowMixture
from paddletrainer.data.tuning.packing import Packing
from paddletrainer.data.tuning.parallel import map_rows
from paddletrainer.data.tuning.rows import file_checksum
from paddletrainer.data.tuning.selection import Selection
from paddletrainer.errors import UserError

_MOST_PROBLEMS = 10


class _Encoded(NamedTuple):
    data_set: int
    place: str
    result: Example | Dropped | UserError
    renamed: frozenset[str]


@dataclass(frozen=True)
class Source:
    """The rows of a split, and everything that decides which tokens they produce. `workers` decides nothing."""

    selection: Selection
    encoder: Encoder
    packing: Packing
    vocabulary_size: int
    mixture: RowMixture | None = None
    workers: int = 1

    @property
    def names(self) -> list[str]:
        return [data_set.name for data_set in self.selection.data_sets]

    def key(self) -> str:
        """Return a digest of the files, the tokenizer, the settings and the code, so that no entry is ever stale."""
        code = sorted(Path(__file__).parent.parent.rglob("*.py"))
        tokenizer, mixture = self.encoder.tokenizer, self.mixture and astuple(self.mixture)
        settings = [self.selection.settings(), self.encoder.settings(), astuple(self.packing), mixture]
        digests = list(map(_digest, [*code, *self.selection.files]))
        everything = [digests, tokenizer and tokenizer.fingerprint(), settings, self.vocabulary_size]
        return hashlib.sha256(json.dumps(everything).encode()).hexdigest()[:32]

    def records(self) -> Iterator[Record]:
        """Yield the rows before they are tokenized, each of them once."""
        return (record for _, record in self.selection.records(self.encoder.columns, Counts()))

    def examples(self, counts: Counts) -> Iterator[Example]:
        """Yield each row's example once. Read on past a bad row, so that one run shows the first few."""
        problems: dict[str, str] = {}
        counts.read_by_data_set, counts.kept_by_data_set = [0] * len(self.names), [0] * len(self.names)
        renamed: set[str] = set()
        rows = self.selection.records(self.encoder.columns, counts)
        try:
            with closing(map_rows(self._try, rows, self.selection.files, self.workers)) as encoded:
                for row in tqdm(encoded, "tokenizing", unit=" rows", delay=2, leave=False, disable=None):
                    renamed |= row.renamed
                    if isinstance(row.result, UserError):
                        problems[row.place] = str(row.result)
                        if len(problems) == _MOST_PROBLEMS:
                            break
                        continue
                    counts.add(row.data_set, row.place, row.result, self.encoder.tokenizer)
                    if isinstance(row.result, Example):
                        yield row.result
        except UserError as error:
            problems[""] = str(error)
        self._finish(counts, problems, renamed)

    def _finish(self, counts: Counts, problems: dict[str, str], renamed: set[str]) -> None:
        missing = [
            f"rename_columns renames {old!r} to {new!r}, but no row has {old!r}."
            for old, new in self.selection.renames.items()
            if field_name(old) not in renamed and problems.keys() != {""}
        ]
        # The same problem in many rows is reported once, for the first of them.
        distinct = {text.removeprefix(place): text for place, text in reversed(problems.items())}
        if distinct:
            raise UserError("\n".join([*(text for text in problems.values() if text in distinct.values()), *missing]))
        if counts.rows == counts.dropped_rows:
            raise UserError(" ".join([f"{self.selection} has no rows to learn from.", *counts.drops()]))
        for warning in missing:
            counts.warn_of_file(warning)

    def _try(self, data_set: int, record: Record) -> _Encoded:
        try:
            return _Encoded(data_set, record.place, self._encode(record), record.renamed)
        except UserError as error:
            return _Encoded(data_set, record.place, UserError(str(error)), record.renamed)

    def _encode(self, record: Record) -> Example | Dropped:
        result = self.encoder.encode(record)
        samples = result.samples if isinstance(result, Example) else ()
        largest = max((max(column) for sample in samples for column in sample), default=0)
        if largest >= self.vocabulary_size:
            raise record.error(
                f"the tokenizer gives the id {largest}, but the model's ids end at {self.vocabulary_size - 1}. "
                "Use the model's own tokenizer."
            )
        return result


def _digest(file: Path | RowsInMemory) -> str:
    try:
        return file_checksum(file) if isinstance(file, Path) else file.checksum
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror}.") from None
