"""Provides pinned host arrays, which a GPU reads and writes in place."""

import contextlib
import math
import mmap
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from pallas_kernels.hopper import driver

_TOUCHED_AT_ONCE, _TOUCHING_THREADS = 256 << 20, 8


class PinnedArray:
    """Holds a host array whose address is known at once. Pinning goes on in the background."""

    def __init__(self, shape: Sequence[int], dtype: Any, device: jax.Device) -> None:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_DONTFORK)  # a child process would get a copy of every locked page
        with contextlib.suppress(OSError):  # huge pages halve the time, but a kernel may lack them
            memory.madvise(mmap.MADV_HUGEPAGE)
        self.values = np.frombuffer(memory, dtype).reshape(shape)
        self.address = self.values.ctypes.data
        self._context = driver.device_context(device.local_hardware_id)
        pinning = ThreadPoolExecutor(1, "dsv4-pinning")
        self._pinned = pinning.submit(self._pin, memory)
        pinning.shutdown(wait=False)

    def write(self, index: tuple[int, ...], source: jax.Array, rows: range) -> None:
        """Copies `source[0, rows]` from the GPU to the rows from `values[index]` on."""
        self._pinned.result()
        target = self.values[index]
        start = source.block_until_ready().unsafe_buffer_pointer() + rows.start * target.nbytes
        with driver.using(self._context):
            driver.copy(target.ctypes.data, start, len(rows) * target.nbytes)

    def _pin(self, memory: mmap.mmap) -> None:
        # The driver would fault the pages in itself, but on one thread and holding its lock.
        pages = np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE]
        parts = np.array_split(pages, -(-len(memory) // _TOUCHED_AT_ONCE))
        with ThreadPoolExecutor(_TOUCHING_THREADS) as pool:
            list(pool.map(lambda part: np.copyto(part, 0), parts))
        with driver.using(self._context):
            driver.pin(self.address, len(memory))
        weakref.finalize(self, _unpin, self._context, self.values).atexit = False


def _unpin(context: driver.Context, values: np.ndarray) -> None:
    with driver.using(context):
        driver.unpin(values.ctypes.data)
