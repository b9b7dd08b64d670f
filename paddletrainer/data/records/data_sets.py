"""Finds the data sets that a setting names: files, folders and names on the hub, joined by commas."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from paddletrainer.data.records.files import data_files, split_files
from paddletrainer.data.records.folders import check_shards
from paddletrainer.data.records.formats import SUFFIXES
from paddletrainer.data.records.hub import HubName, hub_files
from paddletrainer.data.records.memory import RowsInMemory
from paddletrainer.errors import UserError

ALL_SPLITS_FIELD = "dataset_name_or_path"
_WITH_LIMIT = re.compile(r"(.+)#([0-9]{1,15})")


@dataclass(frozen=True)
class DataSet:
    """The rows that share one weight. Only the first `limit` of them are read."""

    name: str
    files: Sequence[Path | RowsInMemory]
    limit: int | None = None
    #: The commit of a data set from the hub.
    commit: str | None = None


def find_data_sets(
    names: str, field: str, split: str, cache: Path, suffixes: Collection[str] = SUFFIXES
) -> list[DataSet]:
    """Return a split's data sets. `field` is the setting that gave `names`, and `cache` keeps the hub's answers."""
    entries = [names] if _exists(names) else [name.strip() for name in names.split(",") if name.strip()]
    if not entries:
        raise UserError(f"{field} is {names!r}. Give a data file or a folder of them.")
    check_shards([Path(name).expanduser() for name in entries if _is_file(name)], field, were_named=True)
    return [_data_set(name, field, split, cache, suffixes) for name in entries]


def _data_set(name: str, field: str, split: str, cache: Path, suffixes: Collection[str]) -> DataSet:
    limit = None
    if not _exists(name) and (match := _WITH_LIMIT.fullmatch(name)):
        name, limit = match[1], int(match[2])
    if not _exists(name) and (on_hub := HubName.parse(name)):
        if field == ALL_SPLITS_FIELD and split != "train" and not on_hub.has_splits:
            raise UserError(f"{field}: {name} is all training data. Set {split}_dataset_path.")
        files, commit = hub_files(on_hub, split, field, cache)
        return DataSet(name, files, limit, commit)
    has_splits = field == ALL_SPLITS_FIELD and not (split == "train" and _is_file(name))
    return DataSet(name, split_files(name, split, field) if has_splits else data_files(name, field, suffixes), limit)


def _exists(name: str) -> bool:
    return bool(name) and os.path.exists(os.path.expanduser(name))


def _is_file(name: str) -> bool:
    return os.path.isfile(os.path.expanduser(name))
