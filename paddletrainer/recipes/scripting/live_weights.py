"""Reads a model object's weights as they are now, on any layout. Every rank must call these functions."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import astuple
from operator import attrgetter
from typing import Any

import numpy as np

from paddletrainer.distributed.shard import Box
from paddletrainer.engine.sharding.gather_hooks import undo_stage3
from paddletrainer.io import tensor_file
from paddletrainer.io.tensor_maps import LazyTensors
from paddletrainer.models.decoder_model import DecoderModel
from paddletrainer.models.weights.fingerprint import fingerprint, is_sampled, sampled_places


def current_fingerprint(model: DecoderModel) -> str | None:
    """Identify the base and any adapter. A base that is frozen or quantized is still the one that was loaded."""
    if model.lora_config:
        return f"{model.weights_fingerprint}+{fingerprint(sampled_weights(model))}"
    return model.weights_fingerprint if model.quantization else fingerprint(sampled_weights(model))


def sampled_weights(model: DecoderModel) -> Mapping[str, np.ndarray]:
    """Return whole tensors that hold the values which a fingerprint reads, and zeros elsewhere."""
    return _gathered(model, is_sampled, _sampled_part)


def adapter_weights(model: DecoderModel) -> dict[str, np.ndarray]:
    """Return a copy of the whole adapter."""
    return dict(_gathered(model, lambda name: True, lambda box: ...))


def _gathered(model: DecoderModel, wanted: Callable[[str], bool], part: Callable[[Box], Any]) -> LazyTensors:
    """Gather the `part` of each block that checkpoints store. The first rank that holds a block sends it."""
    undo_stage3(model)  # The Trainer that is being built would do so next.
    world, saved = model.topology.world, model.checkpoint_names()
    held = {
        (box.name, box.offset): (box, attrgetter(path)(model))
        for path, boxes in model.weight_boxes().items()
        for box in boxes
        if path in saved and wanted(box.name)
    }
    for earlier in world.gather_objects(list(held))[: world.rank]:
        for name, offset in earlier:
            held.pop((name, tuple(offset)), None)
    mine = [
        (astuple(box), tensor_file.host_view(parameter)[box.local_slices][part(box)].copy())
        for box, parameter in held.values()
    ]
    blocks = defaultdict(list)
    for theirs in world.gather_objects(mine):
        for (name, *extents), values in theirs:
            blocks[name].append((Box(name, *map(tuple, extents)), values))

    def whole(name: str) -> np.ndarray:
        first, values = blocks[name][0]
        array = np.zeros(first.whole_shape, values.dtype)  # Its untouched pages take no memory.
        for box, values in blocks[name]:
            array[box.slices][part(box)] = values
        return array

    return LazyTensors(blocks, whole)


def _sampled_part(box: Box) -> Any:
    """Return the index, within the block, of the values that a fingerprint reads."""
    if (places := sampled_places(box.whole_shape)) is None:
        return ...
    inside = np.transpose(places) - box.offset
    return tuple(inside[((inside >= 0) & (inside < box.shape)).all(axis=1)].T)
