"""Reads and writes the folders of LoRA adapters. Paddle is not needed."""

import math
import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from paddletrainer.checkpoint.names import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from paddletrainer.errors import UserError
from paddletrainer.io import tensor_file
from paddletrainer.io.json_file import read_json, write_json
from paddletrainer.io.tensor_maps import LazyTensors, listed, open_tensors
from paddletrainer.models import families
from paddletrainer.models.config import DecoderConfig
from paddletrainer.models.lora import base_tensors, fused_experts
from paddletrainer.models.lora.base_tensors import PEFT_PREFIX
from paddletrainer.models.lora.config import LoRAConfig
from paddletrainer.models.lora.modules import MAGNITUDE, of_all_experts
from paddletrainer.models.lora.stored_adapter import Adapter
from paddletrainer.models.settings import SettingsReader
from paddletrainer.models.specs.quantization import NF4, Quantization
from paddletrainer.models.weights import adapter_labels, ernie_layout, hub, shapes, untrained
from paddletrainer.models.weights.folder import read_generation, write_generation
from paddletrainer.models.weights.paddlenlp_layout import unfused
from paddletrainer.monitoring.messages import warn_once

_PADDLENLP_CONFIG = "lora_config.json"
_PADDLENLP_FILES = ("peft_model.safetensors.index.json", "peft_model.safetensors", "lora_model_state.pdparams")
# Which layers are adapted is read from the tensors, so the settings that choose them are ignored.
_IGNORED_SETTINGS = """
    auto_mapping base_model_name_or_path dtype exclude_modules fan_in_fan_out head_dim
    inference_mode layers_pattern layers_to_transform megatron_core merge_weights qalora_group_size revision
    runtime_config scaling target_modules task_type tensor_model_parallel_size tensor_parallel_degree use_quick_lora
""".split()  # noqa: SIM905
# The weights file's metadata says whether the base was tied. Peft would warn of an unknown key in the config.
_TIED = "tie_word_embeddings"
# It also says how the base was quantized, if it was.
_ALGORITHM, _BLOCK_SIZE = "weight_quantize_algo", "qlora_weight_blocksize"
_NEW_TOKENS = "new_token_ids"


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file() or (folder / _PADDLENLP_CONFIG).is_file()


def base_of(folder: Path) -> str | None:
    """Return the name or folder of the base, if `folder` holds an adapter and no model of its own."""
    if not is_adapter(folder) or any(folder.glob("model.safetensors*")) or any(folder.glob("model_state*")):
        return None
    path = _config_file(folder)
    base = read_json(path).get("base_model_name_or_path")
    if not base or not isinstance(base, str):
        raise UserError(f"{path} has no base_model_name_or_path. Give the base model, and this folder as its adapter.")
    return base


def revision_of(folder: Path, base: str) -> str | None:
    """Return the revision of `base` on which the adapter was trained, if it names that model and pins it."""
    path = _config_file(folder)
    settings = SettingsReader(read_json(path), str(path))
    if not isinstance(revision := settings.get("revision", None), str | None):
        raise settings.error("revision", "It must be the text of a branch, a tag or a commit.")
    return revision if revision and settings.get("base_model_name_or_path", None) == base else None


def was_trained_tied(folder: Path | None) -> bool:
    """Return whether this project trained the adapter without its base's stored head, if the base has one."""
    if folder is None or not (folder / ADAPTER_WEIGHTS).is_file():
        return False
    if mark := tensor_file.TensorFile(folder / ADAPTER_WEIGHTS).metadata.get(_TIED):
        return mark == "true"
    # Earlier releases wrote no mark, and never untied a base. Unlike peft, they did not write this key.
    return "inference_mode" not in read_json(_config_file(folder))


