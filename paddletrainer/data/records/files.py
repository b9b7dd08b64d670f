"""Which files a path stands for, and which reader each one takes."""

import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from pathlib import Path

from paddletrainer.data.records.json_rows import read_json
from paddletrainer.data.records.record import Record, field_name
from paddletrainer.data.records.tables import read_parquet, read_table
from paddletrainer.errors import UserError

SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")
_SPLIT_NAMES = {"train": ("train",), "dev": ("dev", "validation", "valid", "val", "eval"), "test": ("test",)}
# A folder with my_train.json and my_test.json must not pass for one that is all training data.
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(chain(*_SPLIT_NAMES.values()))})(?![a-z])", re.IGNORECASE)
_SHARD_NUMBER = re.compile(r"[-_.]?\d.*")


def read_records(files: Iterable[Path], columns: Collection[str], encoding: str = "utf-8") -> Iterator[Record]:
    """The rows of the files, in order. `columns` are the fields that the caller knows: they mark a table's header."""
    columns = [field_name(column) for column in columns]
    for file in files:
        if _format(file) == ".parquet":
            yield from read_parquet(file, columns)
        elif _format(file) in (".csv", ".tsv"):
            yield from read_table(file, columns, encoding)
        else:
            yield from read_json(file, columns, encoding)


def data_files(path: str | Path, field: str, suffixes: Collection[str] = SUFFIXES) -> list[Path]:
    """The file itself, a folder's data files by name, or those of several paths joined by commas.

    `field` is the argument that gave the path, for messages.
    """
    place = Path(path).expanduser()
    if place.is_file():
        return [place]
    if place.is_dir():
        files = [entry for entry in _entries(place) if entry.is_file() and _format(entry) in suffixes]
        if not files:
            raise UserError(f"{field}: the folder {place} holds no file that ends in {', '.join(suffixes)}.")
        return files
    if "," in str(path):
        return [file for part in str(path).split(",") if part for file in data_files(part.strip(), field, suffixes)]
    raise UserError(f"{field}: {place} does not exist. Give a data file or a folder of them.")


def split_files(path: str | Path, split: str, field: str) -> list[Path]:
    """The files of the split `train`, `dev` or `test` of a data set.

    They are `train.json` (in any format), shards such as `train-00000.parquet`, or the folder `train`.
    One file, or a folder that names no split, is all training data.
    """
    folder = Path(path).expanduser()
    if not folder.is_dir() or not any(_SPLIT_WORD.search(entry.name) for entry in _data_entries(folder)):
        files = data_files(path, field)
        if split != "train":
            raise UserError(f"{field}: {path} is all training data, and has no {split}.json. Set {split}_dataset_path.")
        return files
    entries = [entry for entry in _data_entries(folder) if _stem(entry) in _SPLIT_NAMES[split]]
    entries = [entry for entry in entries if _stem(entry) == split] or entries
    if not entries:
        raise UserError(f"{field}: {folder / split}.json does not exist. Add it, or set {split}_dataset_path.")
    if len(entries) > 1 and not all(_SHARD_NUMBER.search(entry.name) for entry in entries):
        raise UserError(
            f"{field}: {folder} holds {' and '.join(entry.name for entry in entries)}, and each could be the "
            f"{split} data. Keep one, or name one in {split}_dataset_path."
        )
    return [file for entry in entries for file in data_files(entry, field)]


def _stem(entry: Path) -> str:
    return _SHARD_NUMBER.sub("", entry.name.lower().removesuffix(".gz").removesuffix(_format(entry)))


def _data_entries(folder: Path) -> list[Path]:
    return [entry for entry in _entries(folder) if entry.is_dir() or _format(entry) in SUFFIXES]


def _entries(folder: Path) -> list[Path]:
    """A folder's entries by name, without those that editors and file managers leave behind."""
    try:
        return sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "~")))
    except OSError as error:
        raise UserError(f"{folder} cannot be read: {error.strerror}.") from None


def _format(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix
