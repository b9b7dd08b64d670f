"""Converts ERNIE 4.5 from the layout of Paddle's own libraries to that of Hugging Face."""

import functools
from collections.abc import Callable, Mapping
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
    tensors = unfused(stored, config)

    def read(name: str, half: int | None = None) -> np.ndarray:
        array = tensors[name] if half is None else np.array_split(tensors[name], 2, axis=-1)[half]
        if name == shapes.HEAD:  # The libraries differ in which way round they store it.
            return array if array.shape[1:] == (config.hidden_size,) else array.T
        return array.T if name.endswith(".weight") and ".embed_tokens." not in name else array

    readers: dict[str, Callable[[], np.ndarray]] = {}
    for name in tensors:
        plain = "model." + name.removeprefix(_PREFIX) if name.startswith(_PREFIX) else name
        if _FUSED in name:
            readers[plain.replace(_FUSED, ".gate_proj.")] = functools.partial(read, name, 0)
            readers[plain.replace(_FUSED, ".up_proj.")] = functools.partial(read, name, 1)
        else:
            readers[plain] = functools.partial(read, name)
    return LazyTensors(readers, lambda name: readers[name]())


def adapter_as_paddlenlp(path: Path, stored: Mapping[str, np.ndarray], config: DecoderConfig) -> dict[str, np.ndarray]:
    """Convert an adapter that PaddleFormers has saved. The parts of a fused projection share its `lora_A`."""
    if not is_ernie(config):
        raise UserError(
            f"{path} is an adapter in the layout of PaddleFormers, which is not implemented for {config.model_type}. "
            "Merge it with `paddleformers-cli export`."
        )
    tensors = {}
    for name, array in unfused(stored, config).items():
        name = _PREFIX + name.removeprefix("model.") if name.startswith("model.") else name
        if _FUSED in name:
            halves = [array] * 2 if name.endswith(".lora_A") else np.array_split(array, 2, axis=-1)
            tensors[name.replace(_FUSED, ".gate_proj.")], tensors[name.replace(_FUSED, ".up_proj.")] = halves
        else:
            tensors[name] = array
    return tensors
