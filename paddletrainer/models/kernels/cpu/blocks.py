"""Sharing blocks of work among threads. NumPy releases the interpreter while it computes.

The threads are those of Paddle's matrix products. They spin between products, and would take the cores from any
others. Blocks do not depend on the number of threads, and so neither do results.
"""

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from paddletrainer import runtime

__all__ = ["BLOCK", "each", "each_row_block"]

#: Elements in a block: such an array fits a core's cache, and an operation on it far outlasts its call.
BLOCK = 2**17
# More threads would only wait for the interpreter.
_MOST_THREADS = 8
# NumPy copies rows that are shorter than its buffer before it computes on them.
_BUFFER_SIZE = 1024
_ThreadBody = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_this_thread = threading.local()

Task = TypeVar("Task")
Result = TypeVar("Result")


def each_row_block(work: Callable[[slice], Result], rows: int, width: int) -> list[Result]:
    """The results for blocks of equally many rows. Their number is even, for the sake of two cores."""
    count = min(1 if rows * width < BLOCK else 2 * -(-rows * width // (2 * BLOCK)), rows)
    return each(work, [slice(rows * index // count, rows * (index + 1) // count) for index in range(count)])


def each(work: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Result]:
    """The result for each task."""
    results: dict[int, Result] = {}
    errors: list[BaseException] = []
    waiting = iter(range(len(tasks)))
    caller = threading.get_ident()

    def take_tasks(_: object = None) -> None:
        if threading.get_ident() != caller:
            _stay_known_to_python()
        buffer_size = np.setbufsize(_BUFFER_SIZE)
        try:
            # As in Paddle's kernels, what overflows becomes infinite without a word. The Trainer checks the outcome.
            with np.errstate(all="ignore"):
                for index in waiting:
                    results[index] = work(tasks[index])
        except BaseException as error:  # It cannot pass through OpenMP.
            errors.append(error)
        np.setbufsize(buffer_size)

    threads = min(runtime.cpu_threads(), _MOST_THREADS, len(tasks))
    if threads > 1 and _openmp():
        _openmp().GOMP_parallel(_ThreadBody(take_tasks), None, threads, 0)
    else:
        take_tasks()
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(tasks))]


def _stay_known_to_python() -> None:
    """Python builds a foreign thread's state for each call and then frees it, unless a claim on it is left open.

    That maps and unmaps memory each time, and would add a third to the time of attention.
    """
    if not hasattr(_this_thread, "is_claimed"):
        ctypes.pythonapi.PyGILState_Ensure()
        _this_thread.is_claimed = True


@functools.cache
def _openmp() -> Any:
    """The OpenMP library that Paddle has loaded, if it is a build with MKL. Other builds compute on one thread."""
    try:
        return ctypes.CDLL("libiomp5.so", os.RTLD_NOLOAD)
    except OSError:
        return None
