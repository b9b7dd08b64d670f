"""The labels of an adapter that makes a classifier of its base. Peft stores the head, but nothing that describes it."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from paddletrainer.checkpoint.names import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from paddletrainer.errors import UserError
from paddletrainer.io.json_file import read_json, write_json
from paddletrainer.io.tensor_file import TensorFile
from paddletrainer.models.config import DecoderConfig
from paddletrainer.models.labels import CLASSIFIER, read_labels
from paddletrainer.models.settings import SettingsReader
from paddletrainer.models.weights import shapes

#: It is not called config.json, which would make other tools take the folder for a whole model.
FILE = "classifier_config.json"


def settings_of(config: DecoderConfig) -> dict[str, Any]:
    return config.labels.settings() | {"pad_token_id": config.pad_token_id}


def write(folder: str | os.PathLike[str], config: DecoderConfig) -> None:
    write_json(Path(folder, FILE), settings_of(config))


def is_classifier(folder: Path | None) -> bool:
    """Return whether `folder` holds an adapter that brings the head of a classifier."""
    path = folder and folder / ADAPTER_CONFIG
    return path is not None and path.is_file() and read_json(path).get("task_type") == "SEQ_CLS"


def stated(folder: Path) -> dict[str, Any]:
    """Return the settings that are stored beside the adapter. Peft's own adapters have none."""
    if not (folder / FILE).is_file():
        return {}
    settings = SettingsReader(read_json(folder / FILE), str(folder / FILE))
    own = read_labels(settings).settings() | {"pad_token_id": settings.count("pad_token_id", None, least=-1)}
    settings.ignore(["label2id"])
    settings.refuse_the_rest()
    return own


def read(folder: Path, with_weights: Callable[[], Path | None]) -> dict[str, Any]:
    """Return the settings that the adapter changes in its base's config. `with_weights` may download the adapter."""
    if own := stated(folder):
        return own | {"architectures": [CLASSIFIER]}
    stored = TensorFile((with_weights() or folder) / ADAPTER_WEIGHTS)
    if not (name := next((name for name in stored if name.endswith(f".{shapes.SCORE}")), None)):
        raise UserError(f"The adapter in {folder} has the task_type SEQ_CLS, but no {shapes.SCORE}. Save it again.")
    return {"num_labels": len(stored[name]), "architectures": [CLASSIFIER]}