def vocabulary_size(folder: Path, config: DecoderConfig) -> int:
    """Return the rows of the embedding that the adapter holds, or else those of the base's."""
    stored = (
        _as_of_text_model(open_tensors(folder / ADAPTER_WEIGHTS)[0]) if (folder / ADAPTER_WEIGHTS).is_file() else {}
    )
    key = base_tensors.find(stored, shapes.EMBEDDING, config)
    return len(stored[key]) if key in stored else config.vocab_size


def read_adapter(name_or_folder: str | os.PathLike[str], config: DecoderConfig) -> Adapter:
    """Read an adapter of peft or of PaddleNLP, and check it against its base's config."""
    folder = hub.resolve(name_or_folder)
    if adapter_labels.is_classifier(folder) and not config.classifier:
        raise config.no_language_model_error()
    config_file = _config_file(folder)
    reader = SettingsReader(read_json(config_file), str(config_file))
    settings = _read_settings(reader)
    by_peft = config_file.name == ADAPTER_CONFIG
    path = _weights_file(folder, (ADAPTER_WEIGHTS,) if by_peft else _PADDLENLP_FILES)
    stored = open_tensors(path)[0]
    if by_peft:
        stored = _as_of_text_model(stored)
    elif ernie_layout.is_used_by(stored):
        stored = ernie_layout.adapter_as_paddlenlp(path, stored, config)
    else:
        stored = unfused(stored, config)
    if by_peft and config.mixture:
        settings, stored = fused_experts.with_separate_experts(settings, stored, reader, config.mixture.routed)
    own = base_tensors.read(path, stored, reader, config) if by_peft else base_tensors.BaseTensors()
    reader.refuse_the_rest()
    metadata = tensor_file.TensorFile(path).metadata if by_peft else {}
    if not config.tie_word_embeddings and metadata.get(_TIED) == "true":
        warn_once(f"The adapter in {folder} was trained with a tied head, but this model has a head of its own.")
    tensors, used = _read_factors(path, stored, settings, config, by_peft)
    unused = [name for name in stored if name not in used and name not in own.keys]
    if unused or not tensors:
        found = f"{listed(unused)}, for which the model has no place" if unused else "no tensors"
        raise UserError(f"{path} holds {found}. Only adapters on the projections of this base can be loaded.")
    paths = [name.removesuffix(".lora_A") for name in tensors if name.endswith(".lora_A")]
    settings = replace(settings, target_modules=paths, modules_to_save=own.trained_modules or None)
    new_ids = [int(word) for word in metadata.get(_NEW_TOKENS, "").split() if word.isdecimal()]
    generation, quantization = read_generation(folder), _quantization(metadata)
    return Adapter(settings, tensors | own.tensors, generation, quantization, own.unties, new_ids)


def write_adapter(
    folder: str | os.PathLike[str],
    config: DecoderConfig,
    lora: LoRAConfig,
    tensors: Mapping[str, np.ndarray],
    quantization: Quantization | None = None,
    new_token_ids: Collection[int] = (),
) -> None:
    """Write an adapter as peft does, with all of the base's tensors that are among `tensors`.

    A PiSSA adapter becomes a plain one of twice its rank, for the unchanged base.
    """
    stored: dict[str, np.ndarray] = {}
    for path in (targets := lora.targets(config)):
        if lora.use_dora:
            stored[_peft_name(f"{path}.{MAGNITUDE}", config)] = np.asarray(tensors[f"{path}.{MAGNITUDE}"])
        a, b = (np.asarray(tensors[f"{path}.lora_{side}"]) for side in "AB")
        if lora.pissa:
            a = np.concatenate([a, tensors[f"{path}.start_A"]], axis=1)
            b = np.concatenate([b, tensors[f"{path}.start_B"]], axis=0)
        stored |= {_peft_name(f"{path}.lora_A", config): a.T, _peft_name(f"{path}.lora_B", config): b.T}
    if config.mixture and config.model_type in fused_experts.ONLY_FUSED:
        stored = fused_experts.with_fused_experts(stored, config.mixture.routed.count)
    stored |= base_tensors.as_stored(tensors, config, set(targets))
    if config.is_multimodal:
        # Peft skips the names that its class lacks. Transformers has classes for the text model and for the whole.
        inner = {key.removeprefix(PEFT_PREFIX): key for key in stored if key.startswith(f"{PEFT_PREFIX}model.")}
        stored |= {PEFT_PREFIX + untrained.nested_name(name): stored[key] for name, key in inner.items()}
    Path(folder).mkdir(parents=True, exist_ok=True)
    metadata = {"format": "pt", _TIED: str(config.tie_word_embeddings).lower()}
    if quantization:
        metadata |= {_ALGORITHM: quantization.algorithm, _BLOCK_SIZE: str(quantization.block_size)}
    if new_token_ids:
        metadata[_NEW_TOKENS] = " ".join(map(str, sorted(new_token_ids)))
    tensor_file.save(Path(folder) / ADAPTER_WEIGHTS, stored, metadata)
    write_adapter_config(folder, config, lora)


