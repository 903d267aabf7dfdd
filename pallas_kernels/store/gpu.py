"""Normalises, rotates and packs KV rows, and scatters them into a pool, in one pass.

The lanes of at most one warp take a row.
"""

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.formats.rows import (
    Bf16Rows,
    Float32Rows,
    Fp4Rows,
    Fp8Rows,
    PagedRows,
    RowFormat,
)
from pallas_kernels.hopper import codes, rowwise, thread
from pallas_kernels.hopper.codes import RUN, load_floats, round_bf16
from pallas_kernels.hopper.collectives import across_lanes, exchange, fold, inverse_rms
from pallas_kernels.hopper.launch import launch, like
from pallas_kernels.hopper.paging import Pages
from pallas_kernels.hopper.rowwise import Place, head_blocks, head_lanes, head_runs, rotate_run
from pallas_kernels.hopper.thread import Ref, Scalar, Vector
from pallas_kernels.ops import supports


def _hadamard(run: Vector, width: int) -> Vector:
    """Applies the Hadamard transform, by butterflies within a thread and then between lanes."""
    values = thread.split(run)
    for bit in (1, 2, 4):
        values = [
            values[i ^ bit] - value if i & bit else value + values[i ^ bit]
            for i, value in enumerate(values)
        ]
    for step in range(head_lanes(width).bit_length() - 1):
        sign = jnp.where(thread.index() & (1 << step) == 0, 1.0, -1.0)
        values = [sign * value + exchange(value, 1 << step) for value in values]
    return thread.join(values) * width**-0.5


def _pack(
    out: Ref, address: tuple[Scalar, ...], row_format: RowFormat, run: Vector, loc: Place
) -> None:
    """Quantises a rotated run, and writes it into the row at `out[address]`."""
    _, column, real = loc
    assert not isinstance(row_format, Float32Rows)
    if isinstance(row_format, Bf16Rows):
        thread.store(out, *address, column >> 1, value=codes.to_bf16(run), when=real)
        return
    if isinstance(row_format, Fp8Rows):
        values, scale = codes.quantize_fp8(run, row_format.group)
        rotary = column - row_format.coded
        # Rows of an odd number of words are not aligned for a store of two.
        parts = thread.split(values, jnp.uint32) if row_format.words % 2 else [values]
        for i, part in enumerate(parts):
            thread.store(out, *address, (column >> 2) + i, value=part, when=real & (rotary < 0))
        if row_format.tail:
            word, bits = row_format.rotary_word + (rotary >> 1), codes.to_bf16(run)
            thread.store(out, *address, word, value=bits, when=real & (rotary >= 0))
    else:
        if isinstance(row_format, Fp4Rows) and row_format.hadamard:
            run = round_bf16(_hadamard(run, row_format.width))
        quantize = codes.quantize_fp4 if isinstance(row_format, Fp4Rows) else codes.quantize_nvfp4
        values, scale = quantize(run, row_format.group)
        thread.store(out, *address, column >> 3, value=values, when=real)
    group, within = thread.divide(column, row_format.group)
    word, byte = thread.divide(group, 4)
    first, value = real & (within == 0) & (group < row_format.groups), scale.astype(jnp.uint8)
    thread.store(out, *address, row_format.scale_word + word, value=value, when=first, byte=byte)


def _normalize(
    runs: list[Vector], columns: list[Array], gains: Ref, layer: Scalar, eps: float
) -> list[Vector]:
    """RMS-normalises the leading channels that `gains` covers, which must be whole runs."""
    width = gains.shape[1]
    leading = runs[: width // (head_lanes(width) * RUN)]
    squares = across_lanes(fold(fold([run * run for run in leading])), head_lanes(width))
    factor, pairs = inverse_rms(squares, width, eps), zip(leading, columns, strict=False)
    normed = [round_bf16(load_floats(gains, layer, at) * (run * factor)) for run, at in pairs]
    return normed + runs[len(normed) :]


@supports(**rowwise.HEAD_SIZES, index_head_size=[128])
@jax.jit(static_argnames="eps")
def store_rows(
    x: Array,
    gains: Array | None,
    cos_sin: Array | None,
    rows: PagedRows,
    slot: Array,
    index: Array,
    *,
    eps: float,
) -> Array:
    """Returns the pool with x [T, C] written at `index`. A negative index stores nothing."""
    (tokens, width), pool = x.shape, jax.new_ref(rows.pool)

    def kernel(block: Array, *refs: Ref) -> None:
        x, gains, cos_sin, pages, slot, index = refs
        locations = head_runs(block, tokens, width)
        token = locations[0].row
        columns = [jnp.minimum(loc.column, width - RUN) for loc in locations]
        runs = [load_floats(x, token, column) for column in columns]
        index = thread.read(index, token)
        stores = locations[0].real & (index >= 0)
        address = pages.find(pool, thread.read(slot, token), index, stores)
        if gains is not None:
            runs = _normalize(runs, columns, gains, address[0], eps)
        if cos_sin is not None:
            runs[-1] = round_bf16(rotate_run(runs[-1], columns[-1], width, cos_sin, token))
        for run, loc in zip(runs, locations, strict=True):
            _pack(pool, address, rows.format, run, loc._replace(real=stores & (loc.column < width)))

    operands = x, gains, cos_sin, Pages.of(rows), slot, index
    launch("store_rows", kernel, *operands, grid=head_blocks(tokens, width))
    return jax.freeze(pool)


@supports(rotary_size=[64], index_head_size=[128])
@jax.jit(static_argnames="row_format")
def pack_queries(queries: Array, cos_sin: Array, *, row_format: RowFormat) -> Array:
    """Rotates and packs the indexer's queries in the format of its keys: [T, H, words]."""
    tokens, heads, width = queries.shape

    def kernel(block: Array, queries: Ref, cos_sin: Ref, out: Ref) -> None:
        (loc,) = head_runs(block, tokens * heads, width)
        token, head = thread.divide(loc.row, heads)
        run = load_floats(queries, token, head, loc.column)
        run = round_bf16(rotate_run(run, loc.column, width, cos_sin, token))
        _pack(out, (token, head), row_format, run, loc)

    out = [like((tokens, heads, row_format.words), row_format.dtype)]
    grid = head_blocks(tokens * heads, width)
    return launch("pack_queries", kernel, queries, cos_sin, grid=grid, out=out)[0]
