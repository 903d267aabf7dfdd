"""Reads and packs a parameter a piece at a time, both for loading and for weight updates.

Throughout, `stored` is a tensor's format in the checkpoint, and `held` its format on the device.
A stack is a parameter's array over all the layers that have it.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import compress, product, zip_longest
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from dsv4_jax.checkpoint.inventory import Inventory
from dsv4_jax.checkpoint.loading import scales
from dsv4_jax.checkpoint.loading.host_memory import loading_jit
from dsv4_jax.families.tensors.dtypes import DTYPES
from dsv4_jax.families.tensors.spec import Form, ParamSpec, Placement, Shape, Storage
from pallas_kernels.formats.tpu import Lanewise
from pallas_kernels.formats.weights import NVFP4_GROUP, Fp8, Plain, Split, Tiled

# The most that is read at once, unless one layer's dense matrix or one expert is larger.
PIECE_BYTES = 32 << 20

_pack_fp4 = loading_jit(Tiled.pack_fp4, static_argnames="input_group")
_pack_nvfp4 = loading_jit(Tiled.pack_nvfp4)
_pack_fp8 = loading_jit(Tiled.pack_fp8, static_argnames=("block", "power_scales"))
_pack_bf16 = loading_jit(Tiled.pack_bf16)
_pack_split = loading_jit(Split.pack)


class Piece(NamedTuple):
    """Selects part of a stack: some layers and, of each, some items (experts or rows)."""

    layers: range
    items: range


def host_device() -> jax.Device:
    """Returns the CPU device, or the first local one if JAX has been told to do without the CPU."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return jax.local_devices()[0]


def held_as(spec: ParamSpec, stored: Storage, dtype: DTypeLike) -> Storage:
    """Returns the format in which a parameter is held on the device, for activations of `dtype`."""
    if spec.form in (Form.FLOATS, Form.SPLIT):
        return Storage.F32
    if spec.band and stored.quantized:  # dummy weights; real ones are expanded first
        return Storage.BF16
    return Storage.BF16 if stored is Storage.F32 and dtype == jnp.bfloat16 else stored


def storage_of(param: Any) -> Storage:
    """Returns the format in which a loaded parameter is held."""
    match param:
        case Tiled() if param.row_scales is not None:
            return Storage.NVFP4
        case Lanewise(bits=4) if param.group == NVFP4_GROUP:
            return Storage.NVFP4
        case Tiled(bits=bits) | Lanewise(bits=bits):
            return {4: Storage.FP4, 8: Storage.FP8, 16: Storage.BF16}[bits]
        case Fp8():
            return Storage.FP8
        case Plain(values=values):
            return Storage.BF16 if values.dtype == np.uint16 else Storage.F32
        case Split():
            return Storage.F32
    return Storage.INTEGER if param.dtype == np.int32 else Storage.F32


def stack_bytes(spec: ParamSpec, held: Storage) -> int:
    """Returns the bytes of a parameter's values, without scales or padding."""
    return math.prod(held.values_shape(spec.shape)) * DTYPES[held.value].itemsize


def item_count(spec: ParamSpec) -> int:
    return spec.count if spec.form is Form.EXPERTS else spec.joined[0]


def piece_bytes(spec: ParamSpec, held: Storage, piece: Piece) -> int:
    cells = len(spec.prefixes) * item_count(spec)
    return stack_bytes(spec, held) * len(piece.layers) * len(piece.items) // cells


def cut_stack(spec: ParamSpec, held: Storage, limit: int) -> list[Piece]:
    """Covers `spec` with pieces of about `limit` bytes. The expert bank's are each of one layer."""
    if stack_bytes(spec, held) <= limit and spec.placement is Placement.DEVICE:
        return [_whole(spec)]
    first = cut_layer(spec, held, 0, limit)
    return [Piece(range(x, x + 1), items) for x in range(len(spec.prefixes)) for _, items in first]


def cut_layer(spec: ParamSpec, held: Storage, layer: int, limit: int | None = None) -> list[Piece]:
    """Cuts a layer into pieces of one shape, to share programs. The last may overlap another."""
    items, size = item_count(spec), stack_bytes(spec, held) / len(spec.prefixes)
    plain = spec.form in (Form.EMBEDDING, Form.DENSE) and held is not Storage.FP8
    can_cut = spec.form is Form.EXPERTS or (plain and len(spec.parts) == 1)
    step = math.ceil(items / math.ceil(size / (limit or PIECE_BYTES))) if can_cut else items
    firsts = [*range(0, items - step, step), items - step]
    return [Piece(range(layer, layer + 1), range(first, first + step)) for first in firsts]