def write_adapter_config(folder: str | os.PathLike[str], config: DecoderConfig, lora: LoRAConfig) -> None:
    naming = families.FAMILIES[config.model_type].hugging_face
    rank = 2 * lora.r if lora.pissa else lora.r
    targets, is_fused = lora.targets(config), config.model_type in fused_experts.ONLY_FUSED
    of_experts = {of_all_experts(path) for path in targets} - {*targets}
    if len({path.rpartition(".")[2] for path in of_experts} & {"gate_proj", "up_proj"}) == 1 and not is_fused:
        warn_once(
            "The adapter covers only one of the experts' gate_proj and up_proj. Transformers 5 joins the two, so peft "
            "cannot load the adapter there. Merge it with export, or adapt both."
        )
    # Peft doubles the rank when it joins those two projections, which would change the scale of rsLoRA.
    rslora = lora.rslora and not of_experts
    alpha = round(lora.scale * (math.sqrt(rank) if rslora else rank), 12)
    base = config.name_or_path
    Path(folder).mkdir(parents=True, exist_ok=True)
    settings = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if config.classifier else "CAUSAL_LM",
        "base_model_name_or_path": str(Path(base).resolve()) if base and Path(base).is_dir() else base,
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": lora.lora_dropout,
        "use_rslora": rslora,
        "target_modules": _short_names(targets, config),
        "fan_in_fan_out": not naming.transposed,
        "bias": "none",
    }
    settings |= base_tensors.settings(lora, config) | ({"use_dora": True} if lora.use_dora else {})
    if is_fused:
        settings["target_modules"] = _short_names([path for path in targets if path == of_all_experts(path)], config)
        settings |= fused_experts.fused_settings(targets, rank, alpha)
    if config.is_multimodal:  # The vision tower has projections of the same names.
        settings["exclude_modules"] = r".*\.(vision_tower|visual)\..*"
    write_json(Path(folder) / ADAPTER_CONFIG, settings | ({"revision": config.revision} if config.revision else {}))
    write_generation(Path(folder), config)


def _quantization(metadata: Mapping[str, str]) -> Quantization | None:
    """Read the base's quantization. It serves only for messages, so one that is not known here is no error."""
    with suppress(KeyError, ValueError, UserError):
        algorithm, block_size = metadata[_ALGORITHM], metadata[_BLOCK_SIZE]
        return Quantization(algorithm, int(block_size)) if algorithm == NF4 else Quantization(algorithm)
    return None


def _short_names(targets: list[str], config: DecoderConfig) -> list[str]:
    """Return peft's names for the targets: their last words, unless those would match others too."""
    naming = families.FAMILIES[config.model_type].hugging_face
    last_words = {path: naming.stored(path).rpartition(".")[2] for path in shapes.projection_shapes(config)}
    words = {last_words[path] for path in targets}
    is_exact = sum(word in words for word in last_words.values()) == len(targets)
    # Transformers 4 has a layer for each expert, and version 5 one for all of them.
    paths = dict.fromkeys([*targets, *map(of_all_experts, targets)])
    prefix = "model." if config.is_multimodal else ""  # Peft matches the ends of names, and those fit both classes.
    return sorted(words) if is_exact else [naming.stored(path).removeprefix(prefix) for path in paths]


