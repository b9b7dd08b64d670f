"""From a model's name or folder to a folder on this machine."""

import functools
import os
import re
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from paddletrainer.errors import UserError

__all__ = ["resolve"]

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
]
_WEIGHT_FILES = [
    "model.safetensors*",
    "model-*-of-*.safetensors",
    "adapter_model.safetensors",
    "model_state*.pdparams*",
]
_PATIENCE_SECONDS = 10


def resolve(name_or_folder: str | os.PathLike[str], weights: bool = True) -> Path:
    """The folder itself, or the cached copy of a model on the Hugging Face hub, downloaded if need be.

    Without `weights`, only the config and the tokenizer are fetched. If the hub does not answer, an earlier
    download serves.
    """
    name = os.fspath(name_or_folder)
    path = Path(name).expanduser()
    if name and path.is_dir():
        return path
    if path.is_file():
        raise UserError(f"{name} is a file. Set --model_name_or_path to the folder that holds the model's config.json.")
    if not _HUB_NAME.fullmatch(name):
        raise UserError(f'There is no folder "{name}". Set --model_name_or_path to a model\'s folder or hub name.')
    return _from_hub(name, weights)


@functools.cache
def _from_hub(name: str, weights: bool) -> Path:
    import huggingface_hub as hub  # Slow to import, and not needed for a folder.

    listing = _listing(name)
    if isinstance(listing, Exception):
        config = hub.try_to_load_from_cache(name, "config.json")
        if isinstance(config, str) and (not weights or _has_weights(Path(config).parent)):
            return Path(config).parent
        raise _unavailable(name, listing)
    patterns = _SMALL_FILES + _WEIGHT_FILES if weights else _SMALL_FILES
    names = (file.rfilename for file in listing.siblings or () if "/" not in file.rfilename)
    files = [file for file in names if any(fnmatch(file, pattern) for pattern in patterns)]
    cached = [hub.try_to_load_from_cache(name, file, revision=listing.sha) for file in files]
    if cached and all(isinstance(file, str) for file in cached):
        return Path(str(cached[0])).parent
    try:
        return Path(hub.snapshot_download(name, allow_patterns=patterns, tqdm_class=_terminal_bar()))
    except Exception as error:
        raise _unavailable(name, error) from None


@functools.cache
def _listing(name: str) -> Any:
    """The model's files, or the error. This is one short request; a download's retries take minutes to give up."""
    import huggingface_hub as hub

    try:
        return hub.model_info(name, timeout=_PATIENCE_SECONDS)
    except Exception as error:  # The errors of the hub's HTTP library have no base class in common with its own.
        return error


def _terminal_bar() -> Any:
    """The hub's progress bar, which on its own would also draw into a pipe or a file."""
    from huggingface_hub.utils import tqdm

    class TerminalBar(tqdm):
        def __init__(self, *arguments: Any, disable: bool | None = None, **options: Any) -> None:
            super().__init__(*arguments, disable=disable, **options)

    return TerminalBar


def _unavailable(name: str, error: Exception) -> UserError:
    _listing.cache_clear()  # so that another try asks again
    return UserError(
        f'"{name}" is not a folder, and {_cause(error)}. '
        "To use a model that is on this machine, set --model_name_or_path to its folder."
    )


def _has_weights(folder: Path) -> bool:
    return any(file for pattern in _WEIGHT_FILES for file in folder.glob(pattern))


def _cause(error: Exception) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        return f"the Hugging Face hub has no such model, or shows it only after `hf auth login` (HTTP status {status})"
    if isinstance(error, OSError) and error.filename:
        return f"its download failed: {error}"
    return f"the Hugging Face hub cannot be reached ({type(error).__name__})"
