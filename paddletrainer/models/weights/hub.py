"""Finds the local folder of a model, and downloads it from the Hugging Face hub if needed."""

import functools
import os
import re
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from paddletrainer.errors import UserError
from paddletrainer.io.hub_requests import TIMEOUT_SECONDS, refusal
from paddletrainer.models.weights.hub_cache import MAIN, WEIGHT_FILES, CachedModel, indexed_files

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_REVISION = re.compile(r"\w[\w.+@-]*(/\w[\w.+@-]*)*")
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "lora_config.json",
    "classifier_config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "*processor_config.json",
]


def resolve(name_or_folder: str | os.PathLike[str], weights: bool = True, revision: str | None = None) -> Path:
    """Return the folder itself, or the cached copy of a hub model, which is downloaded if needed.

    Without `weights`, only the config and the tokenizer are fetched. `revision` is a branch, a tag or a commit.
    If the hub does not answer, an earlier download is used.
    """
    name = os.fspath(name_or_folder)
    path = Path(name).expanduser()
    if is_folder(name):
        return path
    if path.is_file():
        raise UserError(f"{name} is a file. Set --model_name_or_path to the folder that holds the model's config.json.")
    if not _HUB_NAME.fullmatch(name):
        raise UserError(f'There is no folder "{name}". Set --model_name_or_path to a model\'s folder or hub name.')
    if revision and not _REVISION.fullmatch(revision):
        raise UserError(f"The revision {revision!r} of {name} is not valid. Give a branch, a tag or a commit.")
    return _from_hub(name, weights, revision or MAIN)


def is_folder(name: str) -> bool:
    return bool(name) and Path(name).expanduser().is_dir()


@functools.cache
def _from_hub(name: str, weights: bool, revision: str) -> Path:
    import huggingface_hub as hub  # It is slow to import, and a folder does not need it.

    cache, listing = CachedModel(name), _listing(name, revision)
    if isinstance(listing, Exception):
        if folder := cache.find(revision, weights):
            return folder
        raise _unavailable(name, revision, listing)
    patterns = [*_SMALL_FILES, *WEIGHT_FILES] if weights else _SMALL_FILES
    offered, snapshot = [file.rfilename for file in listing.siblings or ()], cache.snapshot(listing.sha)

    def fetch(files: list[str]) -> Path:
        if all((snapshot / file).is_file() for file in files):
            return snapshot
        try:
            # Given a branch, the library would move its ref at once, and the cached weights would be unreachable.
            options = {"allow_patterns": files, "tqdm_class": _terminal_bar()}
            return Path(hub.snapshot_download(name, revision=listing.sha, **options))
        except Exception as error:
            raise _unavailable(name, revision, error) from None

    folder = fetch([file for file in offered if _matches_any(file, patterns)] or patterns)
    if weights:  # An index may name files of any kind, such as mtp.safetensors.
        fetch(sorted(indexed_files(folder).intersection(offered)))
    cache.point(revision, listing.sha)
    return folder


def _matches_any(file: str, patterns: list[str]) -> bool:
    return any(fnmatch(file, pattern) and file.count("/") == pattern.count("/") for pattern in patterns)


@functools.cache
def _listing(name: str, revision: str) -> Any:
    """Return the model's list of files, or the error. This fails quickly, while a download retries for minutes."""
    import huggingface_hub as hub

    try:
        return hub.model_info(name, revision=None if revision == MAIN else revision, timeout=TIMEOUT_SECONDS)
    except Exception as error:  # The errors of the hub's HTTP library have no base class in common with its own.
        return error


def _terminal_bar() -> Any:
    """Return a progress bar class that draws only on a terminal. The hub's own also draws into pipes and files."""
    from huggingface_hub.utils import tqdm

    class TerminalBar(tqdm):
        def __init__(self, *arguments: Any, disable: bool | None = None, **options: Any) -> None:
            super().__init__(*arguments, disable=disable, **options)

    return TerminalBar


def _unavailable(name: str, revision: str, error: Exception) -> UserError:
    _listing.cache_clear()  # The next attempt must ask the hub again.
    return UserError(
        f'"{name}" is not a folder, and {_cause(error, revision)}. '
        "To use a model that is on this machine, set --model_name_or_path to its folder."
    )


def _cause(error: Exception, revision: str) -> str:
    model = "model" if revision == MAIN else f"model at the revision {revision!r}"
    if refused := refusal(error, model):
        return refused
    if isinstance(error, OSError) and error.filename:
        return f"its download failed: {error}"
    return f"the Hugging Face hub cannot be reached ({type(error).__name__}) to download the {model}"
