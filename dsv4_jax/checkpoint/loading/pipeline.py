"""Runs jobs on a pool of threads, within a budget of memory, and gives their results in order."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

# Reading and sending release the GIL. With more threads than this, they only queue for it.
_MOST_THREADS = 12
# Jobs in flight hold this share of all their bytes, so that a small model takes little scratch,
# but within these bounds. A piece may be on the device twice, as it was read and as it is packed.
_SHARE_OF_TOTAL, _LEAST_BYTES, _MOST_BYTES = 1 / 32, 32 << 20, 512 << 20


class Job(NamedTuple):
    """Describes work that runs on the thread pool, and what to do with its result."""

    nbytes: int  # the memory that it holds from when it starts until its result is taken
    make: Callable[[], Any]  # runs on any thread
    take: Callable[[Any], None]  # gets the result, on the thread that called `run_jobs`


def run_jobs(jobs: Sequence[Job], advance: Callable[[int], None]) -> None:
    """Runs the jobs in parallel, takes their results in order, and reports the bytes done.

    After an error or Ctrl-C, it waits only for the jobs that have already started.
    """
    share = _SHARE_OF_TOTAL * sum(job.nbytes for job in jobs)
    budget = min(max(share, _LEAST_BYTES), _MOST_BYTES)
    in_flight: deque[tuple[Job, Future[Any]]] = deque()

    def take_oldest() -> None:
        job, future = in_flight.popleft()
        job.take(future.result())
        advance(job.nbytes)

    pool = ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1), "load")
    try:
        for job in jobs:
            while in_flight and job.nbytes + sum(x.nbytes for x, _ in in_flight) > budget:
                take_oldest()
            in_flight.append((job, pool.submit(job.make)))
        while in_flight:
            take_oldest()
    finally:
        pool.shutdown(cancel_futures=True)