def start_of(spec: ParamSpec, piece: Piece) -> tuple[int, ...]:
    """Returns the index at which a piece starts in its shard, for `place`."""
    start = piece.layers.start, piece.items.start
    return start[1:] if spec.form is Form.EMBEDDING else start  # it has no axis of layers


def box_of(spec: ParamSpec, piece: Piece, shape: Shape) -> tuple[slice, ...]:
    """Returns where a piece of a shard lies in an array of the whole parameter, of this shape."""
    # Along its items, an array may count scales or groups instead, but always in proportion.
    size, count = shape[0 if spec.form is Form.EMBEDDING else 1], item_count(spec.whole or spec)
    first = spec.first_expert + spec.first_row + piece.items.start
    items = slice(first * size // count, (first + len(piece.items)) * size // count)
    layers = slice(piece.layers.start, piece.layers.stop)
    return (items,) if spec.form is Form.EMBEDDING else (layers, items)


def read_piece(
    spec: ParamSpec,
    held: Storage,
    piece: Piece,
    inventory: Inventory,
    empty: Callable[[Shape, Any], np.ndarray] = np.empty,
) -> list[np.ndarray]:
    """Reads the piece's values and then any scales, with zeros for tensors that are absent."""
    arrays, part_rows = _blank(spec, held, piece, empty), list(_part_rows(spec, held))
    by_expert = spec.form is Form.EXPERTS
    experts = piece.items if by_expert else range(1)
    first_rows = [first + (0 if by_expert else piece.items.start) for first in spec.first_rows()]
    for (i, layer), (j, expert) in product(enumerate(piece.layers), enumerate(experts)):
        for spans, first, name in zip_longest(part_rows, first_rows, spec.names(layer, expert)):
            outs = [array[i, j, rows] for array, rows in zip(arrays, spans, strict=False)]
            if name in inventory.tensors:
                _read_part(spec, held, inventory, name, first, *outs)
            else:
                for out in outs:
                    out.fill(0)
    return arrays


def pack_piece(spec: ParamSpec, held: Storage, arrays: list[np.ndarray]) -> Any:
    """Turns what `read_piece` gives into the parameter's own type, on the default device."""
    return pack_arranged(spec, held, _arranged(spec, held, *arrays))


def pack_arranged(spec: ParamSpec, held: Storage, arrays: list[np.ndarray]) -> Any:
    """Packs values and any scales that have the axes of `spec.shape`, and narrow floats as bits."""
    if spec.form is not Form.SPLIT:
        # A program that started sooner would hold up the device until its input had arrived.
        return pack(spec, held, *jax.block_until_ready(jax.device_put(arrays)))
    # The only packing that does arithmetic, and devices disagree about subnormal numbers.
    with jax.default_device(host_device()):
        packed = jax.device_get(pack(spec, held, *arrays))
    return jax.device_put(packed)


def pack_mask(spec: ParamSpec, held: Storage, piece: Piece, parts: tuple[bool, ...]) -> Any:
    """Returns a packed piece in which every bit that comes from the chosen `parts` is set.

    Packing only moves bits about, so this holds even where two parts share a tile.
    """
    arrays = _blank(spec, held, piece)
    for spans in compress(_part_rows(spec, held), parts):
        for array, rows in zip(arrays, spans, strict=False):
            array[:, :, rows].view(np.uint8)[...] = 0xFF
    return pack_piece(spec, held, arrays)


def packed_type(spec: ParamSpec, held: Storage) -> Any:
    """Returns the whole packed parameter, with abstract arrays."""

    def abstract(shape: Shape, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype))

    def packed(*arrays: Any) -> Any:
        return pack(spec, held, *_arranged(spec, held, *arrays))

    return jax.eval_shape(packed, *_blank(spec, held, _whole(spec), abstract))


# Compiled apart from packing, whose transposes could make XLA copy the stack to another layout.
@partial(loading_jit, donate_argnames="whole")
def place(whole: Any, piece: Any, start: tuple[Array, ...], mask: Any = None) -> Any:
    """Writes `piece`, or only the bits of it that are set in `mask`, into `whole`.

    There is an index for each axis: a flat one would overflow 32 bits.
    """

    def write(whole: Array, piece: Array, mask: Array | None = None) -> Array:
        index = start + (0,) * (whole.ndim - len(start))
        if mask is not None:
            old = lax.dynamic_slice(whole, index, piece.shape)
            old, new, mask = (x.view(f"uint{8 * x.itemsize}") for x in (old, piece, mask))
            piece = (old & ~mask | new & mask).view(piece.dtype)
        return lax.dynamic_update_slice(whole, piece, index)

    return jax.tree.map(write, whole, piece, *([] if mask is None else [mask]))


