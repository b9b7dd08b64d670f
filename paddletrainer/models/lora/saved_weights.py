"""The weights of the base that belong to an adapter, because they are trained in full or were loaded with it."""

import contextlib
from collections import ChainMap
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import paddle

from paddletrainer.errors import UserError
from paddletrainer.io import tensor_file
from paddletrainer.io.tensor_maps import LazyTensors, listed
from paddletrainer.models.layers.base import SpecLayer
from paddletrainer.models.layers.storage import fill, gather
from paddletrainer.models.lora.modules import FACTORS
from paddletrainer.monitoring.messages import warn_once

if TYPE_CHECKING:
    from paddletrainer.models.decoder_model import DecoderModel

_ORIGINAL = "original."


class SavedWeights:
    """Knows which of this rank's base weights an adapter stores. A parameter goes by the name of its first tensor.

    The base's own values stay in frozen copies, so that the adapter can be turned off. These are the layers in the
    model's `originals`. They never run, so sharding stage 3 divides them and does not gather them.
    """

    def __init__(self) -> None:
        #: The weights that have such a copy, and those that the user has unfrozen without naming them.
        self._copied: set[str] = set()
        self._unfrozen: set[str] = set()
        self._watched: dict[str, paddle.Tensor] = {}
        self._is_disabled = False

    def add(self, model: "DecoderModel", names: Collection[str], trained: Collection[str]) -> None:
        """Make the whole tensors `names` part of the adapter, and unfreeze those in `trained`."""
        names, trained = set(names), set(trained)
        for layer, attribute, name in list(_base_weights(model)):
            parameter = getattr(layer, attribute)
            if any(box.name in names for box in layer.boxes[attribute]):
                self._copied.add(name)
                if attribute in dict(layer.named_parameters(include_sublayers=False)):  # A buffer is never trained.
                    _copy(model, layer, attribute)
                    parameter.stop_gradient = name not in trained
            self._watched[name] = parameter
        if model.deferred_weights is not None and (copied := self._tensors(model)):
            model.deferred_weights = (with_originals(group, copied) for group in model.deferred_weights)

    def load(self, model: "DecoderModel", wholes: Mapping[str, np.ndarray]) -> None:
        """Put stored tensors in the place of the base's. They may cover a fused parameter only in part."""
        if model.deferred_weights is not None:
            model.deferred_weights = _overlaid(model.deferred_weights, wholes)
            return
        for layer, attribute, _ in _base_weights(model):
            parameter, boxes = getattr(layer, attribute), layer.boxes[attribute]
            if any(are_stored := [box.name in wholes for box in boxes]):
                rest = {} if all(are_stored) else gather(parameter, boxes, model.topology.tensor)
                fill(parameter, boxes, {**rest, **wholes})

    def note_unfrozen(self) -> None:
        """Remember the weights that are being trained, so that they are saved even if they are frozen again."""
        self._unfrozen.update(name for name, parameter in self._watched.items() if not parameter.stop_gradient)

    def holds(self) -> set[str]:
        if self._is_disabled:
            raise UserError("The adapter is turned off, so the model cannot be saved. Save it outside lora.disabled.")
        self.note_unfrozen()
        return self._copied | self._unfrozen

    def to_load(self, stored: Collection[str]) -> set[str]:
        """Return the weights to take from a checkpoint. Others may have been unfrozen when that was saved."""
        if lacking := sorted(name for name in self.holds() - self._copied if name not in stored):
            warn_once(f"The checkpoint lacks {listed(lacking, 3)}, which you have unfrozen. Their values are kept.")
        found = {name for name in self._watched if name in stored}
        self._unfrozen |= found
        return self._copied | found

    @contextlib.contextmanager
    def disabled(self, model: "DecoderModel") -> Iterator[None]:
        """Give the layers the base's weights inside the block."""
        self.note_unfrozen()
        if without_copy := sorted(self._unfrozen - self._copied):
            warn_once(
                f"You have unfrozen {listed(without_copy, 3)}, so they keep what they have learned while the adapter "
                "is turned off. Name them in modules_to_save, which keeps the base's values too."
            )
        originals = {each.path: each.weight for each in getattr(model, "originals", {}).values()}
        places = [(layer, attribute, name) for layer, attribute, name in _base_weights(model) if name in originals]
        trained = [getattr(layer, attribute) for layer, attribute, _ in places]
        was_disabled, self._is_disabled = self._is_disabled, bool(originals)
        for layer, attribute, name in places:
            setattr(layer, attribute, originals[name])
        try:
            yield
        finally:
            self._is_disabled = was_disabled
            for (layer, attribute, _), parameter in zip(places, trained, strict=True):
                setattr(layer, attribute, parameter)

    def _tensors(self, model: "DecoderModel") -> list[str]:
        held = (layer.boxes[attribute] for layer, attribute, name in _base_weights(model) if name in self._copied)
        return [box.name for boxes in held for box in boxes]


def with_originals(wholes: Mapping[str, np.ndarray], names: Collection[str]) -> Mapping[str, np.ndarray]:
    """Return `wholes` with the values for the frozen copies of `names`, unless it has those already."""
    sources = {_ORIGINAL + name: name for name in names if name in wholes} | {name: name for name in wholes}
    return LazyTensors(sources, lambda name: wholes[sources[name]])


def _overlaid(
    groups: Iterable[Mapping[str, np.ndarray]], wholes: Mapping[str, np.ndarray]
) -> Iterator[Mapping[str, np.ndarray]]:
    """Yield the groups with `wholes` in the place of their own tensors, and then those that no group has."""
    rest = dict(wholes)
    for group in groups:
        yield ChainMap({name: rest.pop(name) for name in wholes if name in group}, group)  # type: ignore[arg-type]
    yield rest


def _base_weights(model: "DecoderModel") -> Iterator[tuple[SpecLayer, str, str]]:
    """Yield each weight's layer, attribute and name. A tied weight has two layers."""
    for layer in model.sublayers():
        for attribute, boxes in layer.boxes.items() if isinstance(layer, SpecLayer) else ():
            if not (boxes[0].name.startswith(_ORIGINAL) or boxes[0].name.endswith(FACTORS)):
                yield layer, attribute, boxes[0].name


def _copy(model: "DecoderModel", layer: SpecLayer, attribute: str) -> None:
    parameter, boxes = getattr(layer, attribute), layer.boxes[attribute]
    holder = SpecLayer(layer.spec, boxes[0].name, layer.region, parameter.dtype)
    holder.add_zeros({"weight": [replace(box, name=_ORIGINAL + box.name) for box in boxes]})
    holder.weight.stop_gradient, holder.weight.is_expert = True, getattr(parameter, "is_expert", False)
    holder.weight.is_firstly_shared = getattr(parameter, "is_firstly_shared", True)
    if model.deferred_weights is None:
        tensor_file.assign(holder.weight, tensor_file.host_view(parameter))
    else:
        holder.weight.awaits_values = True
    if not hasattr(model, "originals"):
        model.originals = paddle.nn.LayerDict()
    model.originals[boxes[0].name.replace(".", "_")] = holder
