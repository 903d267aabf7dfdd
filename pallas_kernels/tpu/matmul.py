"""Implements the one matrix product behind the TPU's linears and experts.

A step multiplies a tile of rows by some columns of one matrix, while Pallas fetches the next.
It widens 256 inputs at a time to bfloat16, the depth of the matrix unit, and adds in their order.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels.formats.tpu import LANES, Lanewise, padded, round_up
from pallas_kernels.formats.weights import FP4_GROUP, Index, Plain
from pallas_kernels.tpu import codes
from pallas_kernels.tpu.launch import Ref, dot, launch

FEWEST_ROWS, MOST_ROWS = 16, 256  # in a tile
DEPTH = 256
BLOCK_BYTES = 4 << 20  # of weights


def row_tile(rows: int) -> int:
    """Returns how many rows a tile has, in a product of this many rows."""
    return min(round_up(rows, FEWEST_ROWS), MOST_ROWS)


def matmul(
    x: Array,  # [T, G * in] bfloat16
    weight: Lanewise | Plain,
    layer: Index,
    dtype: DTypeLike,
    schedule: tuple[Array, Array] | None = None,
) -> Array:
    """Multiplies group g of x's columns by matrix g, and returns [T, G * out].

    A `schedule` instead splits the rows into equal tiles. It holds each tile's matrix index, and
    how many tiles to compute. The other tiles' outputs are undefined.
    """
    rows, (outputs, inputs) = len(x), weight.shape[-2:]
    groups = x.shape[1] // inputs
    tile = rows // len(schedule[0]) if schedule else row_tile(rows)
    tiles = -(-rows // tile)
    matrices, used = schedule or (jnp.zeros(tiles), tiles)
    lanewise = isinstance(weight, Lanewise)
    depth, bits = (weight.depth, weight.bits) if isinstance(weight, Lanewise) else (inputs, 16)
    run = next((size for size in (DEPTH, LANES) if depth % size == 0), depth)
    width = round_up(outputs, LANES)
    fitting = (n for n in (512, 256) if width % n == 0 and n * depth * bits <= 8 * BLOCK_BYTES)
    columns = next(fitting, LANES)

    def block(array: Array) -> pl.BlockSpec:
        if not lanewise:
            return pl.BlockSpec((None, columns, depth), lambda t, g, c, s: (s[0][0], c, 0))
        shape = None, None, array.shape[2], columns
        return pl.BlockSpec(shape, lambda t, g, c, s: (s[0][0], s[1][t] + g, 0, c))

    def kernel(_: Any, inputs: tuple[Ref, Any], out: Ref, __: Any) -> None:
        x, weight_refs = inputs

        def add(step: Array, total: Array) -> Array:
            span = pl.ds(pl.multiple_of(step * run, run), run) if run < depth else slice(None)
            if lanewise:
                return _add_run(total, x[:, span], weight_refs, step)
            values = lax.bitcast_convert_type(weight_refs.values[:, span], jnp.bfloat16)
            return total + dot(x[:, span], values, transposed=True)

        total = lax.fori_loop(0, depth // run, add, jnp.zeros(out.shape, jnp.float32))
        out[...] = total.astype(dtype)

    steps = width // columns
    x = lax.collapse(padded(x.reshape(rows, groups, inputs), tile, 1, depth), 1)
    blocks = pl.BlockSpec((tile, depth), lambda t, g, c, _: (t, g)), jax.tree.map(block, weight)
    shape = jax.ShapeDtypeStruct((tiles * tile, groups * width), dtype)
    result = shape, pl.BlockSpec((tile, columns), lambda t, g, c, _: (t, g * steps + c))
    grid, scalars = (used, groups, steps), (layer, matrices)
    out = launch(kernel, "matmul", grid, scalars, ((x, weight), blocks), result)
    return lax.collapse(out.reshape(-1, groups, width)[:rows, :, :outputs], 1)


def _add_run(total: Array, x: Array, weight: Any, step: Array) -> Array:
    """Adds x times the matrix's inputs in run number `step`. `weight` holds Pallas references."""
    run, bits, group = x.shape[1], weight.bits, weight.group
    words = run * bits // 32
    values = codes.floats(weight.words[pl.ds(pl.multiple_of(step * words, words), words)], bits)
    if weight.scales is None:
        return total + dot(x, values)
    lines = run // group // (1 if bits == 8 else 4)
    scales = jnp.concatenate([weight.scales[pl.ds(step * lines + i, 1)] for i in range(lines)])
    if bits == 4 and group == FP4_GROUP:
        return total + dot(x, codes.scaled(values, codes.powers(scales), group))
    if bits == 4:
        last = weight.words.shape[0] * 8 // group // 4
        values = codes.scaled(values, codes.floats(scales, 8), group)
        return total + dot(x, values * codes.floats(weight.scales[last : last + 1], 32))
    scales = codes.floats(scales, 32)
    if not (weight.dense and group == LANES):
        return total + dot(x, codes.scaled(values, scales, group))
    # A dense weight is not rounded to bfloat16, and its scales may be any numbers.
    for i in range(lines):
        span = slice(i * group, (i + 1) * group)
        total += dot(x[:, span], values[span]) * scales[i : i + 1]
    return total
