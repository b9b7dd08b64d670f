"""Lists a folder's entries, and reports those that are skipped and the numbered shards that are missing or stale."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from paddletrainer.data.records.formats import SUFFIXES, format_of, why_unsupported
from paddletrainer.errors import UserError
from paddletrainer.monitoring.messages import warn_once

_MOST_LISTED = 20
_NOT_DATA = re.compile(r"(readme|licen[cs]e|notice|citation)(\.\w+)?|thumbs\.db|desktop\.ini|_success", re.IGNORECASE)
# The library `datasets` and LLaMA-Factory describe a data set in these files, which hold no rows.
DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")
# The Hugging Face hub may add a digest, which differs from shard to shard.
_ONE_OF_MANY = re.compile(r"(?P<head>.*?)(?P<number>\d+)[-_.]?of[-_.]?(?P<total>\d+)(-[0-9a-f]{8,})?(?P<tail>.*)")
_NUMBERED = re.compile(r"(?P<head>.*?)(?P<number>\d+)(?P<tail>\D*)")


class _Shard(NamedTuple):
    path: Path
    number: int
    digits: int
    total: int | None


def entries_of(folder: Path) -> list[Path]:
    """Return a folder's entries by name, without descriptions and what editors and file managers leave behind."""
    try:
        entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "~")))
    except OSError as error:
        raise UserError(f"{folder} cannot be read: {error.strerror}.") from None
    is_saved_dataset = any(entry.suffix == ".arrow" for entry in entries)
    skipped = (*DESCRIPTIONS, "state.json") if is_saved_dataset else DESCRIPTIONS
    return [entry for entry in entries if entry.name not in skipped]


def describe_entries(entries: Sequence[Path]) -> str:
    """Return their names and a full stop, followed by the cause if one has a format that is not read."""
    names = first_names((entry.name + "/" * entry.is_dir() for entry in entries), len(entries))
    cause = next(filter(None, (why_unsupported(entry) for entry in entries if entry.is_file())), None)
    return f"{names}. {cause}" if cause else f"{names}."


def warn_of_left_out(entries: Sequence[Path], field: str, reason: str) -> None:
    """Name the entries of one folder, unless they are only a README, a licence and the like."""
    if not all(_NOT_DATA.fullmatch(entry.name) for entry in entries):
        warn_once(f"{field}: {reason}, so these are left out of {entries[0].parent}: {describe_entries(entries)}")


def first_names(names: Iterable[object], count: int) -> str:
    """Return the first of `count` names, for a message."""
    shown = ", ".join(map(str, islice(names, _MOST_LISTED)))
    return shown + (f" and {count - _MOST_LISTED:,} more" if count > _MOST_LISTED else "")


def check_shards(paths: Iterable[Path], field: str, were_named: bool = False) -> None:
    """Warn of missing shards, since a user may want a part only, and refuse the shards of two exports.

    Paths that `were_named` one by one, and not found in a folder, get warnings only.
    """
    for shards in _series(paths):
        place = f"{field}: {shards[0].path.parent}"
        if conflicts := _conflicts(shards):
            problem = (
                f"{place} holds shards of more than one export, so rows would be read twice: {_names(conflicts)}. "
                "Remove the stale ones."
            )
            if not were_named:
                raise UserError(problem)
            warn_once(problem)
        elif len(shards) > 1 or not were_named:
            for warning in _warnings(shards):
                warn_once(f"{place}: {warning}")


def _series(paths: Iterable[Path]) -> Iterable[list[_Shard]]:
    """Return the paths in groups whose names differ only in their numbers and formats."""
    groups: dict[tuple[Path, str, str], list[_Shard]] = defaultdict(list)
    for path in dict.fromkeys(paths):
        stem = path.name.lower().removesuffix(".gz")
        stem = stem.removesuffix(format_of(path)) if format_of(path) in (*SUFFIXES, ".txt") else stem
        if match := _ONE_OF_MANY.fullmatch(stem) or _NUMBERED.fullmatch(stem):
            total = int(match["total"]) if match.re is _ONE_OF_MANY else None
            shard = _Shard(path, int(match["number"]), len(match["number"]), total)
            groups[path.parent, match["head"], match["tail"]].append(shard)
    return groups.values()


def _conflicts(shards: list[_Shard]) -> list[_Shard]:
    """Return shards that cannot belong together: the first of each total, or all that share a number."""
    by_total = {shard.total: shard for shard in reversed(shards) if shard.total is not None}
    if len(by_total) > 1:
        return sorted(by_total.values())
    return _repeated(shards) if by_total else []


def _repeated(shards: list[_Shard]) -> list[_Shard]:
    by_number = defaultdict(list)
    for shard in shards:
        by_number[shard.number].append(shard)
    return [shard for same in by_number.values() if len(same) > 1 for shard in same]


def _warnings(shards: list[_Shard]) -> Iterator[str]:
    expected, present = _expected_numbers(shards), {shard.number for shard in shards}
    if count := max(expected.stop - expected.start, 0) - sum(number in expected for number in present):
        missing = (f"{number:0{shards[0].digits}}" for number in expected if number not in present)
        yield (
            f"the series of {shards[0].path.name} is missing {count:,} of {expected.stop - expected.start:,} shards: "
            f"{first_names(missing, count)}. Only the shards that are there are read."
        )
    if strays := [shard for shard in shards if expected and shard.number not in expected] or _repeated(shards):
        yield f"these shards do not fit their series and may be stale, but they are read: {_names(strays)}."
    if empty := [shard for shard in shards if expected and shard.path.is_file() and not shard.path.stat().st_size]:
        yield f"these shards are empty: {_names(empty)}. Was their download or export cut short?"


def _expected_numbers(shards: list[_Shard]) -> range:
    """Return the numbers of the whole series. It is empty if they are no count, but years, say."""
    numbers = {shard.number for shard in shards}
    if total := next((shard.total for shard in shards if shard.total), None):
        first = int(total in numbers and 0 not in numbers)
        return range(first, first + total)
    first = min(numbers)
    is_count = first <= 1 or any(shard.digits > max(len(str(shard.number)), 2) for shard in shards)
    return range(min(first, 1), max(numbers) + 1) if is_count and len(shards) > 1 else range(0)


def _names(shards: list[_Shard]) -> str:
    return first_names((shard.path.name for shard in shards), len(shards))
