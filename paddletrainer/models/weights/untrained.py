"""What a folder holds beside the text model: a vision tower, or layers for multi-token prediction.

These parts are never run. They are carried along unchanged, so that the saved folder is again the whole model.
"""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from paddletrainer.io import tensor_file
from paddletrainer.io.atomic import atomic_file
from paddletrainer.io.tensor_file import Spec
from paddletrainer.models.config import DecoderConfig
from paddletrainer.models.weights import shapes
from paddletrainer.models.weights.stored_forms import ScaledFloat8

#: A checkpoint keeps the tensors in this file, so that it can be exported without the model that it started from.
CHECKPOINT_FILE = "untrained.safetensors"
#: These say how images are prepared for the vision tower.
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
USUAL_PREFIX = "model.language_model."
#: What takes the place of "model." in the text model's names within a larger model, each with the name of the head.
TEXT_PREFIXES = {USUAL_PREFIX: shapes.HEAD, "language_model.model.": f"language_model.{shapes.HEAD}"}
_PREDICTION = re.compile(r"(model\.)?mtp[._]")
_JOINING = "eh_proj.weight"


@dataclass(frozen=True)
class UntrainedParts:
    #: The tensors by their stored names. They are views of their files, and take no memory until they are saved.
    tensors: Mapping[str, np.ndarray] = field(default_factory=dict)
    #: The contents of the `PROCESSOR_FILES`.
    files: Mapping[str, bytes] = field(default_factory=dict)
    #: Where the text model lies among these tensors, if the model is multimodal.
    text_prefix: str = USUAL_PREFIX

    @property
    def has_vision_tower(self) -> bool:
        return any(map(_is_outside_text_model, self.tensors))

    def describe(self) -> str:
        has_prediction = not all(map(_is_outside_text_model, self.tensors))
        parts = {"a vision tower": self.has_vision_tower, "layers for multi-token prediction": has_prediction}
        return " and ".join(part for part, is_held in parts.items() if is_held)

    def specs(self, dtype: np.dtype) -> dict[str, Spec]:
        """Return how the tensors are saved: as they were stored, except that those in float8 get `dtype`."""
        return {
            name: Spec(array.shape, dtype if isinstance(array, ScaledFloat8) else array.dtype)
            for name, array in self.tensors.items()
        }

    def write_files(self, folder: Path) -> None:
        for name, content in self.files.items():
            with atomic_file(folder / name) as file:
                file.write(content)

    def write_to_checkpoint(self, folder: str | os.PathLike[str], dtype: str) -> None:
        self.write_files(Path(folder))
        if specs := self.specs(tensor_file.host_dtype(dtype)):

            def fetch(name: str) -> np.ndarray:
                return tensor_file.convert(np.asarray(self.tensors[name]), specs[name].dtype)

            with atomic_file(Path(folder, CHECKPOINT_FILE)) as file:
                tensor_file.write(file, specs, fetch, {"text_prefix": self.text_prefix})


def text_prefix(stored: Collection[str]) -> str | None:
    """Return the one of `TEXT_PREFIXES` that the stored names use, if any. A text model saved alone may keep it."""
    return next((prefix for prefix in TEXT_PREFIXES if any(name.startswith(prefix) for name in stored)), None)


def nested_name(name: str, prefix: str = USUAL_PREFIX) -> str:
    """Return the name that a text model's tensor has within a larger model."""
    if name == shapes.SCORE:
        return name
    return TEXT_PREFIXES[prefix] if name == shapes.HEAD else prefix + name.removeprefix("model.")


def plain_name(stored: str, prefix: str | None) -> str:
    """Undo `nested_name`."""
    if prefix and stored.startswith(prefix):
        return "model." + stored.removeprefix(prefix)
    return shapes.HEAD if stored in TEXT_PREFIXES.values() else stored


def untrained_names(stored: Collection[str], config: DecoderConfig) -> list[str]:
    # DeepSeek and GLM number their layers for multi-token prediction like the others. Only those have an eh_proj.
    first, count = config.num_hidden_layers, config.settings.get("num_nextn_predict_layers") or 0
    counted = (f"model.layers.{index}." for index in range(first, first + count))
    layers = (*counted, *(name.removesuffix(_JOINING) for name in stored if name.endswith(_JOINING)))
    return [
        name
        for name in stored
        if _PREDICTION.match(name) or name.startswith(layers) or (config.is_multimodal and _is_outside_text_model(name))
    ]


def _is_outside_text_model(name: str) -> bool:
    own = (*TEXT_PREFIXES, *TEXT_PREFIXES.values(), "model.layers.", "model.embed_tokens.", "model.norm.", shapes.SCORE)
    return not name.startswith(own) and not _PREDICTION.match(name)
