"""Makes arrays that take no memory, to stand for what only the other side holds.

A program's arguments have the same shapes on every device, whichever branch the device takes. So
each side needs arrays with the shapes of the other's weights and pools, which it never reads.
"""

import ctypes
import itertools
import weakref
from collections.abc import Sequence
from ctypes import (
    POINTER,
    c_char_p,
    c_int32,
    c_int64,
    c_size_t,
    c_uint8,
    c_uint16,
    c_uint64,
    c_void_p,
)
from functools import partial
from typing import Any

import jax
from jax import Array, ShapeDtypeStruct
from jax.experimental.buffer_callback import buffer_callback

from dsv4_jax.checkpoint.loading.host_memory import loading_jit
from pallas_kernels.hopper import driver

PLATFORMS = "cpu", "gpu"
_ALIGNMENT = 256  # of an array on a GPU
# From dlpack.h: the name of a capsule, the code of CUDA, and that of each kind of dtype.
_CAPSULE_NAME, _CUDA = b"dltensor", 2
_TYPE_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "bool": 6}


class Placeholders:
    """Holds `arrays` of the given types on one device. Use them only while this object lives."""

    def __init__(self, device: jax.Device, types: Sequence[ShapeDtypeStruct]) -> None:
        if device.platform == "cpu":
            with jax.default_device(device):
                self.arrays = jax.device_put(_unwritten(tuple(types)), device)
            return
        sizes = (-(-x.size * x.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT for x in types)
        *offsets, total = itertools.accumulate(sizes, initial=0)
        context = driver.device_context(ordinal := device.local_hardware_id)
        with driver.using(context):
            start = driver.map_one_block_throughout(ordinal, total)
        weakref.finalize(self, _unmap, context, start, total).atexit = False
        views = (_GpuView(ordinal, start + at, x) for at, x in zip(offsets, types, strict=True))
        self.arrays = [jax.dlpack.from_dlpack(view, device, copy=False) for view in views]


@partial(loading_jit, static_argnames="types")
def _unwritten(types: tuple[ShapeDtypeStruct, ...]) -> list[Array]:
    """Returns arrays that nothing has written to, so that the system has given them no pages.

    A view of untouched memory would not do: XLA on a CPU copies one when it is donated.
    """
    return buffer_callback(lambda *_: None, list(types))()


def _unmap(context: driver.Context, start: int, size: int) -> None:
    with driver.using(context):
        driver.unmap(start, size)


class _GpuView(ctypes.Structure):
    """Presents an address on a GPU as an array. Its fields are DLPack's `DLManagedTensor`."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("type_code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", c_void_p),
        ("byte_offset", c_uint64),
        ("manager", c_void_p),
        ("deleter", c_void_p),
    )

    def __init__(self, ordinal: int, address: int, like: ShapeDtypeStruct) -> None:
        dtype = _TYPE_CODES[like.dtype.name.rstrip("0123456789")], 8 * like.dtype.itemsize, 1
        shape = (c_int64 * like.ndim)(*like.shape)
        super().__init__(address, _CUDA, ordinal, like.ndim, *dtype, shape)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device_type, self.device_id

    def __dlpack__(self, **_: Any) -> object:
        """Hands JAX a copy of the fields, which it frees with the array. It must have a deleter."""
        c, size = ctypes.CDLL(None), ctypes.sizeof(self)
        self.deleter = ctypes.cast(c.free, c_void_p)
        copy = ctypes.CFUNCTYPE(c_void_p, c_size_t)(("malloc", c))(size)
        ctypes.memmove(copy, ctypes.addressof(self), size)
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)
        return signature(("PyCapsule_New", ctypes.pythonapi))(copy, _CAPSULE_NAME, None)
