"""Reads the model folders of Hugging Face and PaddleNLP, and writes those of Hugging Face. It needs no Paddle."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from paddletrainer.checkpoint import reader
from paddletrainer.errors import UserError
from paddletrainer.io import tensor_file
from paddletrainer.io.atomic import atomic_file
from paddletrainer.io.json_file import read_json, write_json
from paddletrainer.io.tensor_file import Spec
from paddletrainer.io.tensor_maps import LazyTensors, listed, open_tensors
from paddletrainer.models import families
from paddletrainer.models.config import DecoderConfig
from paddletrainer.models.families.family import Naming
from paddletrainer.models.weights import ernie_layout, shapes, untrained
from paddletrainer.models.weights.paddlenlp_layout import unfused
from paddletrainer.models.weights.stored_forms import dequantized, with_separate_experts
from paddletrainer.models.weights.untrained import UntrainedParts
from paddletrainer.monitoring import messages

_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "model_state.pdparams",
    "model_state.pdparams.index.json",
)
# Older libraries stored these tables, which the model computes from its config.
_DERIVED = (".inv_freq", ".cos_cached", ".sin_cached", ".attn.bias", ".attn.masked_bias", ".position_ids")
_GENERATION_FILE = "generation_config.json"
_COMPARED_ROWS = 1024


def read_config(folder: Path, name: str | None = None, **overrides: Any) -> DecoderConfig:
    """Read the folder's config. `name` is the model's name in messages, and defaults to the folder."""
    stored = read_json(folder / "config.json")
    return families.read_config(stored, overrides, name or str(folder), read_generation(folder))


def read_generation(folder: Path) -> dict[str, Any]:
    """Read the generation settings of a model or an adapter, such as its stop ids."""
    return read_json(folder / _GENERATION_FILE) if reader.can_use(folder, _GENERATION_FILE) else {}


def read_model(folder: str | os.PathLike[str], config: DecoderConfig) -> tuple[DecoderConfig, Mapping[str, np.ndarray]]:
    """Return the config that describes the folder's weights, and those weights as `read_weights` returns them.

    The config is untied if the folder stores a head that differs from the embedding.
    """
    weights, head = _read(Path(folder), config)
    if head is None:
        return config, weights
    messages.warn_once(
        f"{folder} stores a {shapes.HEAD} that differs from its embedding, although tie_word_embeddings is true. "
        "The stored head is used, and the model is loaded and saved with tie_word_embeddings set to false."
    )
    untied = config.replace(tie_word_embeddings=False)
    expected = shapes.whole_shapes(untied)
    _check_specs(Path(folder), {shapes.HEAD: Spec(head.shape, head.dtype)}, {shapes.HEAD: expected[shapes.HEAD]})
    return untied, LazyTensors(expected, lambda name: head if name == shapes.HEAD else weights[name])


def read_weights(folder: str | os.PathLike[str], config: DecoderConfig) -> Mapping[str, np.ndarray]:
    """Return the folder's tensors, with the names and shapes of `shapes.whole_shapes`.

    They are read on demand, in the dtype in which they are stored, and are read-only. A classifier's head is left
    out if the folder holds a language model, or a classifier with another number of labels.
    """
    weights, head = _read(Path(folder), config)
    if head is not None:
        messages.warn_once(f"{folder} has a {shapes.HEAD} of its own, which is not used: the model was built tied.")
    return weights


def read_untrained(folder: Path, config: DecoderConfig) -> UntrainedParts:
    """Return what the folder holds beside the text model, and say what that is."""
    if reader.is_checkpoint(folder):
        path = folder / untrained.CHECKPOINT_FILE
        file = tensor_file.TensorFile(path) if reader.can_use(folder, path.name) else None
        tensors, prefix = (file.all_mapped(), file.metadata.get("text_prefix")) if file else ({}, None)
    else:
        path = _weights_file(folder)
        # The files are kept open, because a run may delete or replace the folder from which it started.
        may_hold_more = ".safetensors" in path.name or ernie_layout.is_ernie(config)
        stored = _open(path, config, keeps_open=True)[0] if may_hold_more else {}
        stored = dequantized(stored, config.float8_block)
        tensors = {name: stored[name] for name in untrained.untrained_names(stored, config)}
        prefix = untrained.text_prefix(stored)
    names = untrained.PROCESSOR_FILES if config.is_multimodal else ()
    files = {name: (folder / name).read_bytes() for name in names if reader.can_use(folder, name)}
    parts = UntrainedParts(tensors, files, prefix if prefix in untrained.TEXT_PREFIXES else untrained.USUAL_PREFIX)
    if tensors:
        messages.notice(
            f"{config.name_or_path or folder} also holds {parts.describe()}. Only the text model is run and trained. "
            "The rest is kept unchanged in what is saved."
        )
    return parts


def write_config(folder: str | os.PathLike[str], config: DecoderConfig, dtype: str) -> None:
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", config.saved_settings(dtype))
    write_generation(folder, config)


def write_generation(folder: Path, config: DecoderConfig) -> None:
    # The key `_from_model_config` would allow transformers to replace these settings with those of config.json.
    if settings := {key: value for key, value in config.generation.items() if key != "_from_model_config"}:
        write_json(folder / _GENERATION_FILE, settings)
    else:
        (folder / _GENERATION_FILE).unlink(missing_ok=True)  # It would give this model the stop ids of another.


def write_model(
    folder: str | os.PathLike[str],
    config: DecoderConfig,
    weights: Mapping[str, np.ndarray],
    dtype: str | None = None,
    rest: UntrainedParts | None = None,
) -> None:
    """Write a folder that transformers loads too, and read only one tensor of `weights` at a time.

    `dtype` defaults to that of the embedding, and routers and norms that are float32 then stay so. `rest` is written
    beside the text model.
    """
    expected, rest = shapes.whole_shapes(config), rest or UntrainedParts()
    if missing := [name for name in expected if name not in weights]:
        raise UserError(f"The weights to be written to {folder} lack {listed(missing)}.")
    host_dtype = weights[shapes.EMBEDDING].dtype if dtype is None else tensor_file.host_dtype(dtype)
    naming = families.FAMILIES[config.model_type].hugging_face
    projections = {f"{part}.weight" for part in shapes.projection_shapes(config)}
    transposed = projections if naming.transposed else set()
    names = {_stored_name(name, naming, rest.text_prefix if config.is_multimodal else None): name for name in expected}
    wide = dict.fromkeys(shapes.float32_tensors(config), np.promote_types(host_dtype, np.float32))
    if dtype is None and host_dtype.itemsize == 2:
        small = expected.keys() - projections - {shapes.EMBEDDING, shapes.HEAD}
        wide |= {name: np.dtype("float32") for name in small if weights[name].dtype == np.float32}
    specs = rest.specs(host_dtype) | {
        stored: Spec(expected[name][:: -1 if name in transposed else 1], wide.get(name, host_dtype))
        for stored, name in names.items()
    }

    def fetch(stored: str) -> np.ndarray:
        name = names.get(stored)
        array = tensor_file.convert(np.asarray(weights[name] if name else rest.tensors[stored]), specs[stored].dtype)
        return array.T if name in transposed else array

    if config.is_multimodal and not rest.has_vision_tower:
        messages.warn_once(
            "The model's config describes a vision tower, but the model was not loaded with one. "
            "So only the text model's weights are saved."
        )
    Path(folder).mkdir(parents=True, exist_ok=True)
    with atomic_file(Path(folder) / _WEIGHT_FILES[0]) as file:
        tensor_file.write(file, specs, fetch, {"format": "pt"})
    rest.write_files(Path(folder))
    write_config(folder, config, "bfloat16" if host_dtype == np.uint16 else host_dtype.name)


def _read(folder: Path, config: DecoderConfig) -> tuple[Mapping[str, np.ndarray], np.ndarray | None]:
    """Return the weights of the config. For a tied config, also return a stored head that is not the embedding."""
    weights, stored = _read_checkpoint(folder, config) if reader.is_checkpoint(folder) else _read_files(folder, config)
    if config.classifier or not config.tie_word_embeddings or shapes.HEAD not in stored:
        return weights, None
    head, embedding = stored[shapes.HEAD], weights[shapes.EMBEDDING]
    if head.shape != embedding.shape and head.T.shape == embedding.shape:  # PaddleNLP stores it either way round.
        head = head.T
    return weights, None if _are_equal(head, embedding) else head


def _read_files(folder: Path, config: DecoderConfig) -> tuple[Mapping[str, np.ndarray], Mapping[str, np.ndarray]]:
    """Return the checked weights, and all stored tensors of the text model."""
    path = _weights_file(folder)
    stored, is_paddlenlp = _open(path, config)
    family = families.FAMILIES[config.model_type]
    is_paddlenlp = is_paddlenlp and any(name.startswith(family.paddlenlp.prefix) for name in stored)
    naming = family.paddlenlp if is_paddlenlp else family.hugging_face
    stored = unfused(stored, config) if is_paddlenlp else _text_model(stored, config)
    expected = _expected_shapes(folder, config, stored)
    keys = {name: _find(naming.stored(name), naming.prefix, stored) for name in expected}
    if config.tie_word_embeddings and keys[shapes.EMBEDDING] not in stored and shapes.HEAD in stored:
        keys[shapes.EMBEDDING] = shapes.HEAD
    _check_names(path, keys, stored, config)
    transposed = {f"{part}.weight" for part in shapes.projection_shapes(config) if naming.transposed}
    if is_paddlenlp and shapes.HEAD in expected and stored[shapes.HEAD].shape == expected[shapes.HEAD][::-1]:
        transposed.add(shapes.HEAD)
    weights = LazyTensors(expected, lambda name: stored[keys[name]].T if name in transposed else stored[keys[name]])
    _check_specs(path, {name: Spec(array.shape, array.dtype) for name, array in weights.items()}, expected)
    return weights, stored


def _open(path: Path, config: DecoderConfig, keeps_open: bool = False) -> tuple[Mapping[str, np.ndarray], bool]:
    """Return the file's tensors, and whether they may be in PaddleNLP's layout."""
    stored, by_paddle = open_tensors(path, keeps_open)
    if ernie_layout.is_used_by(stored):
        return ernie_layout.as_hugging_face(path, stored, config), False
    return stored, by_paddle


def _text_model(stored: Mapping[str, np.ndarray], config: DecoderConfig) -> Mapping[str, np.ndarray]:
    """Return the text model's tensors as if it had been stored alone, with one plain matrix for each projection."""
    plain, prefix = dequantized(stored, config.float8_block), untrained.text_prefix(stored)
    others = set(untrained.untrained_names(plain, config))
    keys = {untrained.plain_name(key, prefix): key for key in plain if key not in others}
    return with_separate_experts(LazyTensors(keys, lambda name: plain[keys[name]]))


