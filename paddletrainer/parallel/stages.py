"""How a model offers its parts to a pipeline, and that offer made for fleet's `PipelineLayer`."""

from collections.abc import Mapping
from typing import Any, Protocol

import paddle
from paddle.distributed.fleet.meta_parallel import PipelineLayer, SharedLayerDesc

from paddletrainer.distributed.topology import Topology
from paddletrainer.errors import UserError

__all__ = ["Stages", "stages_of"]

_LABEL_NAMES = ("labels", "label", "label_ids", "start_positions", "end_positions")
#: Parameters that several pipeline ranks hold a copy of: those ranks, and this rank's copies, if it is among them.
Ties = list[tuple[tuple[int, ...], list[paddle.Tensor]]]


class Stages(Protocol):
    """A model as a chain of `count` stages, of which pipeline rank r holds r, r + degree, and so on."""

    count: int

    def run(self, index: int, hidden: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What stage `index` makes of the one before. Every stage gets the arguments of the model's call."""

    def ties(self) -> Ties:
        """The same sets of ranks, in the same order, on every rank."""


def stages_of(model: paddle.nn.Layer, topology: Topology) -> Stages | None:
    """None for a model that is called as it is."""
    if isinstance(model, PipelineLayer):
        return _FleetStages(model, topology)
    if topology.pipeline.size == 1:
        return None
    if not hasattr(model, "run_stage"):
        raise UserError(
            f"pipeline_parallel_degree is {topology.pipeline.size}, but {type(model).__name__} has no stages. "
            "Build it as fleet's PipelineLayer, or use data parallel or sharding."
        )
    return _OwnStages(model, topology)


class _OwnStages:
    """A layer that holds only this rank's stages, and offers them itself, as the built-in decoder does.

    docs/own-model.md describes `run_stage` and `tied_parameters`.
    """

    def __init__(self, model: Any, topology: Topology) -> None:
        self._model, self._last_rank = model, topology.pipeline.size - 1
        self.count = topology.pipeline.size * topology.layout.virtual_stages

    def run(self, index: int, hidden: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._model.run_stage(index, hidden, *args, **kwargs)

    def ties(self) -> Ties:
        return [((0, self._last_rank), list(getattr(self._model, "tied_parameters", list)()))]


class _FleetStages:
    """The first layer gets the batch's values, and `loss_fn` the last layer's output and the batch's labels."""

    def __init__(self, model: PipelineLayer, topology: Topology) -> None:
        self._model, self._degree = model, topology.pipeline.size
        self._chunks = model.get_num_virtual_stages()
        self.count = self._degree * self._chunks
        _check_fit(model, topology)
        _forget_second_names(model)

    def run(self, index: int, hidden: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs, labels = self._split(args, kwargs)
        chunk = index // self._degree if self._chunks > 1 else None
        output = self._model(hidden if index else inputs, chunk_id=chunk)
        loss_function = self._model._loss_fn[0]
        if index < self.count - 1 or labels is None or loss_function is None:
            return output
        return loss_function(output, labels), output

    def ties(self) -> Ties:
        ranks: dict[str, set[int]] = {}
        for index, layer in enumerate(self._model._layers_desc):
            if isinstance(layer, SharedLayerDesc):
                ranks.setdefault(layer.layer_name, set()).add(self._model.get_stage_from_index(index))
        held = self._model.shared_layers
        return [
            (tuple(sorted(sharing)), held[name].parameters() if name in held else [])
            for name, sharing in ranks.items()
            if len(sharing) > 1
        ]

    def _split(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
        """The first layer's input and the labels, each one value or a tuple."""
        if args:  # a batch of (inputs, labels), as fleet takes it, or inputs alone
            return (args[0], None) if len(args) == 1 else (_packed(args[:-1]), args[-1])
        if hasattr(self._model, "_prepare_pipeline_inputs_func"):  # PaddleNLP's hook
            inputs, labels = self._model._prepare_pipeline_inputs_func(dict(kwargs))
            return inputs, labels
        inputs = tuple(value for name, value in kwargs.items() if name not in _LABEL_NAMES)
        return _packed(inputs), _packed(tuple(kwargs[name] for name in _LABEL_NAMES if name in kwargs))


def _packed(values: tuple[Any, ...]) -> Any:
    return values[0] if len(values) == 1 else values or None


def _forget_second_names(model: PipelineLayer) -> None:
    """Virtual stages list a shared layer once more, under a name that the model does not have in one process."""
    shared = set(map(id, model.shared_layers.values()))
    for chunk in model.get_model_chunks() or ():
        for name in [name for name, layer in chunk._sub_layers.items() if id(layer) in shared]:
            del chunk._sub_layers[name]


def _check_fit(model: PipelineLayer, topology: Topology) -> None:
    name, degree, chunks = type(model).__name__, topology.pipeline.size, model.get_num_virtual_stages()
    if (model._num_stages, model._stage_id) != (degree, topology.pipeline.rank):
        raise UserError(
            f"{name} was built for {model._num_stages} stages, in an order of ranks that does not fit "
            f"pipeline_parallel_degree={degree}. Build it after TrainingArguments, with "
            "topology=fleet.get_hybrid_communicate_group().topology()."
        )
    if topology.layout.virtual_stages not in (1, chunks):
        raise UserError(
            f"virtual_pp_degree is {topology.layout.virtual_stages}, but {name} was built with "
            f"num_virtual_pipeline_stages={chunks}. Make them equal."
        )
    if chunks > 1 and degree == 2:
        raise UserError(
            f"{name} has num_virtual_pipeline_stages={chunks}, but fleet cannot interleave 2 stages. "
            "Use pipeline_parallel_degree=3 or more, or no virtual stages."
        )
    if model._use_dualpipev:
        raise UserError(f"{name} was built with use_dualpipev, a schedule that is not supported. Leave it off.")
