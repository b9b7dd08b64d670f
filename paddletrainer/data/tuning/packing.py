"""Several examples in one row. Their positions restart, which keeps them from seeing each other."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from paddletrainer.data.tuning.example import Example

_POOL = 500


@dataclass(frozen=True)
class Packing:
    """Rows of at most `length`, or of one example each if that is None.

    With `cuts`, every row but the last is full, because a sample that does not fit is continued in the next row.
    With a `bin_pool`, that many examples at a time are packed from the longest to the shortest.
    """

    length: int | None = None
    greedy: bool = False
    cuts: bool = False
    bin_pool: int | None = None

    def rows(self, examples: Iterable[Example]) -> Iterator[list[Example]]:
        parts = (part for example in examples for part in example.parts())
        if self.length is None:
            return ([part] for part in parts)
        if self.bin_pool:
            return _longest_first(parts, self.length, self.bin_pool)
        return (_filled if self.cuts else _greedy if self.greedy else _in_order)(parts, self.length)


def _filled(examples: Iterator[Example], length: int) -> Iterator[list[Example]]:
    row: list[Example] = []
    used = 0
    for sample in (sample for example in examples for sample in example.samples):
        start = 0
        while start < len(sample.labels):
            piece = sample.piece(start, length - used)
            row.append(Example((piece,), size := len(piece.labels)))
            start, used = start + size, used + size
            if used == length:
                yield row
                row, used = [], 0
    if row:
        yield row


def _in_order(examples: Iterator[Example], length: int) -> Iterator[list[Example]]:
    row: list[Example] = []
    used = 0
    for example in examples:
        if row and used + example.size > length:
            yield row
            row, used = [], 0
        row.append(example)
        used += example.size
    if row:
        yield row


def _greedy(examples: Iterator[Example], length: int) -> Iterator[list[Example]]:
    while pool := list(islice(examples, _POOL)):
        yield from _into_emptiest(pool, length)


def _longest_first(examples: Iterator[Example], length: int, pool_size: int) -> Iterator[list[Example]]:
    """The last row of a pool is seldom full, so its examples join the next pool."""
    last: list[Example] = []
    while pool := list(islice(examples, pool_size)):
        *rows, last = _into_emptiest(sorted(last + pool, key=lambda example: -example.size), length)
        yield from rows
    if last:
        yield last


def _into_emptiest(pool: list[Example], length: int) -> list[list[Example]]:
    """Put each example into the emptiest row, or start a new row if it does not fit there."""
    rows: list[list[Example]] = []
    fill: list[tuple[int, int]] = []
    for example in pool:
        if fill and fill[0][0] + example.size <= length:
            used, index = heapq.heappop(fill)
        else:
            used, index = 0, len(rows)
            rows.append([])
        rows[index].append(example)
        heapq.heappush(fill, (used + example.size, index))
    return rows