def _stored_name(name: str, naming: Naming, text_prefix: str | None) -> str:
    return untrained.nested_name(name, text_prefix) if text_prefix else naming.stored(name)


def _read_checkpoint(folder: Path, config: DecoderConfig) -> tuple[Mapping[str, np.ndarray], Mapping[str, np.ndarray]]:
    stored = reader.read_weights(folder)
    expected = _expected_shapes(folder, config, stored)
    _check_names(folder, {name: name for name in expected}, stored, config)
    _check_specs(folder, stored.specs, expected)
    return LazyTensors(expected, stored.__getitem__) if config.classifier else stored, stored


def _expected_shapes(
    folder: Path, config: DecoderConfig, stored: Mapping[str, np.ndarray]
) -> dict[str, tuple[int, ...]]:
    expected, head = shapes.whole_shapes(config), stored[shapes.SCORE].shape if shapes.SCORE in stored else None
    if head and not config.classifier and shapes.HEAD not in stored:  # Its config.json does not say so.
        raise config.no_language_model_error()
    if config.classifier and head != expected[shapes.SCORE]:
        own = read_config(folder).classifier
        if own is None or own.count != config.classifier.count:  # Otherwise the folder is damaged.
            del expected[shapes.SCORE]
    return expected


def _are_equal(head: np.ndarray, embedding: np.ndarray) -> bool:
    """Compare all values, whatever their dtypes, a few rows at a time."""
    blocks = (slice(start, start + _COMPARED_ROWS) for start in range(0, len(embedding), _COMPARED_ROWS))
    pairs = ([tensor_file.convert(array[rows], "float32") for array in (head, embedding)] for rows in blocks)
    return head.shape == embedding.shape and all(np.array_equal(one, other, equal_nan=True) for one, other in pairs)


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
    """Return the stored name of a tensor. The names have no prefix if the model was saved without its head."""
    return name.removeprefix(prefix) if name not in stored and name.removeprefix(prefix) in stored else name


