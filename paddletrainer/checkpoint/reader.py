"""The whole weights of a checkpoint of any layout, for one process without Paddle."""

import os
from pathlib import Path

from paddletrainer.checkpoint import names
from paddletrainer.checkpoint.manifest import Manifest, is_checkpoint
from paddletrainer.checkpoint.pieces import StoredTensors
from paddletrainer.jsonfile import read_json

__all__ = ["is_checkpoint", "read_weights", "tied_names"]


def read_weights(folder: str | os.PathLike[str]) -> StoredTensors:
    """The tensors by their one-process names, read on demand. All files but the optimizer's are verified first."""
    manifest = Manifest.read(Path(folder))
    manifest.verify(name for name in manifest.files if not name.startswith(f"{names.OPTIMIZER}-"))
    return StoredTensors.open(manifest.rank_files(names.WEIGHTS))


def tied_names(folder: str | os.PathLike[str]) -> dict[str, str]:
    """The further names of tied tensors in the model's state dict, each with the name under which it is stored."""
    return dict(read_json(Path(folder, names.RUN))["tied"])
