"""Fills in some of a step's Engram rows while the step is being launched.

A decode's rows depend on the token that the step before is still computing. XLA takes milliseconds
to prepare a launch, and the device would idle through them if the host waited for that token
first. So the host waits inside the launch, in a custom call just before the rows' first use.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager

import numpy as np
from jax import Array

from pallas_kernels.hopper import driver
from pallas_kernels.hopper.custom_calls import Buffer, custom_call, in_place

# Waits for the tokens. Returns the indices [R] of rows, ascending, and their words uint32 [R, ...].
LookUp = Callable[[], tuple[np.ndarray, np.ndarray]]

_launches: dict[driver.Context, tuple[LookUp, Future[None]]] = {}  # at most one on each GPU
_turns: dict[driver.Context, threading.Lock] = defaultdict(threading.Lock)


def with_late_rows(rows: Array) -> Array:
    """Returns `rows` [T, ...], with those that `providing` looks up filled in."""
    return in_place(_CALL, rows)


@contextmanager
def providing(ordinal: int, look_up: LookUp) -> Iterator[None]:
    """Serves `with_late_rows` in the one program that the block launches on that GPU.

    If `look_up` raises, the program runs on without those rows, and the block then raises that.
    """
    context, filled = driver.device_context(ordinal), Future[None]()
    with _turns[context]:
        try:
            _launches[context] = look_up, filled
            yield
            filled.result()
        finally:
            _launches.pop(context, None)


def fill_late_rows(stream: driver.Stream, buffers: list[Buffer]) -> None:
    """Waits for the rows, and queues their copies. XLA calls this, in the middle of a launch."""
    (rows,), (look_up, filled) = buffers, _launches.pop(driver.stream_context(stream))
    try:
        indices, words = look_up()
        row_bytes = words.itemsize * math.prod(rows.shape[1:])
        for start, stop in _runs(indices):
            target, run = rows.address + int(indices[start]) * row_bytes, words[start:stop]
            driver.copy_async(target, run.ctypes.data, run.nbytes, stream)  # stages pageable memory
    except BaseException as error:  # Ctrl-C too, which XLA would report as a failure of its own
        filled.set_exception(error)
    else:
        filled.set_result(None)


def _runs(indices: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yields the bounds of each run of consecutive numbers in `indices`."""
    starts = np.flatnonzero(np.diff(indices, prepend=-2) != 1).tolist()
    return zip(starts, [*starts[1:], len(indices)], strict=False)


_CALL = custom_call(fill_late_rows)
