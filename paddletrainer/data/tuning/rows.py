"""Tokenized rows on disk. They are written one at a time and read through a map, so memory does not grow with them."""

import hashlib
import json
import struct
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from paddletrainer.data.tuning.counts import Counts
from paddletrainer.data.tuning.example import IGNORED, Example, Sample
from paddletrainer.data.tuning.packing import Packing

_COLUMNS = {"input_ids": 0, "labels": IGNORED, "position_ids": 0}  # Each with what pads it.
_TOKENS, _OFFSETS, _COUNTS = "tokens.bin", "offsets.bin", "counts.json"
_CHECKSUMS = "checksums.json"
# Only a mixture has this file. It holds where each sample starts and ends among the tokens. Offsets then count spans.
_SPANS = "spans.bin"
# Only pairs with margins have this file. It holds the row's index and the margin of each pair in a row with any.
_MARGINS = "margins.bin"
_TOKEN_TYPE, _OFFSET_TYPE = "<i4", "<i8"
_REMEMBERED_EXAMPLES = 2**14


class MappedRows:
    """A data set of `input_ids`, `labels` and `position_ids`. Opening a damaged folder is a ValueError or an OSError.

    `digest` identifies the content and order of the rows, and nothing else: not the files or the code they came from.
    """

    def __init__(self, folder: Path, verify: bool = True) -> None:
        self.folder = folder
        checksums = json.loads((folder / _CHECKSUMS).read_bytes())
        if verify and checksums != _checksums(folder):
            raise ValueError("its files do not match their checksums")
        content = " ".join(checksums[name] for name in (_TOKENS, _OFFSETS, _SPANS, _MARGINS) if name in checksums)
        self.counts = Counts(**json.loads((folder / _COUNTS).read_bytes()))
        content += f" {self.counts.epochs}" * (self.counts.epochs > 1)
        self.digest: str = hashlib.sha256(content.encode()).hexdigest()
        #: The Trainer reads this. It is less than the length if a mixture's epochs have different rows.
        self.rows_per_epoch = self.counts.rows_per_epoch
        self._offsets = np.memmap(folder / _OFFSETS, _OFFSET_TYPE, "r", shape=self.counts.packed_rows + 1)
        self._tokens = np.memmap(folder / _TOKENS, _TOKEN_TYPE, "r", shape=(self.counts.tokens, len(_COLUMNS)))
        self._spans = np.memmap(folder / _SPANS, _OFFSET_TYPE, "r").reshape(-1, 2) if _SPANS in checksums else None
        self._margins = np.memmap(folder / _MARGINS, "<f8", "r").reshape(-1, 2) if _MARGINS in checksums else None

    def __len__(self) -> int:
        return self.counts.packed_rows

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        row = self._tokens_of(index := range(len(self))[index])
        if self._margins is None:
            return row
        start, end = (bisect_left(self._margins[:, 0], each) for each in (index, index + 1))
        return row | {"margins": np.array(self._margins[start:end, 1], np.float32)} if end > start else row

    def _tokens_of(self, index: int) -> dict[str, np.ndarray]:
        start, end = self._offsets[index : index + 2]
        if self._spans is None:
            return dict(zip(_COLUMNS, np.array(self._tokens[start:end].T, np.int64), strict=True))
        samples = [self._tokens[first:last] for first, last in self._spans[start:end]]
        row = dict(zip(_COLUMNS, np.array(np.concatenate(samples).T, np.int64), strict=True))
        return row | {"position_ids": np.concatenate([np.arange(len(sample)) for sample in samples])}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.folder, False)  # A worker maps the verified files again, and gets no copy of them.


def write_rows(folder: Path, rows: Iterable[list[Example]], counts: Counts) -> None:
    """Write the rows, and then the counts, which the caller may still be filling while it yields rows."""
    with open(folder / _TOKENS, "wb") as tokens:
        _write_offsets(folder, rows, counts, lambda sample: _write_tokens(tokens, sample))
    _seal(folder, counts)


