"""Reads from a recipe's settings which rows each split has, and how they are mixed."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from paddletrainer.data.records.data_sets import DataSet, find_data_sets
from paddletrainer.data.records.formats import SUFFIXES
from paddletrainer.data.records.memory import RowsInMemory
from paddletrainer.data.tuning.cache import cache_folder
from paddletrainer.data.tuning.mixing import RowMixture
from paddletrainer.data.tuning.selection import Selection
from paddletrainer.errors import UserError
from paddletrainer.monitoring.messages import warn_once
from paddletrainer.recipes.arguments import RowArguments

_WEIGHT_FIELDS = {"train": "train_dataset_prob", "dev": "eval_dataset_prob"}


class ChosenRows(NamedTuple):
    selection: Selection
    mixture: RowMixture | None = None


class SplitChooser:
    """`seed` shuffles the rows that a mixture draws. It is None if they keep their order."""

    def __init__(
        self, data: RowArguments, seed: int | None, reads_documents: bool, own_files: Callable[[str], Sequence[Path]]
    ) -> None:
        self._data, self._seed, self._reads_documents, self._own_files = data, seed, reads_documents, own_files
        self._given: dict[str, list[DataSet]] = {}

    def give(self, split: str, rows: Any, name: str) -> None:
        self._given.setdefault(split, []).extend(self._data_sets_of(rows, name, split))

    def of_rows(self, rows: Any, name: str) -> ChosenRows:
        """Choose all of some rows that belong to no split."""
        return ChosenRows(self._selection(self._data_sets_of(rows, name, "test")))

    def choose(self, split: str) -> ChosenRows:
        data = self._data
        if data.dev_share and "dev" in self._given:
            raise UserError(f"dev_share is {data.dev_share}, and evaluation rows are given too. Keep one.")
        share = 0.0 if split == "test" else data.dev_share
        data_sets, weights = self._weighted("train" if share else split)
        limit = data.max_train_samples if split == "train" else data.max_eval_samples
        selection = self._selection(data_sets, dev_share=share, is_dev=split == "dev", limit=limit)
        if split == "dev" and share:
            self._warn_of_replaced_dev_split()
        if split == "dev" and len(set((data.eval_dataset_prob or ()) if share else weights)) > 1:
            warn_once("The weights in eval_dataset_prob are not used, since an evaluation reads every row once.")
        return ChosenRows(selection, self._mixture(weights) if split == "train" else None)

    def _warn_of_replaced_dev_split(self) -> None:
        field, names = self._data.names_of("dev")
        with suppress(UserError):  # Most data sets that need a share have no dev split.
            if names and self._find(names, field, "dev"):
                warn_once(f"The dev split of {names} is not used, since dev_share is set. To use it, remove dev_share.")

    def _mixture(self, weights: list[float]) -> RowMixture | None:
        strategy, rows = self._data.mix_strategy, self._data.num_samples_each_epoch
        if rows and strategy != "random":
            warn_once(f"num_samples_each_epoch is not used, since mix_strategy is {strategy} and not random.")
            rows = None
        if strategy == "concat" and self._data.train_dataset_prob and len(weights) > 1:
            warn_once(
                "The weights in train_dataset_prob are not used, since mix_strategy is concat, which takes every row "
                "once. To mix by weight, set it to interleave_over, interleave_under or random."
            )
        is_mixed = strategy != "concat" and (rows or len(weights) > 1)
        return RowMixture(strategy, weights, rows, self._seed) if is_mixed else None

    def _weighted(self, split: str) -> tuple[list[DataSet], list[float]]:
        """Return the data sets whose weight is not 0, and their weights."""
        data_sets, field = self._data_sets(split), _WEIGHT_FIELDS.get(split, "")
        weights = getattr(self._data, field, None) or [1.0] * len(data_sets)
        if len(weights) != len(data_sets):
            raise UserError(
                f"{field} is {','.join(f'{weight:g}' for weight in weights)}, but the {split} data sets are "
                f"{', '.join(each.name for each in data_sets)}. Give one weight for each."
            )
        pairs = list(zip(data_sets, weights, strict=True))
        if unused := [each.name for each, weight in pairs if not weight]:
            warn_once(f"These data sets are left out, since their weight in {field} is 0: {', '.join(unused)}.")
        return [each for each, weight in pairs if weight], [weight for weight in weights if weight]

    def _data_sets(self, split: str) -> list[DataSet]:
        if split in self._given:
            return self._given[split]
        if files := self._own_files(split):
            return [DataSet(f"the {split} files", files)]
        field, names = self._data.names_of(split)
        if not names:
            other = "dev_share" if split == "dev" else "dataset_name_or_path"
            raise UserError(f"The run needs {split} data. Set {field} or {other}.")
        return self._find(names, field, split)

    def _data_sets_of(self, rows: Any, name: str, split: str) -> list[DataSet]:
        if isinstance(rows, str | os.PathLike):
            return self._find(os.fspath(rows), name, split)
        return [DataSet(name, [RowsInMemory(rows, name)])]

    def _find(self, names: str, field: str, split: str) -> list[DataSet]:
        suffixes = (*SUFFIXES, ".txt") if self._reads_documents else SUFFIXES
        return find_data_sets(names, field, split, cache_folder(self._data.data_cache), suffixes)

    def _selection(self, data_sets: Sequence[DataSet], **options: Any) -> Selection:
        encoding, renames = self._data.data_encoding, self._data.rename_columns or {}
        return Selection(data_sets, encoding, renames, reads_documents=self._reads_documents, **options)
