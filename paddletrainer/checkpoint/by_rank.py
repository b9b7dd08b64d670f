"""Optimizer state that differs from rank to rank and is no block of a whole tensor, such as factored moments.

Nothing says how to join or cut it. So each rank stores its own, and only the same layout can take it up.
"""

import collections
from typing import Any

from paddletrainer.checkpoint import values
from paddletrainer.checkpoint.agreement import together
from paddletrainer.engine import Engine

__all__ = ["collect"]


def collect(engine: Engine) -> tuple[list[str], dict[str, Any]]:
    """What differs, in words for a message, and this rank's `slots` and `extras` of it. Every rank must call it."""
    world, layout = engine.topology.world, engine.topology.layout
    if layout.processes == layout.data:  # all ranks make the same update
        return [], {}
    with together(world):
        slots = _uncut_slots(engine)
        extras, kinds = engine.stored.extras(), " and ".join(engine.stored.optimizer_kinds())
        labels = {(name, slot): f"{slot} of {engine.replicas.whole_names[name]}" for name, slot in slots}
        extras_label = f"the state_dict of {kinds}"
        digests = {labels[key]: values.digest(tensor, kinds) for key, tensor in slots.items()}
        digests[extras_label] = values.digest(extras, kinds)
    seen = collections.defaultdict(set)
    for report in world.gather_objects(digests):
        for label, digest in report.items():
            seen[label].add(digest)
    differing = {label for label, found in seen.items() if len(found) > 1}
    own: dict[str, Any] = {"extras": extras} if extras_label in differing else {}
    for (name, slot), tensor in slots.items():
        if labels[name, slot] in differing:
            own.setdefault("slots", {}).setdefault(name, {})[slot] = tensor
    return sorted(differing), own


def _uncut_slots(engine: Engine) -> dict[tuple[str, str], Any]:
    """Those that are not cut as their parameter is."""
    shards = engine.shards()
    return {
        (name, slot): held.tensor
        for name, slots in engine.stored.slots().items()
        for slot, held in slots.items()
        if held.shard is None and (shards[name].is_split or shards[name].flat_range)
    }
