"""Sharing blocks of work among threads. NumPy releases the interpreter while it computes.

Blocks do not depend on the number of threads, and so neither do results.
"""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from paddletrainer import runtime

__all__ = ["BLOCK", "each", "each_row_block"]

#: Elements in a block: a few such arrays fit a core's cache, and an operation on one far outlasts its call.
BLOCK = 2**16
# More threads would only wait for the interpreter.
_MOST_THREADS = 8

Task = TypeVar("Task")
Result = TypeVar("Result")


def each_row_block(work: Callable[[slice], Result], rows: int, width: int) -> list[Result]:
    step = max(BLOCK // width, 1)
    return each(work, [slice(start, start + step) for start in range(0, rows, step)])


def each(work: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Result]:
    """The result for each task. This thread takes part."""
    results: dict[int, Result] = {}
    waiting = iter(range(len(tasks)))

    def take_tasks() -> None:
        # As in Paddle's kernels, what overflows becomes infinite without a word. The Trainer checks the outcome.
        with np.errstate(all="ignore"):
            for index in waiting:
                results[index] = work(tasks[index])

    threads = min(runtime.cpu_threads(), _MOST_THREADS, len(tasks) // 2)
    helpers = [_pool(os.getpid()).submit(take_tasks) for _ in range(threads - 1)]
    try:
        take_tasks()
    finally:
        errors = [helper.exception() for helper in helpers]  # This waits for them.
    for error in filter(None, errors):
        raise error
    return [results[index] for index in range(len(tasks))]


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, because threads do not survive a fork."""
    return ThreadPoolExecutor(_MOST_THREADS - 1, "paddletrainer-kernel")
