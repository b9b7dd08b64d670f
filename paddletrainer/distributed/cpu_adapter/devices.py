"""The places where fleet takes an accelerator for granted."""

import functools
import importlib
from types import ModuleType
from typing import Any

import paddle
from paddle.base import core
from paddle.distributed.fleet.utils import recompute

__all__ = ["install"]

#: Fleet's padding on a GPU. With the 4096 bytes that it uses on a CPU, a small weight would lie wholly on rank 0.
_ALIGNMENT = 256


class _Overlay:
    """A module with a few names replaced, seen only by the fleet module that it is given to."""

    def __init__(self, module: Any, **replaced: Any) -> None:
        self.__dict__.update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def install() -> None:
    # There are no streams to wait for, and these calls raise on a CPU.
    paddle._C_ops.sync_calc_stream = paddle._C_ops.sync_comm_stream = _nothing
    paddle.device.synchronize = paddle.device.cuda.synchronize = _nothing
    # PipelineLayer reads a device id that only accelerator builds set.
    paddle.distributed.ParallelEnv._device_id = 0
    # Its `recompute_interval` uses a variant of recompute that wants a GPU.
    _fleet("meta_parallel.parallel_layers.pp_layers").recompute_hybrid = lambda context, *args: recompute(*args)
    # Fused buffers know no alignment for a CPU.
    fusion = _fleet("utils.tensor_fusion_helper")
    fusion.alignment["cpu"], fusion.__current_device_type__ = _ALIGNMENT, "cpu"
    _admit_tensor_parallel()
    _admit_sharding()


def _admit_tensor_parallel() -> None:
    # TensorParallel refuses to broadcast its inputs on a CPU, though the routine behind the check works.
    broadcast = _fleet("utils.hybrid_parallel_util")._broadcast_nested_data
    _fleet("meta_parallel.tensor_parallel").broadcast_input_data = lambda hcg, *args, **kwargs: broadcast(
        hcg, "cpu", paddle.CPUPlace(), (args, kwargs)
    )


def _admit_sharding() -> None:
    stage2, stage3, helpers, storage = (
        _fleet(f"meta_parallel.sharding.group_sharded_{name}")
        for name in ("optimizer_stage2", "stage3", "utils", "storage")
    )
    # These assert an accelerator, and parse an index out of the device's name.
    indexed = {"get_device": lambda: "cpu:0", "set_device": _nothing}
    for module in (stage2, stage3, helpers):
        module.core = _Overlay(core, is_compiled_with_cuda=lambda: True)
        module.paddle = _Overlay(paddle, device=_Overlay(paddle.device, **indexed), **indexed)
    stage2.alignment["cpu"] = stage3.alignment["cpu"] = _ALIGNMENT
    # group_sharded_parallel accepts only accelerators and custom devices.
    entry: Any = importlib.import_module("paddle.distributed.sharding.group_sharded")
    entry.paddle = _Overlay(paddle, device=_Overlay(paddle.device, get_all_custom_device_type=lambda: ["cpu"]))
    # Stage 2 would move its parameter buffer to a GPU.
    buffer = storage.ParamStorage
    buffer.add_rank_params = functools.partialmethod(buffer.add_rank_params, convert_gpu=False)
    # On a CPU `.cpu()` is no copy, so stage 3 would free the tensor that it returns.
    stage3._device2cpu = _copy_to_host


def _copy_to_host(tensor: paddle.Tensor, convert_dtype: bool = False) -> paddle.Tensor:
    return (tensor.astype("float32") if convert_dtype else tensor).clone()


def _fleet(name: str) -> Any:
    module: ModuleType = importlib.import_module(f"paddle.distributed.fleet.{name}")
    return module


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None
