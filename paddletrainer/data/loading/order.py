"""Which rows each data rank takes, and when. One global order serves every layout."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import paddle

from paddletrainer.arguments import TrainingArguments

Row = TypeVar("Row")


@dataclass(frozen=True)
class Batching:
    """How a global batch is split: into `accumulation` rounds, each of one micro-batch for every rank."""

    batch_size: int
    accumulation: int = 1
    rank: int = 0
    ranks: int = 1
    drop_last: bool = False

    @classmethod
    def of(cls, args: TrainingArguments, training: bool) -> "Batching":
        rank, ranks = args.dataset_rank, args.dataset_world_size
        if not training:
            return cls(args.per_device_eval_batch_size, 1, rank, ranks)
        accumulation = args.gradient_accumulation_steps
        return cls(args.per_device_train_batch_size, accumulation, rank, ranks, args.dataloader_drop_last)

    @property
    def round_size(self) -> int:
        return self.batch_size * self.ranks

    @property
    def global_size(self) -> int:
        return self.round_size * self.accumulation

    def deal(self, rows: Sequence[Row]) -> Iterator[Sequence[Row]]:
        """Yield this rank's micro-batches. A short last round is split evenly, and may leave a rank with none."""
        for start in range(0, len(rows), self.round_size):
            each, spare = divmod(min(self.round_size, len(rows) - start), self.ranks)
            first = start + self.rank * each + min(self.rank, spare)
            if size := each + (self.rank < spare):
                yield rows[first : first + size]

    def global_batches(self, stream: Iterator[Row], start: int = 0) -> Iterator[list[Row]]:
        """Yield the rest of a stream that has given `start` rows, in global batches."""
        for first in itertools.count(start, self.global_size):
            rows = list(itertools.islice(stream, self.global_size))
            if not (usable := self.usable(len(rows), is_entire_epoch=first == 0)):
                return
            yield rows[:usable]

    def count(self, rows: int) -> int:
        """Return how many micro-batches `deal` makes from this number of rows."""
        rounds, left = divmod(rows, self.round_size)
        return rounds + (self.rank < left)

    def usable(self, rows: int, is_entire_epoch: bool = True) -> int:
        """Return the rows that drop_last keeps: full global batches, or full rounds if the epoch has none."""
        if not self.drop_last:
            return rows
        return rows - rows % (self.round_size if is_entire_epoch and rows < self.global_size else self.global_size)


class GlobalBatchSampler(paddle.io.BatchSampler):
    """This rank's micro-batches of row numbers. Seed and epoch fix the order. Without a seed, there is no shuffle.

    With `rows_per_epoch`, each epoch takes the next so many of the `size` rows, and the first row follows the last.
    """

    def __init__(
        self, size: int, batching: Batching, seed: int | None = None, rows_per_epoch: int | None = None
    ) -> None:
        self.size, self.batching, self.seed = rows_per_epoch or size, batching, seed
        self._all_rows = size
        self.batch_size, self.drop_last, self.shuffle = batching.batch_size, batching.drop_last, seed is not None
        self.epoch = 0
        self._start = 0

    def set_epoch(self, epoch: int, start: int = 0) -> None:
        """Choose the epoch, and the row of its order at which to begin."""
        self.epoch, self._start = epoch, start

    @property
    def rows(self) -> int:
        """Return the rows of one epoch, on all ranks together."""
        return self.batching.usable(self.size)

    def __len__(self) -> int:
        return self.batching.count(self.rows)

    def __iter__(self) -> Iterator[list[int]]:
        order = self._order()[self._start : self.rows]
        return (np.asarray(batch).tolist() for batch in self.batching.deal(order))

    def _order(self) -> Sequence[int]:
        if self.size == self._all_rows:
            return self._permutation()
        return (np.asarray(self._permutation()) + self.epoch * self.size) % self._all_rows

    def _permutation(self) -> Sequence[int]:
        if self.seed is None:
            return range(self.size)
        # The first epoch has PaddleNLP's order. Later ones share none with the epochs of another seed.
        seed = [self.seed, self.epoch] if self.epoch else self.seed
        return np.random.RandomState(seed).permutation(self.size)  # type: ignore[return-value]
