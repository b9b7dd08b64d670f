"""Model folders: Hugging Face's and PaddleNLP's are read, and Hugging Face's is written. Paddle is not needed."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from paddletrainer import logs, tensorfile
from paddletrainer.checkpoint import reader
from paddletrainer.errors import UserError
from paddletrainer.jsonfile import read_json, write_json
from paddletrainer.models import families, shapes
from paddletrainer.models.config import DecoderConfig
from paddletrainer.models.paddlenlp_layout import unfused
from paddletrainer.tensorfile import Spec
from paddletrainer.tensormaps import LazyTensors, listed, open_tensors

__all__ = ["read_config", "read_weights", "write_config", "write_model"]

_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "model_state.pdparams",
    "model_state.pdparams.index.json",
)
# Tables that older libraries stored, and that follow from the config.
_DERIVED = (".inv_freq", ".cos_cached", ".sin_cached", ".attn.bias", ".attn.masked_bias", ".position_ids")


def read_config(folder: Path, name: str | None = None, **overrides: Any) -> DecoderConfig:
    """The folder's config. `name` is what the user calls the model, if not by its folder."""
    generation = folder / "generation_config.json"
    defaults = read_json(generation) if generation.is_file() else {}
    return families.read_config(read_json(folder / "config.json"), overrides, name or str(folder), defaults)


def read_weights(folder: str | os.PathLike[str], config: DecoderConfig) -> Mapping[str, np.ndarray]:
    """The folder's tensors under the names and in the orientation of `shapes.whole_shapes`, checked against them.

    They are read on demand, in the dtype in which they are stored, and are read-only.
    """
    if reader.is_checkpoint(folder):
        return _read_checkpoint(Path(folder), config)
    path = _weights_file(Path(folder))
    stored, by_paddle = open_tensors(path)
    family = families.FAMILIES[config.model_type]
    by_paddle = by_paddle and any(name.startswith(family.paddlenlp.prefix) for name in stored)
    naming = family.paddlenlp if by_paddle else family.hugging_face
    stored = unfused(stored, config) if by_paddle else stored
    expected = shapes.whole_shapes(config)
    places = {name: _find(naming.stored(name), naming.prefix, stored) for name in expected}
    if config.tie_word_embeddings and places[shapes.EMBEDDING] not in stored and shapes.HEAD in stored:
        places[shapes.EMBEDDING] = shapes.HEAD
    _check_names(path, places, stored, config)
    transposed = {f"{part}.weight" for part in shapes.projection_shapes(config) if naming.transposed}
    transposed |= {shapes.HEAD} if by_paddle else set()
    weights = LazyTensors(expected, lambda name: stored[places[name]].T if name in transposed else stored[places[name]])
    _check_specs(path, {name: Spec(array.shape, array.dtype) for name, array in weights.items()}, expected)
    return weights


def write_config(folder: str | os.PathLike[str], config: DecoderConfig, dtype: str) -> None:
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    settings = config.to_dict() | {"dtype": dtype, "tie_word_embeddings": config.tie_word_embeddings}
    if not config.joint_qkv:  # The default of transformers may exceed a small model's heads.
        settings["num_key_value_heads"] = config.num_key_value_heads
    if "torch_dtype" in settings:
        settings["torch_dtype"] = dtype
    write_json(folder / "config.json", settings)
    if config.generation:
        write_json(folder / "generation_config.json", config.generation)


def write_model(
    folder: str | os.PathLike[str], config: DecoderConfig, weights: Mapping[str, np.ndarray], dtype: str | None = None
) -> None:
    """Write a folder that transformers loads too, looking up one tensor of `weights` at a time.

    `dtype` defaults to that of the embedding.
    """
    expected = shapes.whole_shapes(config)
    if missing := [name for name in expected if name not in weights]:
        raise UserError(f"The weights to be written to {folder} lack {listed(missing)}.")
    host_dtype = weights[shapes.EMBEDDING].dtype if dtype is None else tensorfile.host_dtype(dtype)
    naming = families.FAMILIES[config.model_type].hugging_face
    transposed = {f"{part}.weight" for part in shapes.projection_shapes(config) if naming.transposed}
    names = {naming.stored(name): name for name in expected}
    specs = {
        stored: Spec(expected[name][:: -1 if name in transposed else 1], host_dtype) for stored, name in names.items()
    }

    def fetch(stored: str) -> np.ndarray:
        array = tensorfile.convert(np.asarray(weights[names[stored]]), host_dtype)
        return array.T if names[stored] in transposed else array

    Path(folder).mkdir(parents=True, exist_ok=True)
    with tensorfile.replacing(Path(folder) / _WEIGHT_FILES[0]) as file:
        tensorfile.write(file, specs, fetch, {"format": "pt"})
    write_config(folder, config, "bfloat16" if host_dtype == np.uint16 else host_dtype.name)


def _read_checkpoint(folder: Path, config: DecoderConfig) -> Mapping[str, np.ndarray]:
    stored, expected = reader.read_weights(folder), shapes.whole_shapes(config)
    _check_names(folder, {name: name for name in expected}, stored, config)
    _check_specs(folder, stored.specs, expected)
    return stored


def _weights_file(folder: Path) -> Path:
    for name in _WEIGHT_FILES:
        if (folder / name).is_file():
            return folder / name
    if any(folder.glob("model_state.[tp]p*.pdparams")):
        cure = "Its weights are split by rank: have PaddleNLP save them whole, with merge_tensor_parallel=True."
    elif any(folder.glob("pytorch_model*.bin")):
        cure = "PyTorch's pickles are not read: have transformers load the model and save it again."
    else:
        cure = "To start from random weights, use from_config, or set continue_training to false."
    raise UserError(f"{folder} holds no weights (model.safetensors, model_state.pdparams, or an index). {cure}")


def _find(name: str, prefix: str, stored: Mapping[str, np.ndarray]) -> str:
    """A model that was saved without its head has no prefix."""
    return name.removeprefix(prefix) if name not in stored and name.removeprefix(prefix) in stored else name


def _check_names(
    path: Path, places: Mapping[str, str], stored: Mapping[str, np.ndarray], config: DecoderConfig
) -> None:
    cure = "The config.json beside it must describe these weights."
    if missing := [place for place in places.values() if place not in stored]:
        raise UserError(f"{path} lacks {listed(missing)}. {cure}")
    used = {*places.values(), shapes.HEAD}
    if unused := [name for name in stored if name not in used and not name.endswith(_DERIVED)]:
        raise UserError(f"{path} holds {listed(unused)}, for which the model has no place. {cure}")
    if config.tie_word_embeddings and shapes.HEAD in stored:
        head, embedding = stored[shapes.HEAD], stored[places[shapes.EMBEDDING]]
        if not np.array_equal(head[:8], embedding[:8]):
            logs.warn_once(f"{path} has a {shapes.HEAD} of its own, which is not used: tie_word_embeddings is true.")


def _check_specs(path: Path, found: Mapping[str, Spec], expected: Mapping[str, tuple[int, ...]]) -> None:
    if wrong := [name for name, shape in expected.items() if found[name].shape != shape]:
        differences = (f"{name} is {list(found[name].shape)}, not {list(expected[name])}" for name in wrong)
        raise UserError(f"{path} does not fit the model's config: {listed(differences, 4)}.")
    if integers := [name for name, (_, dtype) in found.items() if dtype.kind != "f" and dtype != np.uint16]:
        raise UserError(f"{path} holds {listed(integers)} as integers. Use weights that are not quantized.")
