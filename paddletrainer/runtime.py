"""Getting Paddle ready: its environment, its import, the device, and the CPU's threads and allocator."""

import contextlib
import ctypes
import functools
import importlib
import importlib.util
import io
import logging
import math
import os
import platform
import sys
import warnings
from pathlib import Path
from types import ModuleType

from paddletrainer.errors import UserError

__all__ = [
    "before_paddle",
    "cpu_has",
    "cpu_threads",
    "load_paddle",
    "select_device",
    "set_deterministic",
    "synchronize",
    "usable_cores",
]

_THREADS = "OMP_NUM_THREADS"
_IMPORT_NOISE = ("WARNING: OMP_NUM_THREADS set to", "PLEASE USE OMP_NUM_THREADS WISELY")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MKL_AVX2, _MKL_AVX512 = "5", "7"
_AVX512_SETS = ("avx512f", "avx512cd", "avx512bw", "avx512dq", "avx512vl")

_users_threads: str | None = None


def before_paddle() -> None:
    """Set what Paddle's libraries read as they load. A value that the user has set is kept.

    Paddle loads MKL at its first matrix product, so this is in time even for a script that imports `paddle` first.
    """
    _note_users_threads()
    os.environ.setdefault("GLOG_minloglevel", "2")
    warnings.filterwarnings("ignore", message="No ccache found")
    for name, value in mkl_settings().items():
        os.environ.setdefault(name, value)


def mkl_settings() -> dict[str, str]:
    """The bundled MKL gives AMD its generic code, at under a third of the speed, unless it is told which to take."""
    if not (cpu_has("AuthenticAMD") and cpu_has("avx2")):
        return {}
    return {"MKL_DEBUG_CPU_TYPE": _MKL_AVX512 if all(map(cpu_has, _AVX512_SETS)) else _MKL_AVX2}


def load_paddle() -> ModuleType:
    """Import Paddle without its start-up noise. Whatever else it prints is passed on."""
    if "paddle" not in sys.modules and importlib.util.find_spec("paddle") is None:
        raise UserError(
            'PaddlePaddle is not installed. For a CPU, run: pip install "paddletrainer[cpu]". For a GPU, run: '
            'pip install "paddletrainer[gpu]" --extra-index-url https://www.paddlepaddle.org.cn/packages/stable/cu126/'
        )
    if sys.modules.get("paddle") is None:
        before_paddle()
        _import_quietly()
    return sys.modules["paddle"]


def select_device(requested: str | None) -> str:
    """Make `requested` Paddle's device and return its name. None takes a GPU if there is one, else the CPU."""
    paddle = load_paddle()
    cards = paddle.device.cuda.device_count()
    device = requested or ("gpu" if cards else "cpu")
    kind, _, index = device.partition(":")
    if device != "cpu" and not (kind == "gpu" and (index.isdigit() or device == "gpu")):
        raise UserError(f'device is "{device}", which is not supported. Use "cpu" or "gpu", or leave it unset.')
    if kind == "gpu":
        _check_card(device, cards, paddle.is_compiled_with_cuda())
    paddle.set_device(device)
    if device == "cpu":
        cpu_threads.cache_clear()
        cpu_threads()
    return device


@functools.cache
def cpu_threads() -> int:
    """How many threads compute on a CPU. The first call tunes Paddle and the allocator for that."""
    count = _thread_count()
    load_paddle().base.core.set_num_threads(count)
    _keep_freed_memory()
    return count


def set_deterministic() -> None:
    """Make a GPU repeat its results to the bit, at some cost in speed. A CPU always does."""
    paddle = load_paddle()
    if paddle.is_compiled_with_cuda():
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        paddle.set_flags({"FLAGS_cudnn_deterministic": True, "FLAGS_embedding_deterministic": 1})


def synchronize() -> None:
    """Wait until the device has done all the work that it was given."""
    paddle = load_paddle()
    if paddle.get_device() != "cpu":
        paddle.device.synchronize()


@functools.cache
def cpu_has(word: str) -> bool:
    """Whether Linux lists this vendor or instruction set for the CPU."""
    return word in _system_text("/proc/cpuinfo", limit=8192).split()


def usable_cores() -> int:
    """The cores that this process may use, within its affinity mask and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota, _, period = _system_text("/sys/fs/cgroup/cpu.max").partition(" ")
    return min(cores, math.ceil(int(quota) / int(period))) if quota.isdigit() else cores


def _check_card(device: str, cards: int, is_gpu_build: bool) -> None:
    """Each process needs a card of its own, which its launcher names."""
    index = device.partition(":")[2]
    given = os.environ.get("FLAGS_selected_gpus", "").partition(",")[0] or "0"  # noqa: SIM112
    processes = int(os.environ.get("PADDLE_LOCAL_SIZE", "1"))
    if int(index or 0) >= cards:
        cause = f"Paddle finds {cards} GPUs" if is_gpu_build else "this is Paddle's CPU build"
        raise UserError(
            f'device is "{device}", but {cause}. Set device to "cpu", or leave it unset to take what there is.'
        )
    if processes > 1 and index and index != given:
        raise UserError(f'device is "{device}", but {processes} processes cannot share one card. Set device to "gpu".')
    if not index and int(given) >= cards:
        raise UserError(
            f"This process was launched for GPU {given}, but Paddle finds {cards}. Each process needs its own: "
            f'launch at most {cards}, or set device to "cpu" to try the layout there.'
        )


def _import_quietly() -> None:
    printed = io.StringIO()
    stderr, root = sys.stderr, logging.getLogger()
    level, handlers = root.level, list(root.handlers)
    try:
        # Paddle's log handlers keep the stream that they find, so its `write` is replaced and not the stream itself.
        stderr.write = printed.write  # type: ignore[method-assign]
        importlib.import_module("paddle")
    finally:
        del stderr.write
        # Paddle sets the root logger up for itself, which would make every library's chatter appear.
        root.handlers[:] = handlers
        root.setLevel(level)
        lines = printed.getvalue().splitlines(keepends=True)
        stderr.write("".join(line for line in lines if line.strip() and not line.startswith(_IMPORT_NOISE)))


def _note_users_threads() -> None:
    """Importing Paddle sets the variable to 1, after which only the environment at launch tells who set it."""
    global _users_threads
    value = os.environ.get(_THREADS)
    if "paddle" not in sys.modules or value != "1" or f"{_THREADS}=1" in _system_text("/proc/self/environ").split("\0"):
        _users_threads = value


def _thread_count() -> int:
    _note_users_threads()
    if _users_threads and _users_threads.isdigit():
        return max(int(_users_threads), 1)
    return max(usable_cores() // int(os.environ.get("PADDLE_LOCAL_SIZE", "1")), 1)


def _keep_freed_memory() -> None:
    """Have glibc reuse freed tensors. By default it returns them to the system, and faults them in at each step."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, (2 << 30) - 1)


def _system_text(path: str, limit: int = -1) -> str:
    """The start of a file that only Linux has, or nothing."""
    with contextlib.suppress(OSError), Path(path).open(errors="replace") as file:
        return file.read(limit).strip()
    return ""
