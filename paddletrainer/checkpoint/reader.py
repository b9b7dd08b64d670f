"""Reading the weights and companion files of a checkpoint of any layout, in one process and without Paddle."""

import os
from pathlib import Path

from paddletrainer.checkpoint import names, paddlenlp_files
from paddletrainer.checkpoint.folders import holds_run
from paddletrainer.checkpoint.manifest import Manifest, is_checkpoint, refuse_links, stays_inside
from paddletrainer.checkpoint.pieces import StoredTensors
from paddletrainer.errors import UserError
from paddletrainer.io.json_file import read_json
from paddletrainer.monitoring.messages import warn_once


def read_weights(folder: str | os.PathLike[str]) -> StoredTensors:
    """Return the whole tensors, which are read on demand. Their files and the config are verified first."""
    manifest = Manifest.read(Path(folder), lambda name: names.is_weights_file(name) or name in names.CONFIGS)
    manifest.verify()
    if manifest.is_intact(names.RUN) and (by_rank := read_json(Path(folder, names.RUN)).get("rank_ordered")):
        raise UserError(
            f"{folder} holds fused weights in the order of its tensor ranks, such as {by_rank[0]}, and only the "
            "model's class can join them. Resume it with the same tensor_parallel_degree, and call save_model."
        )
    return StoredTensors.open(manifest.rank_files(names.WEIGHTS))


def holds_lone_adapter(folder: Path) -> bool:
    """Return whether a checkpoint holds an adapter of PaddleNLP or PaddleFormers that cannot be merged as it is."""
    if not is_checkpoint(folder) or not any((folder / name).is_file() for name in names.FOREIGN_ADAPTER_CONFIGS):
        return False
    lora = folder / "lora_config.json"
    return not (lora.is_file() and read_json(lora).get("base_model_name_or_path"))


def tied_names(folder: str | os.PathLike[str]) -> dict[str, str]:
    """Map each further name of a tied tensor to the name under which the tensor is stored."""
    Manifest.read(Path(folder), lambda name: name == names.RUN).verify()
    return dict(read_json(Path(folder, names.RUN))["tied"])


def verify_model(folder: Path) -> None:
    """Check the files that make a checkpoint a model or an adapter. Other folders may hold links, as the hub's do."""
    if is_checkpoint(folder):
        files = (*names.CONFIGS, names.ADAPTER_WEIGHTS)
        Manifest.read(folder, lambda name: name in files or names.is_foreign_adapter_file(name)).verify()
    elif holds_run(folder):
        refuse_links(folder, lambda name: paddlenlp_files.is_model_file(name) or name.endswith("config.json"))


def companion_files(folder: Path) -> list[str]:
    """Return the files that go with a checkpoint's model. Damaged ones and outside links are skipped with a warning."""
    files = [name for name in _companion_names(folder) if _is_usable(folder, name)]
    # A tokenizer that lacks one of its files, such as its template, would quietly give other tokens.
    return files if has_intact_tokenizer(folder) else [name for name in files if not names.is_tokenizer_file(name)]


def has_intact_tokenizer(folder: Path) -> bool:
    """Return False, with a warning, if a checkpoint has a tokenizer file that is damaged or lies outside it."""
    if not holds_run(folder):
        return True
    return all(_is_usable(folder, name) for name in _companion_names(folder) if names.is_tokenizer_file(name))


def can_use(folder: Path, name: str) -> bool:
    """Return whether an optional file is there. A checkpoint's file must also be intact and lie inside it."""
    return (folder / name).is_file() and (not holds_run(folder) or _is_usable(folder, name))


def _companion_names(folder: Path) -> list[str]:
    found = set(Manifest.open(folder).files if is_checkpoint(folder) else ())
    for parent, folders, files in os.walk(folder):  # It follows no links.
        paths = [Path(parent, name) for name in (*files, *folders)]
        found.update(path.relative_to(folder).as_posix() for path in paths if path.is_symlink() or path.is_file())
    return sorted(name for name in found if not names.is_training_file(name))


def _is_usable(folder: Path, name: str) -> bool:
    manifest = Manifest.open(folder) if is_checkpoint(folder) else None
    if not stays_inside(folder, name):
        fault = "is a link to a place outside the checkpoint"
    elif manifest and name in manifest.files and not manifest.is_intact(name):
        fault = "is missing or damaged"
    elif not (folder / name).is_file():
        fault = "is a link, but not to a file"
    else:
        return True
    warn_once(f"{folder / name} {fault}, so {'the tokenizer' if names.is_tokenizer_file(name) else 'it'} is left out.")
    return False
