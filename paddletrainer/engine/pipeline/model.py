"""Wraps a model that runs in pipeline stages, so that it can be called like any other."""

from collections.abc import Mapping
from typing import Any

import paddle
from paddle.distributed.fleet.meta_parallel import PipelineLayer

from paddletrainer.backend import pipeline
from paddletrainer.backend.nested import map_leaves
from paddletrainer.distributed.topology import Topology
from paddletrainer.engine.accumulation import StepFunctions
from paddletrainer.engine.loss_parts import collect_loss_parts, report_loss_parts
from paddletrainer.engine.pipeline.links import StageLinks
from paddletrainer.errors import UserError
from paddletrainer.training.protocols import ForeignAdapter, SupportsStages, offers

_LABEL_NAMES = ("labels", "label", "label_ids", "start_positions", "end_positions")
#: For each set of tied weights: the pipeline ranks that hold a copy, and this rank's copies if it is one of them.
Ties = list[tuple[tuple[int, ...], list[paddle.Tensor]]]


def staged(model: paddle.nn.Layer, topology: Topology) -> paddle.nn.Layer:
    """Return the layer that the Trainer calls. It is `model` itself, unless that runs in stages."""
    if isinstance(model, PipelineLayer):
        return StagedModel(model, _FleetStages(model, topology), topology)
    if topology.pipeline.size == 1:
        return model
    if offers(model, ForeignAdapter) and isinstance(base := model.model, PipelineLayer):
        return StagedModel(model, _FleetStages(base, topology), topology)
    if not offers(model, SupportsStages):
        raise UserError(
            f"pipeline_parallel_degree is {topology.pipeline.size}, but {type(model).__name__} has no stages. "
            "Build it as fleet's PipelineLayer, or use data parallel or sharding."
        )
    return StagedModel(model, _OwnStages(model, topology), topology)


class _StageDone(BaseException):
    """Stops an overridden `compute_loss` on a stage that has no outputs to give it. `except Exception` misses it."""