def _whole(spec: ParamSpec) -> Piece:
    return Piece(range(len(spec.prefixes)), range(item_count(spec)))


def _blank(
    spec: ParamSpec, held: Storage, piece: Piece, make: Callable[[Shape, Any], Any] = np.zeros
) -> list[Any]:
    """Allocates the piece's values and any scales, each [layers, experts or 1, rows, ...]."""
    items = len(piece.items)
    experts, rows = (items, spec.joined[0]) if spec.form is Form.EXPERTS else (1, items)
    shape = len(piece.layers), experts, rows, *spec.joined[1:]
    arrays = [make(held.values_shape(shape), DTYPES[held.value])]
    if held.quantized:
        dtype = np.float32 if held is Storage.FP8 else np.uint8
        arrays.append(make(held.scales_shape(shape, spec.block), dtype))
    if held is Storage.NVFP4:
        arrays.append(make(shape[:-1], np.float32))
    return arrays


def _part_rows(spec: ParamSpec, held: Storage) -> Iterator[tuple[slice, slice, slice]]:
    """Yields, for each part, its rows in each of the arrays that `_blank` may return."""
    start, down = 0, held.block(spec.block)[0]
    for shape in spec.parts.values():
        end = start + shape[0]
        yield slice(start, end), slice(start // down, -(-end // down)), slice(start, end)
        start = end


def _read_part(
    spec: ParamSpec,
    held: Storage,
    inventory: Inventory,
    name: str,
    first_row: int,
    values: np.ndarray,
    *scale_arrays: np.ndarray,
) -> None:
    tensor, stored = inventory[name], inventory.storage(name)
    assert stored
    if held.quantized:
        tensor.read_into(values.view(DTYPES[tensor.dtype]), first_row)
        scales.read_scales_into(scale_arrays, spec, inventory, name, first_row)
    elif stored.quantized:
        scales.expand_into(values, spec, inventory, name, first_row)
    else:
        tensor.read_into(values, first_row)
    if spec.form is Form.EXPERT_IDS:
        for token, column in np.argwhere((values < 0) | (values >= spec.count))[:1]:
            sends = f"sends token {token} to expert {values[token, column]}"
            raise tensor.error(f"{sends}, but there are {spec.count} experts")


def pack(spec: ParamSpec, held: Storage, *arrays: Any) -> Any:
    """Wraps or tiles what `pack_arranged` takes. It moves no array, so it may be traced."""
    match spec.form, held:
        case Form.FLOATS | Form.EXPERT_IDS, _:
            return arrays[0]
        case Form.SPLIT, _:
            return _pack_split(*arrays)
        case Form.DENSE, Storage.FP8:
            return Fp8(arrays[0], arrays[1], spec.block)
        case _, Storage.FP8:
            powers = spec.scaling.dtype == "F8_E8M0"
            return _pack_fp8(*arrays, block=spec.block, power_scales=powers)
        case _, Storage.FP4:
            return _pack_fp4(*arrays, input_group=spec.block[1])
        case _, Storage.NVFP4:
            return _pack_nvfp4(*arrays)
        case Form.GROUPS | Form.EXPERTS, Storage.BF16:
            return _pack_bf16(*arrays)
    return Plain(arrays[0])


def _arranged(
    spec: ParamSpec, held: Storage, values: np.ndarray, *scale_arrays: np.ndarray
) -> list[np.ndarray]:
    """Turns what `read_piece` gives into what `pack_arranged` takes."""
    if held is Storage.INTEGER:
        values = values.astype(np.int32)
    elif held is not Storage.F32:
        values = values.view(f"uint{8 * values.itemsize}")
    return [_with_spec_axes(spec, x) for x in (values, *scale_arrays)]


def _with_spec_axes(spec: ParamSpec, x: np.ndarray) -> np.ndarray:
    """Rearranges [layers, experts or 1, rows, ...] into the axes of `spec.shape`."""
    match spec.form:
        case Form.EXPERTS:
            return x
        case Form.GROUPS:
            x = x.reshape(len(x), spec.count, -1, x.shape[-1])
            x = x[:, :, spec.band.start : spec.band.stop] if spec.band else x
            return x.swapaxes(2, 3) if spec.transposed else x
        case Form.EMBEDDING:
            return x[0, 0]
    return x[:, 0].take(spec.row_order(x.shape[2]), axis=1) if spec.interleaved else x[:, 0]
