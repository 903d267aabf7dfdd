"""Wraps the few calls of the CUDA driver that JAX does not offer: mappings, streams and copies."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

Stream = int
Context = int

_OUT_OF_MEMORY = 2
_PER_THREAD_STREAM = 2  # the handle of the calling thread's default stream
_NON_BLOCKING, _WITHOUT_TIMING, _PORTABLE_AND_MAPPED = 1, 2, 3  # stream, event and memory flags
_PINNED, _ON_DEVICE, _READ_WRITE = 1, 1, 3  # an allocation's type, its location and its access
_BLOCK_BYTES = 32 << 20  # a multiple of any GPU's granularity for mappings


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *args: Any) -> None:
    if status := getattr(_library(), name)(*args):
        message = c_char_p()
        _library().cuGetErrorString(status, byref(message))
        error = MemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise error(f"{name} failed with status {status}: {(message.value or b'').decode()}.")


def _create(name: str, *args: Any) -> int:
    """Calls a function that returns a handle through its first argument."""
    handle = c_void_p()
    _call(name, byref(handle), *args)
    return handle.value or 0


@functools.cache
def device_context(ordinal: int) -> Context:
    """Returns the context in which JAX runs on that GPU."""
    device = c_int()
    _call("cuDeviceGet", byref(device), ordinal)
    return _create("cuDevicePrimaryCtxRetain", device)


def stream_context(stream: Stream) -> Context:
    context = c_void_p()
    _call("cuStreamGetCtx", c_void_p(stream), byref(context))
    return context.value or 0


@contextmanager
def using(context: Context) -> Iterator[None]:
    """Makes a context current on this thread, as all the functions below require."""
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


def map_one_block_throughout(ordinal: int, size: int) -> int:
    """Returns the first of `size` addresses on that GPU, all of which lead to one small block.

    They take next to no memory and hold nothing, but reading or writing them does no harm.
    """
    span, block_bytes, none = _whole_blocks(size), c_size_t(_BLOCK_BYTES), c_uint64(0)
    properties = (c_int * 8)(_PINNED, 0, _ON_DEVICE, ordinal)  # a `CUmemAllocationProp`
    block = c_uint64(_create("cuMemCreate", block_bytes, properties, none))
    try:
        start = _create("cuMemAddressReserve", c_size_t(span), c_size_t(0), none, none)
        for address in range(start, start + span, _BLOCK_BYTES):
            _call("cuMemMap", c_void_p(address), block_bytes, c_size_t(0), block, none)
    finally:
        _call("cuMemRelease", block)  # it lasts for as long as it is mapped
    access = (c_int * 3)(_ON_DEVICE, ordinal, _READ_WRITE)  # a `CUmemAccessDesc`
    _call("cuMemSetAccess", c_void_p(start), c_size_t(span), access, c_size_t(1))
    return start


def unmap(start: int, size: int) -> None:
    """Undoes `map_one_block_throughout`, once no queued work can still reach the addresses."""
    _call("cuCtxSynchronize")
    for call in ("cuMemUnmap", "cuMemAddressFree"):
        _call(call, c_void_p(start), c_size_t(_whole_blocks(size)))


def _whole_blocks(size: int) -> int:
    return (size // _BLOCK_BYTES + 1) * _BLOCK_BYTES


def new_stream() -> Stream:
    return _create("cuStreamCreate", _NON_BLOCKING)


def copy_async(target: int, source: int, size: int, stream: Stream) -> None:
    """Queues a copy. The driver tells host memory from the device's by its address."""
    _call("cuMemcpyAsync", c_void_p(target), c_void_p(source), c_size_t(size), c_void_p(stream))


def wait_for_stream(waiting: Stream, other: Stream) -> None:
    """Makes later work on `waiting` wait for all the work queued on `other` so far."""
    event = c_void_p(_create("cuEventCreate", _WITHOUT_TIMING))
    _call("cuEventRecord", event, c_void_p(other))
    _call("cuStreamWaitEvent", c_void_p(waiting), event, 0)
    _call("cuEventDestroy_v2", event)  # the driver frees it once it has completed


def synchronize(stream: Stream) -> None:
    _call("cuStreamSynchronize", c_void_p(stream))


def copy(target: int, source: int, size: int) -> None:
    """Copies between pinned memory and the device, and waits for that copy alone."""
    copy_async(target, source, size, _PER_THREAD_STREAM)
    synchronize(_PER_THREAD_STREAM)
