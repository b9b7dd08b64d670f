"""A model in stages, behind the call of an ordinary one."""

from collections.abc import Callable
from typing import Any

import paddle
from paddle.distributed.fleet.meta_parallel.pp_utils import p2p_communication as p2p
from paddle.distributed.fleet.meta_parallel.pp_utils.utils import dict_to_tuple_helper, tuple_to_dict_helper

from paddletrainer.distributed.topology import Topology
from paddletrainer.errors import UserError
from paddletrainer.nested import map_leaves
from paddletrainer.objective import collect_loss_parts, report_loss_parts
from paddletrainer.parallel.stages import Stages, stages_of

__all__ = ["StagedModel", "staged"]


def staged(model: paddle.nn.Layer, topology: Topology) -> paddle.nn.Layer:
    """What the Trainer calls in place of `model`, which is `model` itself unless it runs in stages."""
    stages = stages_of(model, topology)
    return model if stages is None else StagedModel(model, stages, topology)


class _StageDone(BaseException):
    """Leaves `compute_loss` on a stage that has no loss. The user's `except Exception` must not catch it."""


class StagedModel(paddle.nn.Layer):
    """A call, made on all ranks of the pipeline, passes through every stage and returns the outputs on each."""

    def __init__(self, model: paddle.nn.Layer, stages: Stages, topology: Topology) -> None:
        super().__init__()
        self._layers = model  # the name under which Paddle's wrappers hold theirs
        self.stages = stages
        self._topology = topology
        # During `run_stage`: the stage's index and input, until the model's call takes them.
        self._pending: list[tuple[int, Any]] | None = None

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("_layers"), name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._pending is not None:
            return self._one_stage(self._pending, args, kwargs)
        if self._topology.pipeline.size > 1:
            return self._across_ranks(args, kwargs)
        hidden = None
        for index in range(self.stages.count):
            hidden = self.stages.run(index, hidden, args, kwargs)
        return hidden

    def run_stage(self, index: int, hidden: Any, compute_loss: Callable[[], paddle.Tensor]) -> Any:
        """The output of one stage, or on the last one the loss.

        Every stage runs `compute_loss` as far as its call of the model, so all see the same arguments. Only the last
        goes on from there.
        """
        self._pending = [(index, hidden)]
        try:
            loss = compute_loss()
            if self._pending:
                raise UserError("Under a pipeline, compute_loss must call the model that it is given.")
            return loss
        except _StageDone as done:
            return _sendable(done.args[0])
        finally:
            self._pending = None

    def _one_stage(self, pending: list[tuple[int, Any]], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not pending:
            raise UserError(
                "Under a pipeline, compute_loss can call the model only once. "
                "Join its inputs into one batch, or set pipeline_parallel_degree=1."
            )
        index, hidden = pending.pop()
        output = self.stages.run(index, hidden, args, kwargs)
        if index < self.stages.count - 1:
            raise _StageDone(output)
        return output

    @paddle.no_grad()
    def _across_ranks(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        group, last = self._topology.pipeline, self.stages.count - 1
        p2p.initialize_p2p_groups(self._topology.hcg, enable_partial_send_recv=False)
        link = p2p.P2pHelper(use_cache=False)
        with collect_loss_parts() as parts:
            for index in range(group.rank, self.stages.count, group.size):
                hidden, _ = tuple_to_dict_helper(link.recv_forward(pp_first_stage=index == 0))
                output = self.stages.run(index, hidden, args, kwargs)
                if index < last:
                    link.send_forward(dict_to_tuple_helper(_sendable(output)), pp_last_stage=False)
        for parts_of_stage in group.gather_objects(parts):
            report_loss_parts(parts_of_stage)
        return group.broadcast_object(output, source=group.size - 1)


def _sendable(output: Any) -> Any:
    """A stage's output in the form that fleet sends."""

    def contiguous(tensor: Any) -> paddle.Tensor:
        if not isinstance(tensor, paddle.Tensor):
            raise UserError(f"A pipeline stage returned a {type(tensor).__name__}. Only tensors pass between stages.")
        return tensor.contiguous()

    output = map_leaves(contiguous, output)
    return tuple(output) if isinstance(output, list) else output
