"""Memory figures for logs and metrics, under PaddleNLP's keys."""

import resource
import sys
from pathlib import Path
from typing import Any

import paddle

__all__ = ["MemoryTracker", "memory_logs"]

_STAGES = {"__init__": "init", "train": "train", "evaluate": "eval", "predict": "test"}


def memory_logs(with_host: bool) -> dict[str, float]:
    """A GPU's figures in GiB, and `with_host` those of the host and the GPU in MiB."""
    logs: dict[str, float] = {}
    if with_host:
        used, peak = _usage()["cpu"]
        logs |= {"cpu_mem_used": used >> 20, "cpu_mem_used_peak": peak >> 20}
    if paddle.get_device() != "cpu":
        for kind in ("allocated", "reserved"):
            now, most = (getattr(paddle.device.cuda, f"{prefix}memory_{kind}")() for prefix in ("", "max_"))
            logs |= {f"current_memory_{kind}": now / 2**30, f"max_memory_{kind}": most / 2**30}
            if with_host:
                logs[f"gpu_max_memory_{kind}"] = most >> 20
    return logs


class MemoryTracker:
    """What a stage kept, and how far beyond that it raised the process's peak, in bytes.

    As in PaddleNLP, the stage is named after the calling method, and one that runs inside another is not measured.
    """

    def __init__(self, skip_memory_metrics: bool = False) -> None:
        self._is_off = skip_memory_metrics
        self._stage: str | None = None
        self._before: dict[str, tuple[int, int]] = {}
        self._unreported: dict[str, int] = {}

    def start(self) -> None:
        if not self._is_off and self._stage is None:
            self._stage, self._before = _calling_stage(), _usage()

    def stop_and_update_metrics(self, metrics: dict[str, Any] | None = None) -> None:
        """Without `metrics`, the figures wait for the next stage that has some."""
        if self._stage is None or self._stage != _calling_stage():
            return
        for kind, (used, peak) in _usage().items():
            used_before, peak_before = self._before[kind]
            self._unreported[f"{self._stage}_mem_{kind}_alloc_delta"] = used - used_before
            self._unreported[f"{self._stage}_mem_{kind}_peaked_delta"] = max(0, peak - max(used, peak_before))
        self._stage = None
        if metrics is not None:
            metrics.update(self._unreported)
            self._unreported = {}


def _calling_stage() -> str | None:
    return _STAGES.get(sys._getframe(2).f_code.co_name)


def _usage() -> dict[str, tuple[int, int]]:
    """The bytes in use and their peak, by kind of memory."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if sys.platform == "linux":
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
        usage = {"cpu": (resident, peak * 1024)}
    else:
        usage = {"cpu": (peak, peak)}
    if paddle.get_device() != "cpu":
        usage["gpu"] = paddle.device.cuda.memory_allocated(), paddle.device.cuda.max_memory_allocated()
    return usage
