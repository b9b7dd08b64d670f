"""Says which files of a data set on the Hugging Face hub belong to a subset and a split. It needs no network."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paddletrainer.data.records.folders import DESCRIPTIONS, first_names
from paddletrainer.data.records.formats import SUFFIXES, format_of, is_like_data_file, why_unsupported
from paddletrainer.errors import UserError
from paddletrainer.monitoring.messages import warn_once

_SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev", "eval", "evaluation"),
    "test": ("test", "testing"),
}
_NAMED_SHARD = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}.*")
_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


@dataclass(frozen=True)
class HubLayout:
    """The files of one commit, and the `configs` of its card, which are the subsets."""

    name: str
    commit: str
    files: list[str]
    configs: list[dict[str, Any]]

    def files_of(self, subset: str | None, split: str) -> list[str]:
        """Return a split's files. `subset` is one that the card names, or else a folder or a file."""
        splits = self._splits(subset)
        synonyms = next((words for words in _SPLIT_WORDS.values() if split in words), ())
        found = next((name for name in (split, *synonyms) if name in splits), None)
        if found is None:
            other_cure = " Or set dev_share, to evaluate on a share of the training rows." if split == "dev" else ""
            raise UserError(
                f"{self.name} has no split {split!r}. Its splits are {_listed(splits)}. "
                f"Name one, as in {self.name}:{subset or ''}:{list(splits)[-1]}.{other_cure}"
            )
        if not splits[found]:
            raise UserError(f"the card of {self.name} names the split {found!r}, but none of its files exists.")
        if problem := next(filter(None, (why_unsupported(Path(file)) for file in splits[found])), None):
            raise UserError(f"in {self.name}, {problem}")
        return splits[found]

    def _splits(self, subset: str | None) -> dict[str, list[str]]:
        configs = {str(config.get("config_name", "default")): config for config in self.configs}
        if subset and subset in self.files:
            return {split: [subset] for split in _SPLIT_WORDS}
        if subset and subset not in configs and any(file.startswith(f"{subset}/") for file in self.files):
            return self._inferred(self._matching([f"{subset}/**"]), subset)
        if not configs and subset in (None, "default"):
            return self._inferred(self._matching(["**"]), "")
        defaults = [name for name, config in configs.items() if config.get("default")] or {"default"} & set(configs)
        if (chosen := subset or next(iter(configs if len(configs) == 1 else defaults), None)) in configs:
            return self._declared(configs[chosen])
        problem = f"has no subset, folder or file {subset!r}" if subset else "has several subsets"
        offered = list(configs) or self._matching(["**"]) or self.files
        raise UserError(f"{self.name} {problem}. Name one of {_listed(offered)}, as in {self.name}:{offered[0]}.")

    def _declared(self, config: dict[str, Any]) -> dict[str, list[str]]:
        folder, declared = str(config.get("data_dir") or "").strip("/"), config.get("data_files")

        def matching(patterns: Any) -> list[str]:
            return self._matching([Path(folder, str(each)).as_posix() for each in _as_list(patterns)])

        if not declared:
            return self._inferred(matching("**"), folder)
        if all(isinstance(entry, dict) and "split" in entry for entry in _as_list(declared)):
            return {str(entry["split"]): matching(entry.get("path")) for entry in _as_list(declared)}
        return {"train": matching(declared)}

    def _matching(self, patterns: list[str]) -> list[str]:
        """Return the files that may hold rows and match, in the order of the patterns and then of their names."""
        files = sorted(filter(_may_hold_rows, self.files))
        return list(dict.fromkeys(file for pattern in patterns for file in filter(_matcher(pattern), files)))

    def _inferred(self, files: list[str], folder: str) -> dict[str, list[str]]:
        """Tell the splits by the names of shards, or else of folders, or else of files, as the hub does."""
        formats = Counter(format_of(Path(file)) for file in files if format_of(Path(file)) in SUFFIXES)
        if not formats:
            cause = next(filter(None, (why_unsupported(Path(file)) for file in files)), "")
            has_script = any(file.endswith(".py") for file in self.files)
            cause = "It is built by a script, which is never run here." if has_script and not cause else cause
            raise UserError(f"{self.name} has no file that ends in {', '.join(SUFFIXES)}. {cause}".strip())
        usual = [file for file in files if format_of(Path(file)) == formats.most_common(1)[0][0]]
        splits: dict[str | None, list[str]] = defaultdict(list)
        for split_of in (_shard_split, _folder_split, _file_split, lambda path: "train"):
            splits.clear()
            for file in usual:
                splits[split_of(Path(file).relative_to(folder))].append(file)
            if any(splits):
                break
        named = {name: own for name, own in splits.items() if name}
        if left_out := sorted({*files}.difference(*named.values())):
            warn_once(f"{self.name}: these files belong to no split, and are left out: {_listed(left_out)}.")
        return named


def _shard_split(path: Path) -> str | None:
    match = _NAMED_SHARD.fullmatch(path.as_posix())
    return match and match[1]


def _folder_split(path: Path) -> str | None:
    return _split_in(path.parent.as_posix())


def _file_split(path: Path) -> str | None:
    return _split_in(path.name)


def _split_in(text: str) -> str | None:
    words = set(re.findall("[a-z]+", text.lower()))
    return next((split for split, own in _SPLIT_WORDS.items() if words.intersection(own)), None)


def _may_hold_rows(file: str) -> bool:
    path = Path(file)
    is_hidden = any(part.startswith((".", "__")) for part in path.parts)
    return is_like_data_file(path) and not is_hidden and path.name not in (*DESCRIPTIONS, "config.json")


def _matcher(pattern: str) -> Callable[[str], Any]:
    """Match as a shell does: `*` stays within a folder. The standard library has that only from Python 3.13."""
    parts = re.split(r"(\*\*/?|[*?]|\[\w[\w-]*\])", pattern)
    wild = [(_WILDCARDS.get(part, part) if index % 2 else re.escape(part)) for index, part in enumerate(parts)]
    return re.compile("".join(wild)).fullmatch


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _listed(names: Collection[str]) -> str:
    return first_names(names, len(names))
