"""Fused weights under tensor parallel. Each rank holds a slice of gate and one of up, side by side.

A checkpoint stores the ranks' parts one after the other, which is not the order of the whole weight.
"""

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from paddletrainer.checkpoint.foreign import adapters
from paddletrainer.engine import Engine
from paddletrainer.errors import UserError
from paddletrainer.io.tensor_maps import listed

_FUSED_NAMES = {"paddleformers": ".up_gate_proj.", "paddlenlp": ".gate_up_fused_proj."}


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
    weights = engine.stored.weights()
    by_name = named_as_fused(engine.model, weights)  # PaddleFormers' classes have no merge functions.
    for name, (_, shard) in weights.items():
        box = shard.boxes[0]
        if box.shape[-1:] == box.whole_shape[-1:]:
            continue
        columns = np.arange(box.whole_shape[-1])
        if merge := merges.get(_layer(name)):
            parts = np.split(columns if len(box.shape) == 1 else columns[None], ranks, axis=-1)
            if not np.array_equal(order := np.ravel(merge(parts)), columns):
                found[box.name] = order
        elif name in by_name:
            found[box.name] = _interleaved(len(columns), ranks, parts=2)
    return {name: order for each in engine.topology.world.gather_objects(found) for name, order in each.items()}


def in_order(stored: np.ndarray, order: np.ndarray | None) -> np.ndarray:
    """Return a copy of a stored tensor, with its columns as one process has them."""
    return stored.copy() if order is None else stored.take(order, axis=-1)


def named_as_fused(model: Any, names: Iterable[str]) -> set[str]:
    """Return the names that the model's library gives to fused weights. In a user's own layers they mean nothing."""
    kinds = {kind for layer in model.sublayers(include_self=True) for kind in type(layer).__mro__}
    libraries = {kind.__module__.partition(".")[0] for kind in kinds}
    marks = [mark for library, mark in _FUSED_NAMES.items() if library in libraries]
    return {name for name in names if any(mark in name for mark in marks)}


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
    """Return the class's own functions that join the ranks' parts of a weight, by the path of its layer.

    They order the layer's bias and `lora_B` too. A `LoRAModel`'s own functions do not know of fusing.
    """
    base = model.model if adapters.is_adapter(model) else model
    with suppress(NotImplementedError):
        if hasattr(base, "get_tensor_parallel_convert_actions"):
            tensors = base.state_dict()
            merges = base.get_tensor_parallel_convert_actions(
                base.config, [*tensors], is_split=False, ignore_error=True
            )
            by_id = {id(tensors[name]): merge for name, merge in merges.items() if name in tensors}
            return {_layer(name): by_id[id(each)] for name, each in model.state_dict().items() if id(each) in by_id}
    return {}


def _layer(name: str) -> str:
    return name.rpartition(".")[0]