def _check_names(path: Path, keys: Mapping[str, str], stored: Mapping[str, np.ndarray], config: DecoderConfig) -> None:
    cure = "The config.json beside it must describe these weights."
    if missing := [name for name in keys.values() if name not in stored]:
        raise UserError(f"{path} lacks {listed(missing)}. {cure}")
    used = {*keys.values(), shapes.HEAD, *([shapes.SCORE] if config.classifier else [])}  # A head may be dropped.
    spare = (name for name in stored if name not in used and not name.endswith(_DERIVED))
    # Transformers stores empty matrices in place of a shared expert that the model does not have.
    if unused := [name for name in spare if stored[name].size]:
        raise UserError(f"{path} holds {listed(unused)}, for which the model has no place. {cure}")


def _check_specs(path: Path, found: Mapping[str, Spec], expected: Mapping[str, tuple[int, ...]]) -> None:
    if wrong := [name for name, shape in expected.items() if found[name].shape != shape]:
        differences = (f"{name} is {list(found[name].shape)}, not {list(expected[name])}" for name in wrong)
        raise UserError(f"{path} does not fit the model's config: {listed(differences, 4)}.")
    if unscaled := [name for name, spec in found.items() if spec.dtype == tensor_file.FLOAT8]:
        raise UserError(f"{path} holds {listed(unscaled)} in float8, with no weight_scale_inv. Use the plain weights.")
    if integers := [name for name, (_, dtype) in found.items() if dtype.kind != "f" and dtype != np.uint16]:
        raise UserError(f"{path} holds {listed(integers)} as integers. Use weights that are not quantized.")
