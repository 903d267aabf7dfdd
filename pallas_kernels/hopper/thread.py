"""Adds per-thread CUDA code to Pallas kernels: gathers, scatters and bit manipulation.

Pallas programs a warpgroup as one unit, but keeps a scalar in a register of each of its 128
threads. A scalar derived from `index()` therefore differs between threads, and arithmetic,
`pl.when` and loops on it act for each thread alone. A `Vector` is several values in each thread:
Pallas sees an array 128 times as long, and maps elementwise operations over it.

This is the only module that reaches below Pallas, whose inner API moves between releases.
"""

# Types are checked against the oldest supported JAX, whose MLIR bindings differ.
# mypy: disable-error-code="arg-type, attr-defined, call-arg"

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, nvvm, scf, vector

WARP, GROUP = 32, 128  # threads in a warp and in a warpgroup
MULTIPROCESSORS = 132  # H100 SXM and H200. On another GPU it affects only speed

Ref = Any
Scalar = Array | int
Vector = Array

_SCALAR = plgpu.Layout.WG_SPLAT(())
_EVICT_FIRST = 0x12F0 << 48  # what `createpolicy` makes of `L2::evict_first` for all accesses


def _layout(x: Any) -> Any:
    """Returns a scalar's or `Vector`'s layout. Pairs share a register, so they convert packed."""
    if not x.shape:
        return _SCALAR
    return plgpu.Layout.WG_STRIDED(x.shape, vec_size=1 if length(x) % 2 else 2)


def _type(shape: tuple[int, ...], dtype: DTypeLike, layout: Any = None) -> Any:
    layout = layout or _layout(jax.ShapeDtypeStruct(shape, dtype))
    return plgpu.ShapeDtypeStruct(shape, jnp.dtype(dtype), layout=layout)


def _inline(
    body: Callable[..., Sequence[ir.Value]],
    args: Sequence[Any],
    layouts: Sequence[Any],
    results: Sequence[Any],
) -> list[Array]:
    """Runs `body` on the registers of `args`. `body` returns all results' registers, in order."""

    def lower(_: Any, *values: Any) -> list[mgpu.FragmentedArray]:
        unwrapped = (v if isinstance(v, ir.Value) else list(v.registers.flat) for v in values)
        produced, arrays = iter(body(*unwrapped)), []
        for result in results:
            layout = result.layout.to_mgpu()
            kind = layout.registers_element_type(mgpu.utils.dtype_to_ir_type(result.dtype))
            registers = np.empty(layout.registers_shape(result.shape), object)
            for position in np.ndindex(registers.shape):
                registers[position] = mgpu.utils.bitcast(next(produced), kind)
            signed = mgpu.utils.is_signed(result.dtype)
            array = mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=signed)
            arrays.append(array)
        return arrays

    return plgpu.inline_mgpu(arg_types=tuple(layouts), return_type=list(results))(lower)(*args)


def _concatenate(registers: Sequence[ir.Value]) -> ir.Value:
    """Joins all the elements of `registers` into one MLIR vector."""
    elements = []
    for register in registers:
        if isinstance(register.type, ir.VectorType):
            elements += [vector.extract(register, [], [i]) for i in range(register.type.shape[0])]
        else:
            elements.append(register)
    return vector.from_elements(ir.VectorType.get((len(elements),), elements[0].type), elements)


