"""Registers Python functions that XLA calls as it launches a program, to queue GPU work.

JAX's own callbacks keep a program out of `jax.export` and of the compilation cache. These are
ordinary named custom calls. The structures below are the leading fields of those in XLA's
`ffi/api/c_api.h`.
"""

import ctypes
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

import jax

from pallas_kernels.hopper import driver

API_VERSION = 0, 4
_ASKS_FOR_METADATA, _INTERNAL_ERROR = 1, 13


class Buffer(NamedTuple):
    """Describes an operand of a custom call, in device memory."""

    address: int
    shape: tuple[int, ...]


Handler = Callable[[driver.Stream, list[Buffer]], None]


def _structure(**fields: Any) -> Any:
    """Defines a structure. XLA's all begin with their size and a list of extensions."""
    all_fields = [("struct_size", c_size_t), ("extensions", c_void_p), *fields.items()]
    return type("Structure", (ctypes.Structure,), {"_fields_": all_fields})


_Version = _structure(major=c_int, minor=c_int)
_Buffer = _structure(dtype=c_int, data=c_void_p, rank=c_int64, dims=POINTER(c_int64))
_Buffers = _structure(size=c_int64, types=c_void_p, items=POINTER(POINTER(_Buffer)))
_NewError = _structure(message=c_char_p, code=c_int)
_GetStream = _structure(context=c_void_p, stream=c_void_p)
_Api = _structure(
    version=_Version,
    internal=c_void_p,
    new_error=CFUNCTYPE(c_void_p, POINTER(_NewError)),
    others=c_void_p * 3,
    get_stream=CFUNCTYPE(c_void_p, POINTER(_GetStream)),
)
_Frame = _structure(api=POINTER(_Api), context=c_void_p, stage=c_int, operands=_Buffers)


class _Metadata(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("version", _Version), ("traits", ctypes.c_uint32))


class _Extension(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("type", c_int),
        ("next", c_void_p),
        ("metadata", POINTER(_Metadata)),
    )


REGISTERED: dict[str, Any] = {}  # keeps the entry points alive: XLA holds bare pointers


def custom_call(handler: Handler) -> str:
    """Registers `handler(stream, operands)` as a custom call, and returns the call's name."""

    @CFUNCTYPE(c_void_p, POINTER(_Frame))
    def entry(pointer: Any) -> int | None:
        frame = pointer.contents
        extension = frame.extensions and _Extension.from_address(frame.extensions)
        if extension and extension.type == _ASKS_FOR_METADATA:
            extension.metadata[0].version = _Version(ctypes.sizeof(_Version), None, *API_VERSION)
            extension.metadata[0].traits = 0  # so it is never recorded in a CUDA graph
            return None
        try:
            return _run(handler, frame)
        except BaseException as error:  # ctypes would print it, and let the program go on
            size, message = ctypes.sizeof(_NewError), repr(error).encode()
            return frame.api[0].new_error(_NewError(size, None, message, _INTERNAL_ERROR))

    name = f"dsv4{handler.__name__}"
    REGISTERED[name] = entry
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(entry), platform="CUDA")
    return name


def _run(handler: Handler, frame: Any) -> int | None:
    request = _GetStream(ctypes.sizeof(_GetStream), None, frame.context)
    if error := frame.api[0].get_stream(request):
        return error
    operands = (operand[0] for operand in frame.operands.items[: frame.operands.size])
    buffers = [Buffer(operand.data, tuple(operand.dims[: operand.rank])) for operand in operands]
    with driver.using(driver.stream_context(request.stream)):
        handler(request.stream, buffers)
    return None


def in_place(name: str, updated: Any, *others: jax.Array) -> Any:
    """Makes a custom call on the arrays of the tree `updated`, followed by `others`.

    The call modifies the arrays of `updated` in place, and that tree is returned.
    """
    arrays, tree = jax.tree.flatten(updated)
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]
    aliases = {i: i for i in range(len(arrays))}
    call = jax.ffi.ffi_call(name, results, input_output_aliases=aliases)
    return jax.tree.unflatten(tree, call(*arrays, *others))
