"""Mixes the rows of several data sets by weight."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from paddletrainer.errors import UserError

STRATEGIES = ("concat", "random", "interleave_under", "interleave_over")
MOST_ROWS = 100_000_000
# The epochs that differ are stored. Together they have at most this many times the rows of the data sets.
_MOST_PLANNED = 20


@dataclass(frozen=True)
class RowMixture:
    """An epoch in which each data set has the share of the rows that its weight gives it.

    `interleave_under` ends the epoch when the first data set has been read once, and `interleave_over` when the last
    has. `random` ends it after `rows`, if that is set. Without a `seed`, each data set is read in its own order.
    If an epoch does not reach the end of a data set, the next one goes on there.
    """

    strategy: str
    weights: Sequence[float]
    rows: int | None = None
    seed: int | None = None

    def draws(self, names: Sequence[str], sizes: Sequence[int]) -> list[int]:
        """Return how many rows each data set gives to an epoch, if it has `sizes` rows."""
        if 0 in sizes:
            raise UserError(
                f"{names[sizes.index(0)]} has no rows to learn from: it is empty, or they are all dropped or in the "
                "dev split. Remove it, or give it the weight 0."
            )
        shares = np.divide(self.weights, sum(self.weights))
        ends = np.divide(sizes, shares)
        total = self.rows or (ends.min() if self.strategy == "interleave_under" else ends.max())
        if total > MOST_ROWS:
            raise UserError(
                f"mix_strategy {self.strategy} makes an epoch of {total:,.0f} rows, and the limit is {MOST_ROWS:,}. "
                "Raise the smallest weight in train_dataset_prob, or use random with num_samples_each_epoch."
            )
        # Rounding the running sum keeps the total.
        running = np.floor(np.cumsum(shares) * total + 0.5 + 1e-6) if self.rows else np.cumsum(np.round(shares * total))
        return np.diff(running, prepend=0).astype(int).tolist()

    @staticmethod
    def epochs(sizes: Sequence[int], draws: Sequence[int]) -> int:
        """Return after how many epochs the rows come round again. Within the limits, all have then been read."""
        needed = max(-(-size // count) for size, count in zip(sizes, draws, strict=True) if count)
        return max(1, min(needed, min(_MOST_PLANNED * sum(sizes), MOST_ROWS) // sum(draws)))

    def order(self, sizes: Sequence[int], draws: Sequence[int]) -> np.ndarray:
        """Return the rows of all `epochs`, numbered through all data sets. Each data set is spread evenly over them."""
        starts, draws = np.cumsum([0, *sizes]), [count * self.epochs(sizes, draws) for count in draws]
        rows = [starts[number] + self._passes(number, sizes[number], count) for number, count in enumerate(draws)]
        moments = [(np.arange(count) + 0.5) / max(count, 1) for count in draws]
        return np.concatenate(rows)[np.argsort(np.concatenate(moments), kind="stable")]

    def describe(self, names: Sequence[str], sizes: Sequence[int]) -> Iterator[str]:
        """Say for each data set what an epoch takes, repeats and leaves out."""
        draws = self.draws(names, sizes)
        epochs = self.epochs(sizes, draws)
        for name, size, count in zip(names, sizes, draws, strict=True):
            if count == size:
                use = "each of them once"
            elif count > size:
                use = f"so its {size:,} rows are repeated {count / size:,.2f} times"
            elif count * epochs >= size:
                use = f"so it takes {-(-size // count):,} epochs to read its {size:,} rows"
            else:
                use = f"so {size - count * epochs:,} of its {size:,} rows are never trained. Raise its weight"
            yield f"{self.strategy} takes {count:,} rows ({count / sum(draws):.1%} of an epoch) from {name}, {use}."

    def _passes(self, number: int, size: int, count: int) -> np.ndarray:
        """Go through a data set again and again, so that no row repeats before all have been taken."""
        passes = np.tile(np.arange(size), (-(-count // size), 1))
        if self.seed is not None:
            # NumPy promises that this generator's numbers never change, which a resume relies on.
            passes = np.argsort(np.random.RandomState([self.seed, number]).random_sample(passes.shape), kind="stable")
        return passes.ravel()[:count]
