"""The threads that prepare requests. Waits have a limit only so that a fault cannot hang."""

import asyncio
import gc
import subprocess
import sys
import threading
import time
import weakref
from functools import partial

import pytest

from dsv4_jax.text.workers import Workers, check_cancelled

LIMIT = 60


@pytest.fixture
def gate():
    yield (gate := threading.Event())
    gate.set()


def occupy(workers, gate, caller=None):
    """Returns a task that has started, and that never checks whether it is wanted."""
    started = threading.Event()
    task = workers.submit(lambda: started.set() or gate.wait(), caller)
    assert started.wait(LIMIT)
    return task


def test_work_that_is_cancelled_before_its_start_never_starts(gate):
    workers, done = Workers("test", 1, spare=1), []
    occupy(workers, gate)
    dropped, kept = (workers.submit(partial(done.append, name)) for name in ("dropped", "kept"))
    assert workers.counts == (1, 2)
    dropped.cancel()
    assert workers.counts == (1, 1)
    gate.set()
    kept.result(LIMIT)
    assert done == ["kept"]


def test_abandoned_work_keeps_nobody_waiting_but_its_threads_are_bounded(gate):
    workers = Workers("test", 2, spare=2)
    for _ in range(3):
        occupy(workers, gate).cancel()
    assert workers.submit(lambda: 5).result(LIMIT) == 5
    occupy(workers, gate).cancel()
    workers.submit(gate.wait)
    assert workers.counts == (4, 1)


def test_one_caller_gets_half_of_the_threads(gate):
    workers = Workers("test", 4, spare=0)
    for _ in range(100):
        workers.submit(gate.wait, "greedy")
    assert workers.counts == (2, 98)
    assert workers.submit(lambda: 5).result(LIMIT) == 5


def test_work_that_runs_too_long_is_refused_and_stops_at_its_next_check():
    stopped = threading.Event()

    def endless():
        try:
            while not stopped.wait(0.001):
                check_cancelled()
        finally:
            stopped.set()

    with pytest.raises(ValueError, match="to prepare"):
        asyncio.run(Workers("test", 1, spare=0).run(endless, seconds=0.01))
    assert stopped.wait(LIMIT)


def test_an_error_keeps_nothing_of_what_its_call_had_built():
    built = []

    def build():
        built.append(weakref.ref(large := set(range(5))))
        raise KeyError(len(large))

    def refuse():
        try:
            build()
        except KeyError as error:
            raise ValueError("No.") from error

    gc.disable()
    try:
        with pytest.raises(ValueError, match="No") as kept:
            asyncio.run(Workers("test", 1, spare=0).run(refuse))
        assert kept.value.__cause__.args == (5,)
        assert built[0]() is None
    finally:
        gc.enable()


def test_work_that_never_ends_does_not_keep_the_process_from_exiting():
    script = """
import threading
from dsv4_jax.text.workers import Workers
Workers("test", 1, spare=0).submit(threading.Event().wait)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=LIMIT)


@pytest.mark.parametrize("others", [0, 3])
def test_a_task_pauses_for_a_burst_of_each_other_task(gate, monkeypatch, others):
    workers, pauses, clock = Workers("test", 8, spare=0), [], [0.0]
    for _ in range(others):
        occupy(workers, gate)
    monkeypatch.setattr(time, "thread_time", lambda: clock[0])
    monkeypatch.setattr(time, "sleep", pauses.append)

    def work():
        for seconds in (0.0006, 0.0006, 0.0006, 9):
            clock[0] += seconds
            check_cancelled()

    workers.submit(work).result(LIMIT)
    assert pauses == pytest.approx([0.0012 * others, 0.005 * others])
