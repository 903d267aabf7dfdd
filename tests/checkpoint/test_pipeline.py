"""Jobs overlap within their budget, and buffers are lent again only once they are free."""

import os
import threading

import numpy as np
import pytest

from dsv4_jax.checkpoint.loading.host_memory import Buffers
from dsv4_jax.checkpoint.loading.pipeline import Job, run_jobs

GIB = 1 << 30


def test_jobs_overlap_within_the_budget_and_are_taken_in_order(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    together, started, taken, done = threading.Barrier(4, timeout=30), [], [], []

    def make(number):
        started.append(number)
        if number < together.parties:
            together.wait()
        return number

    def take(number):
        assert len(started) - len(taken) <= 4
        taken.append(number)

    run_jobs([Job(GIB // 8, lambda n=n: make(n), take) for n in range(200)], done.append)
    assert (taken, sum(done)) == (list(range(200)), 25 * GIB)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("where", ["make", "take"])
def test_an_error_stops_the_rest_and_leaves_no_thread(error, where):
    def fail(*_):
        raise error

    made, before = [], set(threading.enumerate())
    good = Job(GIB // 8, lambda: made.append(1), lambda _: None)
    with pytest.raises(error):
        run_jobs([good._replace(**{where: fail}), *[good] * 200], lambda _: None)
    assert len(made) <= 4
    assert set(threading.enumerate()) <= before


def test_a_buffer_is_lent_again_only_when_no_view_of_it_is_left():
    buffers, shape = Buffers(), (2, 1 << 20)
    view = buffers.empty(shape, np.float32).view(np.uint8)[0, :8]
    other, address = buffers.empty(shape, np.float32), view.ctypes.data
    assert not np.shares_memory(view, other)
    view[:] = 7
    del view
    again = buffers.empty(shape, np.int32)
    assert (again.ctypes.data, again[0, 0]) == (address, 0x07070707)
