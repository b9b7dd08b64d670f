"""Makes batches in forked processes, in order and ahead of their use."""

import collections
import itertools
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import paddle
from paddle.distributed.fleet.layers.mpu.random import get_rng_state_tracker

from paddletrainer.nested import map_leaves

__all__ = ["map_in_workers"]

_JOBS_AHEAD_PER_WORKER = 2
# Set in a worker only. It arrives by fork, so data sets and collators need not be picklable.
_function: Callable[[Any], Any]


def map_in_workers(function: Callable[[Any], Any], jobs: Iterable[Any], workers: int) -> Iterator[Any]:
    """Like `map`. An exception in a worker is raised here, and so is the death of one."""
    jobs = iter(jobs)
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start, (function,))
    try:
        first = itertools.islice(jobs, _JOBS_AHEAD_PER_WORKER * workers)
        pending = collections.deque(pool.submit(_run, job) for job in first)
        while pending:
            pending.extend(pool.submit(_run, job) for job in itertools.islice(jobs, 1))
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _start(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    # The trainer may still need batches after a signal, and it ends its workers itself.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.setpgid(0, 0)
    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_exit_on_parents_signal, daemon=True).start()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # Neither a GPU context nor a pool of OpenMP threads survives a fork.
    paddle.set_device("cpu")
    paddle.base.core.set_num_threads(1)
    get_rng_state_tracker().reset()  # its streams are states of the GPU's generator


def _exit_on_parents_signal() -> None:
    """A cluster's scheduler sends SIGTERM to every process of the job, and the trainer must live to save."""
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
        pass
    os._exit(1)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    multiprocessing.connection.wait([parent.sentinel])
    os._exit(1)


def _run(job: Any) -> Any:
    return map_leaves(lambda leaf: leaf.numpy() if isinstance(leaf, paddle.Tensor) else leaf, _function(job))
