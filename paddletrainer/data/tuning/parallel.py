"""Encodes rows on several cores, with the results and the order of one core.

Chat templates run in Python, so threads would not help. The workers are forked, and so need no pickled encoder.
"""

import multiprocessing
import pickle
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from typing import Any, TypeVar

from paddletrainer.data.records import Record
from paddletrainer.errors import UserError

Result = TypeVar("Result")
Numbered = tuple[int, Record]

# The first rows take about as long as starting the workers would, so small data sets never start any.
BYTES_BEFORE_WORKERS = 2**19
BYTES_IN_A_JOB = 2**16


def map_rows(
    function: Callable[[int, Record], Result], rows: Iterator[Numbered], files: Sequence[Any], workers: int
) -> Generator[Result, None, None]:
    """Yield the function's result for each row. `files` are those that the rows come from."""
    is_alone = workers == 1 or multiprocessing.current_process().daemon
    # A record refers to its file, which may be all the rows in memory. So a worker is sent the file's number.
    numbers = {file: number for number, file in enumerate(files)}

    def packed(data_set: int, record: Record) -> bytes:
        return pickle.dumps((data_set, replace(record, file=numbers[record.file])))  # type: ignore[arg-type]

    def run_job(job: list[bytes]) -> bytes:
        unpacked = map(pickle.loads, job)
        return pickle.dumps([function(number, replace(each, file=files[each.file])) for number, each in unpacked])

    done = 0
    for row in rows:
        yield function(*row)
        if not is_alone and (done := done + len(packed(*row))) >= BYTES_BEFORE_WORKERS:
            yield from _in_workers(run_job, (packed(*row) for row in rows), workers)


def _in_workers(run_job: Callable[[list[bytes]], bytes], rows: Iterator[bytes], workers: int) -> Iterator[Any]:
    from paddletrainer.data.loading.workers import map_in_workers  # It imports Paddle, which `check` does without.

    failures: list[UserError] = []
    try:
        for results in map_in_workers(run_job, _jobs(rows, failures), workers):
            yield from pickle.loads(results)
    except BrokenProcessPool:
        raise UserError(
            "A process that tokenizes the data was terminated abruptly. The system may have run out of memory. "
            f"Set dataset_num_proc to fewer than {workers}."
        ) from None
    if failures:
        raise failures[0]


def _jobs(rows: Iterator[bytes], failures: list[UserError]) -> Iterator[list[bytes]]:
    """Keep a reader's error for later, because the problems of the rows before it must be reported first."""
    job, size = [], 0
    try:
        for row in rows:
            job.append(row)
            if (size := size + len(row)) >= BYTES_IN_A_JOB:
                yield job
                job, size = [], 0
    except UserError as error:
        failures.append(error)
    yield job
