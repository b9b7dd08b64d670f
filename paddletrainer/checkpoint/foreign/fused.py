"""Fused weights under tensor parallel. Each rank holds a slice of gate and one of up, side by side.

A checkpoint stores the ranks' parts one after the other, which is not the order of the whole weight.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from paddletrainer.checkpoint.foreign import adapters
from paddletrainer.engine import Engine
from paddletrainer.errors import UserError
from paddletrainer.io.tensor_maps import listed

# PaddleFormers' classes have no merge functions, but they all give the fused weight this name.
_PADDLEFORMERS_FUSED = ".up_gate_proj."


def rank_ordered(engine: Engine) -> dict[str, np.ndarray]:
    """Return the stored names of the tensors whose parts are not consecutive slices. Every rank must call it.

    Each has the order of columns that makes it whole.
    """
    if (ranks := engine.topology.tensor.size) == 1:
        return {}
    if adapters.is_prefix_model(engine.model):
        return _prefix_orders(engine, ranks)
    found = {}
    merges = _merge_functions(engine.model)
    for name, (_, shard) in engine.stored.weights().items():
        box = shard.boxes[0]
        if box.shape[-1:] == box.whole_shape[-1:]:
            continue
        columns = np.arange(box.whole_shape[-1])
        if name in merges:
            parts = np.split(columns if len(box.shape) == 1 else columns[None], ranks, axis=-1)
            if not np.array_equal(order := np.ravel(merges[name](parts)), columns):
                found[box.name] = order
        elif _PADDLEFORMERS_FUSED in name:
            found[box.name] = _interleaved(len(columns), ranks, parts=2)
    return {name: order for each in engine.topology.world.gather_objects(found) for name, order in each.items()}


def in_order(stored: np.ndarray, order: np.ndarray | None) -> np.ndarray:
    """Return a copy of a stored tensor, with its columns as one process has them."""
    return stored.copy() if order is None else stored.take(order, axis=-1)


def refuse_other_degree(names: Collection[str], stored: int, now: int, folder: Path) -> None:
    if names and stored != now:
        raise UserError(
            f"{folder} was saved with tensor_parallel_degree={stored} and cannot be read with {now}, because the order "
            f"inside these fused weights depends on that degree: {listed(names, 3)}. To change the degree, call "
            "save_model at the old one, and load the result with the model's from_pretrained."
        )


def _interleaved(width: int, ranks: int, parts: int) -> np.ndarray:
    """Return the order that puts all ranks' slices of the first part first, then those of the second, and so on."""
    return np.arange(width).reshape(ranks, parts, -1).swapaxes(0, 1).ravel()


def _prefix_orders(engine: Engine, ranks: int) -> dict[str, np.ndarray]:
    """Each rank reads one stretch of the prefix encoder's output as the keys and values of all its layers."""
    model = engine.model
    layers = model.prefix_encoder.named_sublayers(prefix="prefix_encoder", include_self=True)
    path, last = [(path, layer) for path, layer in layers if hasattr(layer, "weight")][-1]
    width = engine.stored.weights()[f"{path}.weight"].shard.boxes[0].whole_shape[-1]
    order = _interleaved(width, ranks, parts=2 * model.prefix_config.num_hidden_layers)
    return {name: order for name, _ in last.named_parameters(prefix=path)}


def _merge_functions(model: Any) -> dict[str, Callable[[list[np.ndarray]], np.ndarray]]:
    """Return the class's own functions that join the ranks' parts, by the names in the state dict."""
    with suppress(NotImplementedError):
        if adapters.is_adapter(model) and hasattr(model, "lora_split_mapping"):
            names = adapters.names_in_file(model)
            merges = model._get_tensor_parallel_convert_actions(list(names), is_split=False, ignore_error=True)
            return {names[name]: merge for name, merge in merges.items() if name in names}
        if not adapters.is_adapter(model) and hasattr(model, "get_tensor_parallel_convert_actions"):
            names = model.state_dict()
            return model.get_tensor_parallel_convert_actions(model.config, [*names], is_split=False, ignore_error=True)
    return {}
