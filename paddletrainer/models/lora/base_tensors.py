"""The whole tensors of the base that an adapter's file holds, in peft's terms. Paddle is not needed.

Peft trains those of `modules_to_save`. Any others it just puts in the place of the base's, such as a resized embedding.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from paddletrainer.errors import UserError
from paddletrainer.io.tensor_maps import listed
from paddletrainer.models import families
from paddletrainer.models.config import DecoderConfig
from paddletrainer.models.lora import modules
from paddletrainer.models.lora.config import LoRAConfig
from paddletrainer.models.settings import SettingsReader
from paddletrainer.models.weights import shapes, tables
from paddletrainer.monitoring.messages import warn_once

PEFT_PREFIX = "base_model.model."


@dataclass(frozen=True)
class BaseTensors:
    #: The tensors by our names, as views of the file, and their keys in the file.
    tensors: dict[str, np.ndarray] = field(default_factory=dict)
    keys: Collection[str] = ()
    #: The paths of the modules that further training changes.
    trained_modules: list[str] = field(default_factory=list)
    #: Whether the head of a tied base has become a weight of its own.
    unties: bool = False


def peft_name(name: str, config: DecoderConfig) -> str:
    return PEFT_PREFIX + families.FAMILIES[config.model_type].hugging_face.stored(name)


def find(stored: Collection[str], name: str, config: DecoderConfig) -> str:
    """Return the key under which a file holds a whole tensor, or would hold it."""
    key = peft_name(name, config)
    return wrapped if (wrapped := _inside(key, "base_layer")) in stored else key


def read(path: Path, stored: Mapping[str, np.ndarray], settings: SettingsReader, config: DecoderConfig) -> BaseTensors:
    """Read the base's tensors from the file at `path`, and check them against the settings and the base."""
    expected, transposed, is_tied = shapes.whole_shapes(config), _transposed(config), modules.has_tied_head(config)
    expected |= {shapes.HEAD: expected[shapes.EMBEDDING]} if is_tied else {}
    keys = {name: key for name in expected if (key := find(stored, name, config)) in stored}
    tensors = {name: stored[key].T if name in transposed else stored[key] for name, key in keys.items()}
    for name, array in tensors.items():
        fixed = slice(name in tables.TABLES, None)  # The adapter decides the size of the vocabulary.
        if array.shape[fixed] != expected[name][fixed]:
            raise UserError(f"{path} does not fit the base: {name} is {list(array.shape)}, not {list(expected[name])}.")
    named, keeps_tie = _named_modules(settings, config), settings.flag("ensure_weight_tying")
    # A language model's adapter fits a classifier too, whose head is then new.
    lacking = [name for name in expected if name not in tensors and modules.is_inside(name, named - {modules.SCORE})]
    if lacking:
        raise settings.error("modules_to_save", f"But {path} lacks {listed(lacking)}. Save or copy the adapter again.")
    unties = False
    if is_tied:
        both = [tensors[name] for name in tables.TABLES if name in tensors]
        is_apart = not keeps_tie and not named.isdisjoint({modules.EMBEDDING, modules.HEAD})
        unties = is_apart or (len(both) == 2 and not np.array_equal(both[0], both[1], equal_nan=True))
        if not unties and shapes.HEAD in tensors:
            tensors[shapes.EMBEDDING] = tensors.pop(shapes.HEAD)
    # Beside a resized table, peft stores the two layers of its wrapper once more.
    repeats = [_inside(key, layer) for key in keys.values() for layer in ("modules_to_save", "original_module")]
    if config.classifier:  # It has dropped the language model head, and has said so.
        repeats += [key for key in stored if key.startswith(PEFT_PREFIX + modules.HEAD)]
    return BaseTensors(tensors, {*keys.values(), *repeats}, _trainable(named, config), unties)


def as_stored(tensors: Mapping[str, np.ndarray], config: DecoderConfig, adapted: Collection[str]) -> dict[str, Any]:
    """Return the base's tensors among `tensors` as peft stores them. It wants a tied weight under both names."""
    stored, transposed = {}, _transposed(config)
    for name in filter(tensors.__contains__, shapes.whole_shapes(config)):
        key, array = peft_name(name, config), np.asarray(tensors[name])
        key = _inside(key, "base_layer") if name.rpartition(".")[0] in adapted else key
        stored[key] = array.T if name in transposed else array
        if name == shapes.EMBEDDING and modules.has_tied_head(config):
            stored[peft_name(shapes.HEAD, config)] = array
    return stored


def settings(lora: LoRAConfig, config: DecoderConfig) -> dict[str, Any]:
    """Return what `adapter_config.json` must say about the modules that are trained in full."""
    naming, paths = families.FAMILIES[config.model_type].hugging_face, lora.saved_modules(config)
    names = [naming.stored(path) for path in paths]
    if config.is_multimodal:  # Transformers has classes for the text model and for the whole.
        names += [f"language_{name}" for name in names if name.startswith("model.")]
    keeps_tie = modules.EMBEDDING in paths and modules.has_tied_head(config)
    return ({"modules_to_save": names} if names else {}) | ({"ensure_weight_tying": True} if keeps_tie else {})


def _inside(key: str, layer: str) -> str:
    """Return a tensor's key in one of the layers with which peft wraps its module."""
    return f".{layer}.".join(key.rsplit(".", 1))


def _transposed(config: DecoderConfig) -> set[str]:
    is_transposed = families.FAMILIES[config.model_type].hugging_face.transposed
    return {f"{path}.weight" for path in shapes.projection_shapes(config) if is_transposed}


def _named_modules(settings: SettingsReader, config: DecoderConfig) -> set[str]:
    """Return the paths of `modules_to_save`. Peft lists the names of heads there that the model may not have."""
    names = settings.get("modules_to_save", [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise settings.error("modules_to_save", "It must be a list of names.")
    known = modules.spellings(modules.all_modules(config), config) if names else {}
    return {path for name in names for path in modules.matches("modules_to_save", re.escape(name), known)}


def _trainable(named: set[str], config: DecoderConfig) -> list[str]:
    """Leave out the modules that share a parameter with others, such as a `k_proj` without its `q_proj`."""
    partly = modules.partly_covered(named, config)
    frozen = named & {name.rpartition(".")[0] for group in partly for name in group}
    if frozen:
        warn_once(
            f"The adapter holds all of {listed(sorted(frozen), 3)}, which share a matrix with other projections here. "
            "They are loaded and saved, but further training leaves them frozen."
        )
    return sorted(named - frozen)