def _cut(whole: ir.Value, pieces: int) -> list[ir.Value]:
    """Reinterprets an MLIR vector as `pieces` integers of equal width."""
    piece = ir.IntegerType.get_signless(mgpu.utils.bitwidth(whole.type) // pieces)
    whole = llvm.bitcast(ir.VectorType.get((pieces,), piece), whole)
    return [vector.extract(whole, [], [i]) for i in range(pieces)]


def _register_count(result: Any) -> int:
    return math.prod(result.layout.to_mgpu().registers_shape(result.shape))


def _register_length(layout: Any) -> int:
    inner = layout.to_mgpu()
    return inner.vec_size if isinstance(inner, mgpu.WGStridedFragLayout) else inner.vector_length


def ptx(
    code: str, *args: Scalar, returns: Sequence[DTypeLike] = (), pure: bool = False
) -> list[Array]:
    """Emits inline PTX over 32-bit scalars. `$0`, `$1`, ... are the results, then the arguments."""

    def body(*values: list[ir.Value]) -> list[ir.Value]:
        i32 = ir.IntegerType.get_signless(32)
        out = mgpu.utils.inline_ptx(
            code,
            *(mgpu.utils.bitcast(value, i32) for (value,) in values),
            result_types=[i32] * len(returns) or None,
            has_side_effects=not pure,
        )
        return [out] if isinstance(out, ir.Value) else list(out or ())

    return _inline(body, args, [_SCALAR] * len(args), [_type((), dtype) for dtype in returns])


def index() -> Array:
    """Returns this thread's index in its block."""
    return _inline(lambda: [mgpu.thread_idx()], [], [], [_type((), jnp.int32)])[0]


def divide(x: Scalar, n: int) -> tuple[Array, Array]:
    """Returns `divmod(x, n)` for x >= 0, without the cost of correcting for signs."""
    unsigned, divisor = jnp.uint32(x), np.uint32(n)
    return jnp.int32(lax.div(unsigned, divisor)), jnp.int32(lax.rem(unsigned, divisor))


def divide_up(x: Scalar, size: Scalar) -> Array:
    """Returns x / size, rounded up, for x >= 0."""
    return jnp.int32(lax.div(jnp.uint32(x + size - 1), jnp.uint32(size)))


def own_rows() -> list[Array]:
    """Returns the two rows that this thread holds of a `wgmma` operand's or result's 64."""
    tid = index() & (GROUP - 1)
    return [(tid >> 5) * 16 + ((tid >> 2) & 7) + 8 * half for half in range(2)]


def length(x: Vector) -> int:
    """Returns how many values of x each thread holds."""
    return x.shape[0] // GROUP


def split(x: Array, dtype: DTypeLike | None = None, layout: Any = None) -> list[Array]:
    """Returns this thread's part of x as scalars in register order, bitcast to any `dtype`."""
    dtype, layout = jnp.dtype(dtype or x.dtype), layout or _layout(x)
    elements = _register_count(_type(x.shape, x.dtype, layout)) * _register_length(layout)
    count = elements * x.dtype.itemsize // dtype.itemsize
    ratio = max(1, dtype.itemsize // x.dtype.itemsize)

    def body(registers: list[ir.Value]) -> list[ir.Value]:
        step = max(1, ratio // registers[0].type.shape[0])
        runs = [registers[i : i + step] for i in range(0, len(registers), step)]
        return [piece for run in runs for piece in _cut(_concatenate(run), count // len(runs))]

    return _inline(body, [x], [layout], [_type((), dtype)] * count)


def join(
    scalars: Sequence[Array],
    dtype: DTypeLike | None = None,
    shape: tuple[int, ...] | None = None,
    layout: Any = None,
) -> Array:
    """Undoes `split`: builds a `Vector`, or an array of the given shape and layout."""
    dtype = jnp.dtype(dtype or scalars[0].dtype)
    elements = len(scalars) * scalars[0].dtype.itemsize // dtype.itemsize
    result = _type(shape or (elements * GROUP,), dtype, layout)

    def body(*values: list[ir.Value]) -> list[ir.Value]:
        count = _register_count(result)
        step = max(1, len(values) // count)
        runs = [[value for (value,) in values[i : i + step]] for i in range(0, len(values), step)]
        return [piece for run in runs for piece in _cut(_concatenate(run), count // len(runs))]

    return _inline(body, scalars, [_SCALAR] * len(scalars), [result])[0]


def _pointer(ref: ir.Value, indices: Sequence[list[ir.Value]]) -> ir.Value:
    """Points to `ref[indices]`. Offsets are 64-bit, as a pool or weight may pass 2 ** 31 items."""
    i64, kind = ir.IntegerType.get_signless(64), ir.MemRefType(ref.type)
    pointer = mgpu.utils.memref_ptr(ref)
    if not mgpu.utils.is_smem_ref(kind):
        pointer = llvm.addrspacecast(llvm.PointerType.get(1), pointer)
    for (position,), stride in zip(indices, kind.get_strides_and_offset()[0], strict=True):
        step = mgpu.c(stride * mgpu.utils.bytewidth(kind.element_type), i64)
        offset = arith.muli(arith.extsi(i64, position), step)
        pointer = mgpu.utils.getelementptr(pointer, [offset], ir.IntegerType.get_signless(8))
    return pointer


def _load(
    ref: Ref, indices: Sequence[Scalar], when: Array | bool, results: list[Any]
) -> list[Array]:
    count = sum(map(_register_count, results))
    size = sum(math.prod(r.shape) // GROUP or 1 for r in results) * ref.dtype.itemsize

    def body(ref: ir.Value, predicate: list[ir.Value], *indices: list[ir.Value]) -> list[ir.Value]:
        unit = min(size, 4)
        kind = ir.VectorType.get((size // unit,), ir.IntegerType.get_signless(8 * unit))
        pointer = _pointer(ref, indices)
        branch = scf.IfOp(predicate[0], [kind], has_else=True)
        with ir.InsertionPoint(branch.then_block):
            scf.yield_([llvm.load(kind, pointer, alignment=min(size & -size, 16))])
        with ir.InsertionPoint(branch.else_block):
            scf.yield_([llvm.mlir_zero(kind)])
        return _cut(branch.results[0], count)

    layouts = [plgpu.RefType()] + [_SCALAR] * (1 + len(indices))
    return _inline(body, [ref, when, *indices], layouts, results)


def read(ref: Ref, *indices: Scalar, when: Array | bool = True) -> Array:
    """Returns `ref[indices]`. If `when` is false, returns zero and does not touch memory."""
    return _load(ref, indices, when, [_type((), ref.dtype)])[0]


def read_run(ref: Ref, *indices: Scalar, n: int, when: Array | bool = True) -> list[Array]:
    """Returns n elements from `ref[indices]` on, which must be aligned to their total size.

    No more than 16 bytes of alignment are needed.
    """
    return _load(ref, indices, when, [_type((), ref.dtype)] * n)


def load(ref: Ref, *indices: Scalar, n: int, when: Array | bool = True) -> Vector:
    """Returns the elements that `read_run` would, as a `Vector`."""
    return _load(ref, indices, when, [_type((n * GROUP,), ref.dtype)])[0]


def store(
    ref: Ref, *indices: Scalar, value: Array, when: Array | bool = True, byte: Scalar = 0
) -> None:
    """Writes a scalar or a `Vector` of any dtype, starting `byte` bytes after `ref[indices]`."""
    size = (value.size // GROUP or 1) * value.dtype.itemsize

    def body(ref: ir.Value, *scalars: list[ir.Value]) -> list[ir.Value]:
        registers, (predicate,), offset, *indices = scalars
        words = _concatenate(_cut(_concatenate(registers), -(-size // 4)))
        i8 = ir.IntegerType.get_signless(8)
        pointer = mgpu.utils.getelementptr(_pointer(ref, indices), offset, i8)
        with mgpu.when(predicate):
            llvm.store(words, pointer, alignment=min(size & -size, 16))
        return []

    layouts = [plgpu.RefType(), _layout(value)] + [_SCALAR] * (2 + len(indices))
    _inline(body, [ref, value, when, byte, *indices], layouts, [])


def start_copy(ref: Ref, *indices: Scalar, n: int, to: Array, when: Array) -> None:
    """Starts a `cp.async` of n elements from `ref[indices]` to the shared-memory address `to`."""
    size = n * ref.dtype.itemsize
    code = f"""{{ .reg .pred wanted;  setp.ne.b32 wanted, $2, 0;
        @wanted cp.async.{"cg" if size == 16 else "ca"}.shared.global [$0], [$1], {size}; }}"""

    def body(ref: ir.Value, *scalars: list[ir.Value]) -> list[ir.Value]:
        (target,), (predicate,), *indices = scalars
        source = llvm.ptrtoint(ir.IntegerType.get_signless(64), _pointer(ref, indices))
        mgpu.utils.inline_ptx(code, target, source, predicate, has_side_effects=True)
        return []

    layouts = [plgpu.RefType()] + [_SCALAR] * (2 + len(indices))
    _inline(body, [ref, to, jnp.int32(when), *indices], layouts, [])


def prefetch(ref: Ref, *indices: Scalar, when: Array) -> None:
    """Starts bringing the 64 bytes around `ref[indices]` into L2."""
    code = "{ .reg .pred wanted;  setp.ne.b32 wanted, $1, 0;  @wanted prefetch.global.L2 [$0]; }"

    def body(ref: ir.Value, predicate: list[ir.Value], *indices: list[ir.Value]) -> list[ir.Value]:
        source = llvm.ptrtoint(ir.IntegerType.get_signless(64), _pointer(ref, indices))
        mgpu.utils.inline_ptx(code, source, *predicate, has_side_effects=True)
        return []

    layouts = [plgpu.RefType()] + [_SCALAR] * (1 + len(indices))
    _inline(body, [ref, jnp.int32(when), *indices], layouts, [])


def await_copies() -> None:
    """Waits for every `start_copy` that this thread has issued."""
    ptx("cp.async.wait_all;")


def shared_address(ref: Ref, transforms: tuple[Any, ...] = ()) -> Array:
    """Returns a buffer's address in shared memory, for use in `ptx`."""

    def body(ref: ir.Value) -> list[ir.Value]:
        return [llvm.ptrtoint(ir.IntegerType.get_signless(32), mgpu.utils.memref_ptr(ref))]

    return _inline(body, [ref], [plgpu.RefType(transforms)], [_type((), jnp.int32)])[0]


def evict_first() -> None:
    """Gives the preceding copy to or from shared memory the cache hint `L2::evict_first`.

    Pallas has no argument for that, so this amends the instruction that it has just emitted.
    """

    def body() -> list[ir.Value]:
        *_, previous, last = ir.InsertionPoint.current.block.operations
        if isinstance(last, nvvm.CpAsyncBulkCommitGroupOp):
            _replace_store(previous)
        elif isinstance(last, llvm.InlineAsmOp):  # a bulk copy of contiguous bytes
            head, operands = last.asm_string.value.split("::bytes ")
            code = f"{head}::bytes.L2::cache_hint {operands.replace(';', f', {_EVICT_FIRST};')}"
            last.asm_string = ir.StringAttr.get(code)
        else:
            nvvm.cp_async_bulk_tensor_shared_cluster_global(
                *(last.dstMem, last.tmaDescriptor, list(last.coordinates), last.mbar, []),
                l2_cache_hint=mgpu.c(_EVICT_FIRST, ir.IntegerType.get_signless(64)),
                predicate=last.predicate,
            )
            last.erase()
        return []

    _inline(body, [], [], [])


def _replace_store(copy: Any) -> None:
    """Replaces a TMA store by PTX with the hint, as MLIR's op takes no hint with a predicate."""
    rank = len(copy.coordinates)
    coordinates = ", ".join(f"${3 + axis}" for axis in range(rank))
    code = f"""@$0 cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group.L2::cache_hint
        [$2, {{{coordinates}}}], [$1], {_EVICT_FIRST};"""
    operands = [copy.predicate, copy.srcMem, copy.tmaDescriptor, *copy.coordinates]
    with ir.InsertionPoint(copy):
        void = ir.Type.parse("!llvm.void")
        llvm.inline_asm(void, operands, code, "b,r,l" + ",r" * rank, has_side_effects=True)
    copy.erase()
