"""The custom call that fills in Engram's rows during a launch."""

import ctypes

import jax
import numpy as np
import pytest

from pallas_kernels.engram import gpu_late
from pallas_kernels.hopper import custom_calls, driver

WORDS = np.arange(1, 25, dtype=np.uint32).reshape(4, 2, 3)
LATE = [[], [0], [0, 1, 2, 3], [1, 2, 5, 7]]


def expected(indices):
    rows = np.zeros((8, 2, 3), np.uint32)
    rows[indices] = WORDS[: len(indices)]
    return rows


def look_up(indices):
    return lambda: (np.int32(indices), WORDS[: len(indices)])


@pytest.fixture
def launch(monkeypatch):
    """Calls the handler as XLA would, with host memory in place of the GPU's."""
    monkeypatch.setattr(driver, "device_context", lambda ordinal: ordinal)
    monkeypatch.setattr(driver, "stream_context", lambda stream: stream)
    monkeypatch.setattr(driver, "copy_async", lambda *copy: ctypes.memmove(*copy[:3]))

    def call(gpu=0):
        rows = np.zeros((8, 2, 3), np.uint32)
        gpu_late.fill_late_rows(gpu, [custom_calls.Buffer(rows.ctypes.data, rows.shape)])
        return rows

    return call


@pytest.mark.parametrize("indices", LATE, ids=str)
def test_only_the_late_rows_are_written(launch, indices):
    with gpu_late.providing(0, look_up(indices)):
        rows = launch()
    np.testing.assert_array_equal(rows, expected(indices))


def test_each_gpu_gets_its_own_rows(launch):
    with gpu_late.providing(0, look_up([0])), gpu_late.providing(1, look_up([3])):
        first, second = launch(0), launch(1)
    np.testing.assert_array_equal([first, second], [expected([0]), expected([3])])


def test_ctrl_c_lets_the_launch_finish_and_is_then_raised(launch):
    def interrupted():
        raise KeyboardInterrupt

    launched = []
    with pytest.raises(KeyboardInterrupt), gpu_late.providing(0, interrupted):
        launched.append(launch())
    np.testing.assert_array_equal(launched, [expected([])])


def test_a_launch_that_fails_early_leaves_nothing_for_the_next(launch):
    with pytest.raises(MemoryError), gpu_late.providing(0, look_up([0])):
        raise MemoryError
    with gpu_late.providing(0, look_up([3])):
        np.testing.assert_array_equal(launch(), expected([3]))


@pytest.mark.gpu
def test_a_program_reads_the_late_rows_and_may_wait_for_an_earlier_one():
    program = jax.jit(lambda rows: gpu_late.with_late_rows(rows + 1) * 2)
    for indices in LATE:
        earlier = jax.numpy.asarray(WORDS[: len(indices)]) + 0
        with gpu_late.providing(0, lambda: (np.int32(indices), np.asarray(earlier))):  # noqa: B023
            rows = program(np.full((8, 2, 3), 2**32 - 1, np.uint32))
        np.testing.assert_array_equal(rows, 2 * expected(indices))
