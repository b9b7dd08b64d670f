"""Fleet's stage 3, used for slicing, gathering and freeing weights. When to do so is up to the caller."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle
from paddle.distributed.fleet.meta_parallel.sharding import group_sharded_stage3 as stage3

from paddletrainer import tensorfile
from paddletrainer.distributed.group import Group
from paddletrainer.engine.gradients import alias
from paddletrainer.engine.masters import stand_in
from paddletrainer.engine.running import running_tensors
from paddletrainer.errors import UserError

__all__ = ["SlicedWeights"]

#: Parameters of up to this many elements stay whole. Fleet's default, 2**20, would not divide a small model at all.
SMALL = 1024


class SlicedWeights:
    """Frees a model's large parameters, and keeps this rank's slice of each. Gathering is collective."""

    def __init__(self, model: paddle.nn.Layer, group: Group) -> None:
        self._group = group
        self._slicer = _Slicer(model, group)
        self._flow = stage3.TaskFlow(full_param={}, full_grad={}, use_calc={})
        for tensor in (*model.parameters(), *model.buffers()):
            if tensor in self:
                tensor.set_value = partial(self._set_value, tensor)
            elif tensor._is_initialized():
                _move(tensor, paddle.get_device())

    def __contains__(self, parameter: Any) -> bool:
        return id(parameter) in self._slicer.slices

    def slice_of(self, parameter: paddle.Tensor) -> tuple[paddle.Tensor, tuple[int, int]]:
        """The slice, and where it lies in the flattened and padded parameter."""
        return self._slicer.slices[id(parameter)], self._slicer._param2buffer[parameter.name][self._group.rank]

    def is_whole(self, parameter: paddle.Tensor) -> bool:
        return parameter.status == "all"

    @paddle.no_grad()
    def gather(self, parameter: paddle.Tensor) -> None:
        """Make the parameter whole, until each `gather` has had its `release`."""
        if not self.is_whole(parameter):
            parameter.fw_storage = alias(self._slicer.slices[id(parameter)])  # fleet clears what it sends
        sizes = self._slicer._param2buffer_size
        stage3._allgather_buffer([parameter], self._group.native, sizes, True, self._flow, sync_wait=True)

    @paddle.no_grad()
    def release(self, parameter: paddle.Tensor) -> None:
        stage3._release_param([parameter], self._slicer._param2buffer, self._group.rank, self._flow)
        parameter.fw_storage = None  # a copy of the slice

    def make_whole(self, parameter: paddle.Tensor) -> None:
        """For good, in host memory."""
        self.gather(parameter)
        whole = parameter.detach().clone().cpu()
        self.release(parameter)
        whole._share_buffer_to(parameter)
        parameter.status = "all"
        del parameter.set_value

    def _set_value(self, parameter: paddle.Tensor, value: Any) -> None:
        """Stands in for the parameter's own, which `set_state_dict` calls too, and which needs its memory."""
        whole = tensorfile.to_host(value) if isinstance(value, paddle.Tensor) else np.asarray(value)
        if whole.shape != tuple(parameter.shape):
            raise UserError(f"{parameter.name} has the shape {list(parameter.shape)}, not {list(whole.shape)}.")
        piece, (start, stop) = self.slice_of(parameter)
        mine = whole.reshape(-1)[start:stop]
        tensorfile.assign(piece, np.pad(mine, (0, piece.size - mine.size)))


class _Slicer(stage3.GroupShardedStage3):
    """The wrapper without its hooks, gradient buffers and optimizer, which the engine's own replace."""

    def __init__(self, model: paddle.nn.Layer, group: Group) -> None:
        self.__dict__.update(slices={}, _running={id(tensor) for tensor in running_tensors(model, stored_only=False)})
        optimizer = SimpleNamespace(_parameter_list=[], _param_groups=[], _grad_clip=None, step=None)
        device = paddle.get_device().partition(":")[0]
        super().__init__(model, optimizer, group.native, device=device, segment_size=SMALL, pretrain_sync_models=False)

    def _flatten_layer_params(self, layer: paddle.nn.Layer, parameters: list[paddle.Tensor]) -> None:
        large = [each for each in parameters if each.size > SMALL and id(each) not in self._running]
        if unfit := [each.dtype for each in large if each.dtype not in stage3.align]:
            raise UserError(
                f"sharding=stage3 divides weights of float32, float16 and bfloat16, but {type(layer).__name__} has one "
                f"of {unfit[0]}. Use sharding=stage2."
            )
        super()._flatten_layer_params(layer, large)

    @paddle.no_grad()
    def _param_storage(self, parameter: paddle.Tensor, size: int) -> None:
        self._optim._master_weights = {}  # fleet's go unused
        super()._param_storage(parameter, size)
        # On a CPU, fleet's slice is a view that would keep the whole weight alive.
        self.slices[id(parameter)] = stand_in(parameter, parameter.fw_storage.clone())
        parameter.fw_storage = None

    def _unused(self, *arguments: Any) -> None:
        pass

    _check_main_grad = _handle_unslice_params = _register_forward_hooks = _register_backward_hooks = _unused


def _move(tensor: paddle.Tensor, device: str) -> None:
    """A model for stage 3 may be built in host memory, so that no device ever holds all of it."""
    if device != "cpu" and tensor.place.is_cpu_place():
        tensor.detach().cuda()._share_buffer_to(tensor)
