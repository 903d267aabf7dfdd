"""The few calls of the CUDA driver that JAX does not offer: pinning memory, and raw copies."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_size_t, c_void_p
from typing import Any

Stream = int
Context = int

_OUT_OF_MEMORY = 2
_OWN_STREAM = 2  # stands for a stream that each thread has to itself
_NON_BLOCKING, _WITHOUT_TIMING, _PORTABLE_AND_MAPPED = 1, 2, 3  # of streams, events and memory


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *args: Any) -> None:
    if status := getattr(_library(), name)(*args):
        meaning = c_char_p()
        _library().cuGetErrorString(status, byref(meaning))
        error = MemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise error(f"{name} failed with status {status}: {(meaning.value or b'').decode()}.")


def _create(name: str, *args: Any) -> int:
    """Calls a function that returns a handle through its first argument."""
    handle = c_void_p()
    _call(name, byref(handle), *args)
    return handle.value or 0


@functools.cache
def device_context(ordinal: int) -> Context:
    """Returns the context in which JAX runs on that GPU."""
    device = ctypes.c_int()
    _call("cuDeviceGet", byref(device), ordinal)
    return _create("cuDevicePrimaryCtxRetain", device)


def stream_context(stream: Stream) -> Context:
    context = c_void_p()
    _call("cuStreamGetCtx", c_void_p(stream), byref(context))
    return context.value or 0


@contextmanager
def using(context: Context) -> Iterator[None]:
    """Makes a context this thread's own, which all the functions below need."""
    _call("cuCtxPushCurrent_v2", c_void_p(context))
    try:
        yield
    finally:
        _create("cuCtxPopCurrent_v2")


def pin(address: int, size: int) -> None:
    """Locks host memory in place. The GPU then reaches it at the same address."""
    _call("cuMemHostRegister_v2", c_void_p(address), c_size_t(size), _PORTABLE_AND_MAPPED)


def unpin(address: int) -> None:
    """Unlocks host memory, once no queued work can still reach it."""
    _call("cuCtxSynchronize")
    _call("cuMemHostUnregister", c_void_p(address))


def new_stream() -> Stream:
    return _create("cuStreamCreate", _NON_BLOCKING)


def copy_async(target: int, source: int, size: int, stream: Stream) -> None:
    """Queues a copy. The driver tells host memory from the device's by its address."""
    _call("cuMemcpyAsync", c_void_p(target), c_void_p(source), c_size_t(size), c_void_p(stream))


def wait_for_stream(waiting: Stream, other: Stream) -> None:
    """Holds later work of `waiting` until `other` has done all that it has been given so far."""
    event = c_void_p(_create("cuEventCreate", _WITHOUT_TIMING))
    _call("cuEventRecord", event, c_void_p(other))
    _call("cuStreamWaitEvent", c_void_p(waiting), event, 0)
    _call("cuEventDestroy_v2", event)  # the driver keeps it until it has happened


def synchronize(stream: Stream) -> None:
    _call("cuStreamSynchronize", c_void_p(stream))


def copy(target: int, source: int, size: int) -> None:
    """Copies between pinned memory and the device, and waits for that alone."""
    copy_async(target, source, size, _OWN_STREAM)
    synchronize(_OWN_STREAM)
