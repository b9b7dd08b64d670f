"""The places where fleet takes an accelerator for granted."""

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
    _admit_stage_3()


def _admit_stage_3() -> None:
    stage3, helpers = (_fleet(f"meta_parallel.sharding.group_sharded_{name}") for name in ("stage3", "utils"))
    # These assert an accelerator, and parse an index out of the device's name.
    indexed = {"get_device": lambda: "cpu:0", "set_device": _nothing}
    for module in (stage3, helpers):
        module.core = _Overlay(core, is_compiled_with_cuda=lambda: True)
        module.paddle = _Overlay(paddle, device=_Overlay(paddle.device, **indexed), **indexed)
    stage3.alignment["cpu"] = _ALIGNMENT


def _fleet(name: str) -> Any:
    module: ModuleType = importlib.import_module(f"paddle.distributed.fleet.{name}")
    return module


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None