class StoredExamples:
    """Writes the tokens of each example once, so that a mixture can repeat it at the cost of 16 bytes."""

    def __init__(self, folder: Path, examples: Iterable[Example]) -> None:
        self._folder = folder
        self._token_ends, self._sample_ends = array("q", [0]), array("q", [0])
        self._sizes, self._stays_together, self._margins = array("q"), array("b"), array("f")
        with open(folder / _TOKENS, "wb") as tokens:
            for example in examples:
                for sample in example.samples:
                    self._token_ends.append(self._token_ends[-1] + _write_tokens(tokens, sample))
                self._sample_ends.append(len(self._token_ends) - 1)
                self._sizes.append(example.size)
                self._stays_together.append(example.stays_together)
                self._margins.append(example.margin)

    def write_rows(self, order: np.ndarray, packing: Packing, counts: Counts) -> None:
        """Write the rows that the examples with these numbers make."""
        with open(self._folder / _SPANS, "wb") as spans:

            def write_span(sample: Sample) -> int:
                spans.write(struct.pack("<2q", sample.labels[0], sample.labels[-1] + 1))
                return 1

            # A small data set may be repeated millions of times.
            examples = map(lru_cache(_REMEMBERED_EXAMPLES)(self._example), map(int, order))
            _write_offsets(self._folder, packing.rows(examples), counts, write_span)
        _seal(self._folder, counts)

    def _example(self, number: int) -> Example:
        """Return an example to be packed. In place of its tokens it has their places in the file, as ranges."""
        samples = range(self._sample_ends[number], self._sample_ends[number + 1])
        spans = (cast(list[int], range(self._token_ends[index], self._token_ends[index + 1])) for index in samples)
        example = Example(tuple(Sample(span, span) for span in spans), self._sizes[number])
        return example._replace(stays_together=bool(self._stays_together[number]), margin=self._margins[number])


def _write_tokens(file: IO[bytes], sample: Sample) -> int:
    file.write(np.array([*sample, range(len(sample.labels))], _TOKEN_TYPE).T.tobytes())
    return len(sample.labels)


def _write_offsets(folder: Path, rows: Iterable[list[Example]], counts: Counts, write: Callable[[Sample], int]) -> None:
    """Write where each row ends. `write` stores a sample, and returns how many entries that took."""
    with open(folder / _OFFSETS, "wb") as offsets, open(folder / _MARGINS, "wb") as margins:
        end = 0
        offsets.write(struct.pack("<q", end))
        for row in rows:
            samples = [sample for example in row for sample in example.samples]
            offsets.write(struct.pack("<q", end := end + sum(map(write, samples))))
            if any(example.margin for example in row):
                margins.writelines(struct.pack("<2d", counts.packed_rows, example.margin) for example in row)
            counts.packed_rows += 1
            counts.longest_row = max(counts.longest_row, sum(len(sample.labels) for sample in samples))
            counts.most_samples = max(counts.most_samples, len(samples))


def _seal(folder: Path, counts: Counts) -> None:
    (folder / _COUNTS).write_text(json.dumps(asdict(counts)), encoding="utf-8")
    (folder / _CHECKSUMS).write_text(json.dumps(_checksums(folder)), encoding="utf-8")


def file_checksum(file: Path) -> str:
    """Return the SHA-256 of a file, which is read in small blocks."""
    digest = hashlib.sha256()
    with open(file, "rb") as stream:
        while block := stream.read(2**16):
            digest.update(block)
    return digest.hexdigest()


def _checksums(folder: Path) -> dict[str, str]:
    optional = [name for name in (_SPANS, _MARGINS) if (folder / name).exists() and (folder / name).stat().st_size]
    names = _TOKENS, _OFFSETS, _COUNTS, *optional
    return {name: file_checksum(folder / name) for name in names}


def pad_rows(rows: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Pad rows into a batch. Padding is masked by its position, so its id does not matter."""
    lengths = np.array([len(row["input_ids"]) for row in rows])
    is_real = np.arange(lengths.max()) < lengths[:, None]
    batch = {name: np.full(is_real.shape, fill, np.int64) for name, fill in _COLUMNS.items()}
    for name, column in batch.items():
        column[is_real] = np.concatenate([row[name] for row in rows])
    return {**batch, "attention_mask": is_real.astype(np.int64)}