def _peft_name(name: str, config: DecoderConfig) -> str:
    return base_tensors.peft_name(name, config) + ("" if name.endswith(MAGNITUDE) else ".weight")


def _as_of_text_model(stored: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
    """Name the tensors of an adapter for a multimodal model as those of an adapter for its text model."""
    inner = {key.removeprefix(PEFT_PREFIX): key for key in stored}
    prefix = untrained.text_prefix(inner)
    keys = {key.removesuffix(name) + untrained.plain_name(name, prefix): key for name, key in inner.items()}
    return LazyTensors(keys, lambda key: stored[keys[key]])


def _config_file(folder: Path) -> Path:
    if not is_adapter(folder):
        raise UserError(
            f"{folder} holds no {ADAPTER_CONFIG} or {_PADDLENLP_CONFIG}. Give the folder of a LoRA adapter."
        )
    return folder / (ADAPTER_CONFIG if (folder / ADAPTER_CONFIG).is_file() else _PADDLENLP_CONFIG)


def _weights_file(folder: Path, names: Sequence[str]) -> Path:
    if found := [folder / name for name in names if (folder / name).is_file()]:
        return found[0]
    raise UserError(f"{folder} holds an adapter's settings, but not its weights: {names[-1]} is missing.")


def _read_settings(settings: SettingsReader) -> LoRAConfig:
    settings.choice("peft_type", "LORA")
    settings.choice("bias", "none")
    # Peft's other ways to start an adapter change its base.
    settings.choice("init_lora_weights", True, False, "gaussian", "eva", "orthogonal")
    config = LoRAConfig(
        r=settings.count("r"),
        lora_alpha=settings.number("lora_alpha", 8),
        lora_dropout=settings.rate("lora_dropout"),
        rslora=settings.flag("use_rslora") | settings.flag("rslora"),
        lora_plus_scale=settings.number("lora_plus_scale", 1.0),
        use_dora=settings.flag("use_dora"),
    )
    # Both libraries write every variant that they have, with those that are not in use switched off.
    settings.ignore([*_IGNORED_SETTINGS, *(key for key, value in settings.values.items() if not value)])
    return config


def _read_factors(
    path: Path, stored: Mapping[str, np.ndarray], settings: LoRAConfig, config: DecoderConfig, by_peft: bool
) -> tuple[dict[str, np.ndarray], set[str]]:
    """Return the adapter's own tensors by our names, and their keys in the file."""
    family = families.FAMILIES[config.model_type]
    tensors, used = {}, set()
    for part, (inputs, outputs) in shapes.projection_shapes(config).items():
        sizes = {"lora_A": (inputs, settings.r), "lora_B": (settings.r, outputs), MAGNITUDE: (outputs,)}
        names = [f"{part}.{kind}" for kind in sizes if settings.use_dora or kind != MAGNITUDE]
        places = [_peft_name(name, config) if by_peft else family.paddlenlp.stored(name) for name in names]
        if any(place in stored for place in places):
            used.update(places)
            for name, place, shape in zip(names, places, sizes.values(), strict=False):
                tensors[name] = _matrix(path, stored, place, shape, transposed=by_peft)
    return tensors, used


def _matrix(
    path: Path, stored: Mapping[str, np.ndarray], name: str, shape: tuple[int, ...], transposed: bool
) -> np.ndarray:
    if name not in stored:
        raise UserError(f"{path} lacks {name}. Save or copy the adapter again.")
    array = stored[name].T if transposed else stored[name]
    if array.shape != shape:
        raise UserError(
            f"{path} does not fit the base and the adapter's rank: {name} is {list(array.shape)}, not {list(shape)}."
        )
    return np.array(array)
