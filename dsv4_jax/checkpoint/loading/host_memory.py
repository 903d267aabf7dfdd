"""Bounds the host memory that loading takes: its buffers, its programs, and what glibc keeps."""

import ctypes
import math
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

_SMALLEST_BYTES = 8 << 20  # below this, the C library recycles memory by itself
_ALIGNMENT = 64  # XLA on a CPU takes an array so aligned without copying it

_PROGRAMS: list[Any] = []


class Buffers:
    """Lends reusable arrays to any thread. Fresh memory costs more to fault in than to fill."""

    def __init__(self) -> None:
        self._free: list[np.ndarray] = []

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """Returns an array whose memory is lent again once nothing refers to it or to a view.

        JAX keeps such a reference for as long as a device may read the memory.
        """
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        if nbytes < _SMALLEST_BYTES:
            return np.empty(shape, dtype)
        memory = self._take(nbytes + _ALIGNMENT)
        # Through a memoryview, or NumPy would have views refer straight to `memory`.
        lent = np.frombuffer(memory.data, np.uint8, nbytes, -memory.ctypes.data % _ALIGNMENT)
        weakref.finalize(lent, self._free.append, memory)
        return lent.view(dtype).reshape(shape)

    def _take(self, nbytes: int) -> np.ndarray:
        try:
            memory = self._free.pop()
        except IndexError:
            return np.empty(nbytes, np.uint8)
        return memory if len(memory) >= nbytes else np.empty(nbytes, np.uint8)


def release_freed_memory() -> None:
    """Has glibc give back what has been freed, which it otherwise hoards for each thread."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def bound_freed_memory() -> None:
    """Keeps glibc from holding up to 64 MiB atop each thread's heap, where no trim reaches."""
    trim_threshold = -1  # `M_TRIM_THRESHOLD` in malloc.h
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(trim_threshold, 1 << 20)


def loading_jit(function: Callable[..., Any], **options: Any) -> Any:
    """Works like `jax.jit` for a module's top-level function, and lets its programs be freed."""
    _PROGRAMS.append(program := jax.jit(function, **options))
    return program


def free_loading_programs() -> None:
    """Drops the small programs that pack and place weights. Each compiles again when needed.

    They are compiled for each shape of each model. On a CPU, every program holds memory mappings,
    and a process that runs out of those crashes.
    """
    for program in _PROGRAMS:
        program.clear_cache()