class StagedModel(paddle.nn.Layer):
    """All pipeline ranks call it together. The call passes through every stage, and each rank gets the outputs."""

    def __init__(self, model: paddle.nn.Layer, stages: "_OwnStages | _FleetStages", topology: Topology) -> None:
        super().__init__()
        self._layers = model  # Paddle's own wrappers use this name, and scripts read it.
        #: A chain of `count` stages. Pipeline rank r holds the stages r, r + degree, and so on.
        self.stages = stages
        self._topology = topology
        if topology.pipeline.size > 1:
            self.links = StageLinks(topology)
        # During `train_stage`, this holds the stage's index, its input and whether to interrupt, until `forward` runs.
        self._pending: list[tuple[int, Any, bool]] | None = None

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("_layers"), name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._pending is not None:
            return self._one_stage(args, kwargs)
        if self._topology.pipeline.size > 1:
            return self._across_ranks(args, kwargs)
        hidden = None
        for index in range(self.stages.count):
            hidden = self.stages.run(index, hidden, args, kwargs)
        return hidden

    def train_stage(self, index: int, hidden: Any, inputs: Any, steps: StepFunctions) -> Any:
        """Run one stage on a micro-batch. Return its output, or on the last stage the loss.

        Only an overridden `compute_loss` knows the arguments of its call of the model. So every stage must run that
        method as far as the call, and all but the last must then interrupt it.
        """
        is_last = index == self.stages.count - 1
        forward = None if is_last else steps.forward
        self._pending = [(index, hidden, not is_last and forward is None)]
        try:
            result = _sendable(forward(inputs)) if forward else steps.loss(inputs)
            if self._pending:
                raise UserError("Under a pipeline, compute_loss must call the model that it is given.")
            return result
        except _StageDone as done:
            return _sendable(done.args[0])
        finally:
            self._pending = None

    def _one_stage(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._pending:
            raise UserError(
                "Under a pipeline, compute_loss can call the model only once. "
                "Join its inputs into one batch, or set pipeline_parallel_degree=1."
            )
        index, hidden, must_interrupt = self._pending.pop()
        output = self.stages.run(index, hidden, args, kwargs)
        if must_interrupt:
            raise _StageDone(output)
        return output

    @paddle.no_grad()
    def _across_ranks(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        group, last = self._topology.pipeline, self.stages.count - 1
        with collect_loss_parts() as parts:
            for index in range(group.rank, self.stages.count, group.size):
                hidden = self.links.receive_input().wait() if index else None
                output = self.stages.run(index, hidden, args, kwargs)
                if index < last:
                    self.links.send_output(_sendable(output)).wait()
        for parts_of_stage in group.gather_objects(parts):
            report_loss_parts(parts_of_stage)
        return group.broadcast_object(output, source=group.size - 1)


def _sendable(output: Any) -> Any:
    """Return a stage's output in the form that can be sent."""

    def contiguous(tensor: Any) -> paddle.Tensor:
        if not isinstance(tensor, paddle.Tensor):
            raise UserError(f"A pipeline stage returned a {type(tensor).__name__}. Only tensors pass between stages.")
        return tensor.contiguous()

    output = map_leaves(contiguous, output)
    return tuple(output) if isinstance(output, list) else output


class _OwnStages:
    """The stages of a layer that has `run_stage` and `tied_parameters`, which docs/own-model.md describes."""

    def __init__(self, model: Any, topology: Topology) -> None:
        self._model, self._last_rank = model, topology.pipeline.size - 1
        self.count = topology.pipeline.size * topology.layout.virtual_stages

    def run(self, index: int, hidden: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run stage `index` on the output of the previous one. Every stage gets the arguments of the model's call."""
        return self._model.run_stage(index, hidden, *args, **kwargs)

    def ties(self) -> Ties:
        """Return the tied weights. Every rank lists the same sets of ranks in the same order."""
        return [((0, self._last_rank), list(getattr(self._model, "tied_parameters", list)()))]


class _FleetStages:
    """The stages of a `PipelineLayer`. Its first layer gets the inputs, and its `loss_fn` gets the labels."""

    def __init__(self, model: PipelineLayer, topology: Topology) -> None:
        self._model, self._degree = model, topology.pipeline.size
        self._chunks = model.get_num_virtual_stages()
        self.count = self._degree * self._chunks
        self._settings = pipeline.PipelineSettings(model)
        _check_fit(model, self._settings, topology)
        pipeline.remove_duplicate_names(model)
        # Fleet's recompute needs this group on an accelerator only, so a script that was tried on CPUs may lack it.
        if topology.hcg and model.recompute_ctx is not None and not model.recompute_ctx.get("mp_group"):
            model.recompute_ctx = model.recompute_ctx | {"mp_group": topology.hcg.get_model_parallel_group()}

    def run(self, index: int, hidden: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs, labels = self._split(args, kwargs)
        chunk = index // self._degree if self._chunks > 1 else None
        output = self._model(hidden if index else inputs, chunk_id=chunk)
        loss_function = self._settings.loss_function
        if index < self.count - 1 or labels is None or loss_function is None:
            return output
        return loss_function(output, labels), output

    def ties(self) -> Ties:
        held = self._model.shared_layers
        return [
            (tuple(sorted(sharing)), held[name].parameters() if name in held else [])
            for name, sharing in self._settings.shared_ranks.items()
            if len(sharing) > 1
        ]

    def _split(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
        """Return the input of the first layer and the labels. Each is one value or a tuple."""
        if args:  # The batch is (inputs, labels), as fleet takes it, or the inputs alone.
            return (args[0], None) if len(args) == 1 else (_packed(args[:-1]), args[-1])
        if self._settings.split_batch:
            return self._settings.split_batch(dict(kwargs))
        inputs = tuple(value for name, value in kwargs.items() if name not in _LABEL_NAMES)
        return _packed(inputs), _packed(tuple(kwargs[name] for name in _LABEL_NAMES if name in kwargs))


def _packed(values: tuple[Any, ...]) -> Any:
    return values[0] if len(values) == 1 else values or None


def _check_fit(model: PipelineLayer, settings: pipeline.PipelineSettings, topology: Topology) -> None:
    name, degree, chunks = type(model).__name__, topology.pipeline.size, model.get_num_virtual_stages()
    if (settings.degree, settings.rank) != (degree, topology.pipeline.rank):
        raise UserError(
            f"{name} was built for {settings.degree} stages, in an order of ranks that does not fit "
            f"pipeline_parallel_degree={degree}. Build it after TrainingArguments, with "
            "topology=fleet.get_hybrid_communicate_group().topology()."
        )
    if topology.layout.virtual_stages not in (1, chunks):
        raise UserError(
            f"virtual_pp_degree is {topology.layout.virtual_stages}, but {name} was built with "
            f"num_virtual_pipeline_stages={chunks}. Make them equal."
        )
    if settings.uses_dualpipev:
        raise UserError(f"{name} was built with use_dualpipev, a schedule that is not supported. Leave it off.")
