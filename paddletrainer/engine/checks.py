"""Refuses what cannot be trained on the layout. All ranks raise the error together, before the first update."""

from collections.abc import Callable, Collection, Iterator

import paddle

from paddletrainer.backend import devices
from paddletrainer.backend.optimizers import needs_whole_parameters
from paddletrainer.distributed.group import Group
from paddletrainer.distributed.layout import Layout
from paddletrainer.distributed.topology import Topology
from paddletrainer.engine.optimizers import Optimizers
from paddletrainer.errors import UserError
from paddletrainer.io.tensor_maps import listed
from paddletrainer.monitoring.messages import warn_once
from paddletrainer.training.protocols import SupportsCheckpointNames, SupportsLaterSharding, offers


def check_built_for(model: paddle.nn.Layer, topology: Topology) -> None:
    """Refuse a model whose layers were split for another layout than that of the Trainer's arguments."""
    for layer in model.sublayers(include_self=True):
        built_for = getattr(layer, "topology", None)  # The built-in models have this attribute.
        group = getattr(layer, "model_parallel_group", None)  # Fleet's parallel layers have this one.
        if isinstance(built_for, Topology) and not _fits(built_for, topology):
            origin = f"the layout {built_for.layout}"
        elif hasattr(group, "nranks") and Group(group).members not in ([], topology.tensor.members):
            origin = f"tensor_parallel_degree={Group(group).size}"
        else:
            if offers(layer, SupportsLaterSharding):
                layer.follow_sharding(topology)
            continue
        raise UserError(
            f"{type(layer).__name__} was built for {origin}, but the Trainer's arguments have the layout "
            f"{topology.layout}. Build the model after these arguments, and before any others."
        )


def _fits(built_for: Topology, topology: Topology) -> bool:
    """Stage 3 can shard any model, but a model that was built for it may hold only this rank's share."""
    needs_stage_3 = built_for.layout.sharding_stage == 3 and topology.layout.sharding_stage != 3
    return _model_split(built_for) == _model_split(topology) and not needs_stage_3


def _model_split(topology: Topology) -> tuple[object, ...]:
    """Return the parts of a topology that a model depends on. Data parallel and sharding do not change it."""
    groups = *topology.inside_layers, topology.pipeline
    return [group.members for group in groups], topology.layout.virtual_stages, topology.layout.sequence_parallel


def check_trainable(model: paddle.nn.Layer, topology: Topology) -> None:
    """Refuse a model with nothing to train. One pipeline stage may be frozen, as long as another is not."""
    trains = any(not parameter.stop_gradient for parameter in model.parameters())
    if not topology.world.gather_numbers([trains]).any():
        raise UserError(
            f"{type(model).__name__} has nothing to train: it has no parameters, or all are frozen. "
            "Set stop_gradient=False on those that should learn."
        )
    warn_of_unsaved_weights(model, topology)
    if not devices.differentiates_frozen_layer_norm():
        _warn_of_frozen_layer_norms(model)


def _warn_of_frozen_layer_norms(model: paddle.nn.Layer) -> None:
    norms = {name: layer for name, layer in model.named_sublayers() if isinstance(layer, paddle.nn.LayerNorm)}
    if frozen := [name for name, norm in norms.items() if norm.weight is not None and norm.weight.stop_gradient]:
        warn_once(
            f"These LayerNorm layers are frozen: {listed(frozen, 3)}. On a CPU, Paddle passes a wrong gradient "
            "through such a layer, so whatever is trained before it, such as an adapter, learns wrongly. "
            "If there is such a part, set stop_gradient=False on their weights, or train on an accelerator."
        )


def unsaved_names(
    model: paddle.nn.Layer, topology: Topology, is_chosen: Callable[[str, paddle.Tensor], bool]
) -> list[str]:
    """Return the chosen parameters of all ranks that no checkpoint would hold. Every rank must call it."""
    parameters = model.named_parameters()
    if not offers(model, SupportsCheckpointNames):
        return []
    kept = model.checkpoint_names()
    here = [name for name, parameter in parameters if name not in kept and is_chosen(name, parameter)]
    return list(dict.fromkeys(name for names in topology.world.gather_objects(here) for name in names))


def warn_of_unsaved_weights(model: paddle.nn.Layer, topology: Topology) -> None:
    """Warn of trainable weights that no checkpoint would hold. Every rank must call it."""
    if unsaved := unsaved_names(model, topology, lambda _, parameter: not parameter.stop_gradient):
        warn_once(
            f"These parameters are not frozen, but they are not saved, so whatever they learn is lost: "
            f"{listed(unsaved, 3)}. A model saves only its checkpoint_names(). "
            "Add them there, or set stop_gradient=True on them."
        )


def warn_of_late_parameters(model: paddle.nn.Layer, known: Collection[str], optimizers: Optimizers) -> None:
    """Warn of parameters that no optimizer holds, if their Paddle names are not among those of the Trainer's start."""
    held = optimizers.parameters()
    added = [name for name, each in model.named_parameters() if not (each.stop_gradient or each.name in known)]
    if late := [name for name in added if name not in held]:
        warn_once(
            f"The optimizer is older than {listed(late, 3)}, so these are not trained. After you resize the vocabulary "
            "or add an adapter, build a new Trainer, and a new optimizer if you have your own."
        )


def check_optimizers(optimizers: Optimizers, topology: Topology) -> None:
    for problems in topology.world.gather_objects(list(_problems(optimizers, topology.layout))):
        if problems:
            raise UserError(problems[0])


def _problems(optimizers: Optimizers, layout: Layout) -> Iterator[str]:
    if layout.is_data_parallel:
        return
    if optimizers.needs_closure:
        yield (
            f"An optimizer that takes a closure, such as LBFGS, needs all weights and gradients on each rank, and "
            f"the layout {layout} divides them. Use data parallel alone, or another optimizer."
        )
    for clip in optimizers.clips:
        if not clip.works_on_shards:
            yield (
                f"{type(clip.rule).__name__} would see only one rank's gradients under the layout {layout}. Use "
                "Paddle's ClipGradByGlobalNorm, ClipGradByNorm or ClipGradByValue, or data parallel alone."
            )
    splits_weights = layout.splits_weights
    for member in optimizers.members if splits_weights else ():
        if needs_whole_parameters(member):
            yield (
                f"{type(member).__name__} needs whole parameters, and the layout {layout} splits "
                "weights. Use data parallel, a pipeline, or sharding stage1 or stage2, or another optimizer."
            )
