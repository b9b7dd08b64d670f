"""Which tensors a checkpoint holds of a `LoRAModel`, a `PrefixModelForCausalLM` or a wrapper like them."""

import hashlib
import weakref
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from paddletrainer.distributed.layout import Layout
from paddletrainer.engine import Engine
from paddletrainer.io import tensor_file
from paddletrainer.io.tensor_maps import listed
from paddletrainer.monitoring.messages import warn_once
from paddletrainer.training.protocols import ForeignAdapter, ForeignPrefixModel, offers

# A frozen parameter of such a name does not come from the base's files: VeRA draws random matrices, and batch
# normalisation moves its statistics.
_NOT_FROM_BASE = ("lora_", "lokr_", "vera_", "_mean", "_variance")
# A tensor that was once trained or loaded stays in the checkpoints, even if it is frozen now.
_kept: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


def is_adapter(model: Any) -> bool:
    """Return whether the model wraps a base, and its `save_pretrained` writes only what it adds."""
    return offers(model, ForeignAdapter) or (is_prefix_model(model) and hasattr(model, "model"))


def is_prefix_model(model: Any) -> bool:
    return offers(model, ForeignPrefixModel)


def names_in_file(model: Any) -> dict[str, str]:
    """Map the names in an adapter's own file to those in the wrapper's state dict. Other models have none."""
    if not is_adapter(model):
        return {}
    names = {id(tensor): name for name, tensor in reversed(model.state_dict().items())}
    own = model.prefix_encoder.state_dict() if is_prefix_model(model) else model.get_trainable_state_dict()
    return {name: names[id(tensor)] for name, tensor in own.items()}


def checkpoint_names(model: Any) -> set[str]:
    """Return the names of all tensors that building the wrapper on the same base would not bring back."""
    settings = getattr(model, "lora_config", None)
    changes_base = getattr(settings, "pissa", False) or getattr(settings, "loraga", False)
    frozen = set() if changes_base else {id(each) for each in model.parameters() if each.stop_gradient}
    keep(model, names_in_file(model).values())
    for name, tensor in model.state_dict().items():
        if id(tensor) not in frozen or name.rpartition(".")[2].startswith(_NOT_FROM_BASE):
            keep(model, [name])
    return _kept[model]


def keep(model: Any, names: Iterable[str]) -> None:
    _kept.setdefault(model, set()).update(names)


def mark_initialized(model: Any) -> None:
    """Keep PiSSA, which decomposes each weight at its first forward pass, from doing so to loaded weights."""
    for layer in model.sublayers():
        if getattr(layer, "pissa", False) and hasattr(layer, "apply_pissa"):
            layer.apply_pissa = True


def warn_of_loading(model: Any, layout: Layout) -> None:
    """Name the cases in which the class's own `from_pretrained` gives another model without an error."""
    settings = getattr(model, "lora_config", None) if is_adapter(model) else None
    if getattr(settings, "pissa", False):
        warn_once(
            "LoRAModel.from_pretrained loses what a PiSSA adapter has learned, at the first forward pass. Build the "
            "LoRAModel as for training, call it once, and then give the saved tensors to its model.set_state_dict."
        )
    if getattr(settings, "loraga", False) and layout.splits_model:
        warn_once(
            "The LoRA-GA adapter of a split model is saved without its starting values, so it fits only the changed "
            "base. A checkpoint holds that base. Keep one, and load it with the Trainer."
        )


def warn_of_order(reordered: Collection[str]) -> None:
    """PaddleNLP cuts a prefix, and the `lora_B` of a fused weight, into consecutive slices for the tensor ranks."""
    if reordered:
        warn_once(
            "The adapter is saved in the order of one process, so load it without tensor parallel: from_pretrained "
            f"may split {listed(reordered, 1)} wrongly. To continue under tensor parallel, resume from a checkpoint."
        )


def base_fingerprint(engine: Engine) -> str:
    """Return a digest of the matrices that checkpoints leave out. Every rank must call it.

    It counts the negative values in the first and the last row of each. That count is the same on every layout and in
    every float dtype. The last row of an embedding is often a new token's, which each start draws again.
    """
    kept, counts = checkpoint_names(engine.model), Counter[str]()
    for name, (tensor, shard) in engine.stored.weights().items():
        is_base_matrix = name not in kept and all(len(box.whole_shape) == 2 for box in shard.boxes)
        if is_base_matrix and shard.owner and tensor.is_floating_point():
            for box, values in shard.cut(tensor_file.host_view(tensor)):
                for row in (end - box.offset[0] for end in (0, box.whole_shape[0] - 1)):
                    if 0 <= row < len(values):
                        counts[box.name] += int(np.signbit(tensor_file.convert(values[row], "float32")).sum())
    whole = sum(map(Counter, engine.topology.world.gather_objects(dict(counts))), Counter[str]())
    return hashlib.sha256(repr(sorted(whole.values())).encode()).hexdigest()[:16]
