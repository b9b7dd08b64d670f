"""Converts ERNIE 4.5 from the layout of Paddle's own libraries to that of Hugging Face."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from paddletrainer.errors import UserError
from paddletrainer.io.tensor_maps import LazyTensors
from paddletrainer.models import families
from paddletrainer.models.config import DecoderConfig
from paddletrainer.models.weights import shapes
from paddletrainer.models.weights.paddlenlp_layout import unfused

_PREFIX = "ernie."
#: Despite its name, the gate's columns come first.
_FUSED = ".up_gate_proj."


def is_ernie(config: DecoderConfig) -> bool:
    return families.FAMILIES[config.model_type].paddlenlp.prefix == _PREFIX


def is_used_by(stored: Mapping[str, np.ndarray]) -> bool:
    return any(_FUSED in name for name in stored)


def as_hugging_face(path: Path, stored: Mapping[str, np.ndarray], config: DecoderConfig) -> Mapping[str, np.ndarray]:
    """Convert all tensors of the file, also those of the layers for multi-token prediction."""
    if not is_ernie(config):
        raise UserError(
            f"{path} is in the layout of PaddleFormers, which is not implemented for {config.model_type}. "
            "Have PaddleFormers save the model with save_to_hf=True."
        )
    tensors = _gate_and_up_apart(unfused(stored, config))
    keys = {"model." + key.removeprefix(_PREFIX) if key.startswith(_PREFIX) else key: key for key in tensors}

    def read(name: str) -> np.ndarray:
        array = tensors[keys[name]]
        if name == shapes.HEAD:  # The libraries differ in which way round they store it.
            return array if array.shape[1:] == (config.hidden_size,) else array.T
        return array.T if name.endswith(".weight") and ".embed_tokens." not in name else array

    return LazyTensors(keys, read)


def adapter_as_paddlenlp(path: Path, stored: Mapping[str, np.ndarray], config: DecoderConfig) -> dict[str, np.ndarray]:
    """Convert an adapter that PaddleFormers has saved."""
    if not is_ernie(config):
        raise UserError(
            f"{path} is an adapter in the layout of PaddleFormers, which is not implemented for {config.model_type}. "
            "Merge it with `paddleformers-cli export`."
        )
    tensors = _gate_and_up_apart(unfused(stored, config))
    return {_PREFIX + key.removeprefix("model.") if key.startswith("model.") else key: tensors[key] for key in tensors}


def _gate_and_up_apart(stored: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
    """Halve each fused tensor, whatever its width, as experts have their own. The halves share a `lora_A`."""
    parts = ".gate_proj.", ".up_proj."
    sources = {key.replace(_FUSED, part): (key, half) for key in stored for half, part in enumerate(parts)}

    def read(name: str) -> np.ndarray:
        key, half = sources[name]
        is_whole = _FUSED not in key or key.endswith(".lora_A")
        return stored[key] if is_whole else np.array_split(stored[key], 2, axis=-1)[half]

    return LazyTensors(sources, read)
