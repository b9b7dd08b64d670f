"""Tokenizes a data set once, however many processes ask for it and however often."""

import os
import shutil
from pathlib import Path

from filelock import FileLock

from paddletrainer.data.tuning.counts import Counts
from paddletrainer.data.tuning.rows import MappedRows, StoredExamples, write_rows
from paddletrainer.data.tuning.source import Source
from paddletrainer.errors import UserError
from paddletrainer.io.atomic import atomic_folder, remove_stale_drafts
from paddletrainer.monitoring.messages import warn_from_any_rank


def cache_folder(cache: str | None) -> Path:
    """Return the folder that `data_cache` stands for."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "paddletrainer", "data")
    return Path(cache or default).expanduser()


def cached_rows(source: Source, cache: str | None = None) -> MappedRows:
    """Return the source's rows, from the cache folder. One process writes them while the others wait."""
    root = cache_folder(cache)
    folder = root / source.key()
    remove_stale_drafts(root)
    if (rows := _open(folder)) is not None:
        return rows
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if (rows := _open(folder)) is not None:
                return rows
            if folder.exists():
                warn_from_any_rank(f"The cached tokens in {folder} are damaged. The data is tokenized again.")
            return _build(source, folder)
    except OSError as error:
        raise UserError(
            f"The tokenized data cannot be kept in {root}: {error.strerror}. Set data_cache to another folder."
        ) from None


def _open(folder: Path) -> MappedRows | None:
    try:
        return MappedRows(folder)
    except (OSError, ValueError):
        return None


def _build(source: Source, folder: Path) -> MappedRows:
    shutil.rmtree(folder, ignore_errors=True)
    with atomic_folder(folder) as draft:
        _write(source, draft)
        if source.key() != folder.name:
            raise UserError(f"{source.selection} changed while being read. Run the command again.")
    return MappedRows(folder, verify=False)


def _write(source: Source, folder: Path) -> None:
    counts = Counts()
    if (mixture := source.mixture) is None:
        write_rows(folder, source.packing.rows(source.examples(counts)), counts)
        return
    stored, sizes = StoredExamples(folder, source.examples(counts)), counts.kept_by_data_set
    counts.notes += mixture.describe(source.names, sizes)
    draws = mixture.draws(source.names, sizes)
    counts.mixed_rows, counts.epochs = sum(draws), mixture.epochs(sizes, draws)
    stored.write_rows(mixture.order(sizes, draws), source.packing, counts)
