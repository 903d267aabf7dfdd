"""Pools each completed group of tokens into an entry, by a softmax over their gates.

A block takes some channels of a stripe of consecutive rows, and pools at each row that completes a
group. The kernel is latency-bound, so neighbouring lanes share a group's tokens. A token comes from
this step's rows if it is among them, and otherwise from the compressor tail, with the same
arithmetic either way. A second kernel then copies each sequence's last rows into its tail.
"""

import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels.formats.weights import Index
from pallas_kernels.hopper import thread
from pallas_kernels.hopper.collectives import Combine, across_lanes, across_warp, fold
from pallas_kernels.hopper.launch import launch, like, scalar
from pallas_kernels.hopper.rowwise import HEAD_SIZES
from pallas_kernels.hopper.thread import GROUP, WARP, Ref, Vector
from pallas_kernels.ops import supports

RUN, MEMBERS = 4, 4  # the channels, and the tokens of a group, that a thread takes


def _continues(slots: Ref, positions: Ref, row: Array, distance: Array | int) -> Array:
    """Says whether the row `distance` away belongs to the same sequence."""
    other = row + distance
    exists = (other >= 0) & (other < slots.shape[0])
    slot, position = (thread.read(ref, other, when=exists) for ref in (slots, positions))
    return exists & (position >= 0) & (slot == thread.read(slots, row))


def _pool(
    raw: Array, bias: Array, tails: Array, rows: tuple[Array, ...], overlap: bool, dtype: DTypeLike
) -> Array:
    (_, ratio, width), ring = bias.shape, tails.shape[2]
    span, channels = ratio * (1 + overlap), width // (1 + overlap)
    lanes = min(WARP, pl.next_power_of_2(-(-span // MEMBERS)))

    def kernel(stripe: Array, part: Array, *refs: Ref) -> None:
        raw, bias, tails, rows, out = refs
        (layers, slots, positions), first = rows, stripe * lanes
        run, lane = thread.divide(part * GROUP + thread.index(), lanes)
        layer, channel = thread.read(layers, 0), jnp.minimum(RUN * run, channels - RUN)

        def fetch(row: Array, member: Array) -> tuple[Vector, Vector]:
            slot, position = thread.read(slots, row), thread.read(positions, row)
            back, (half, within) = span - 1 - member, thread.divide(member, ratio)
            column, exists = half * channels + channel, (back >= 0) & (back <= position)
            in_step = exists & _continues(slots, positions, row, -back)
            ring_row = thread.divide(position - back, ring)[1]
            value, gate = (
                thread.load(raw, row - back, offset, n=RUN, when=in_step)
                + thread.load(tails, layer, slot, ring_row, offset, n=RUN, when=exists & ~in_step)
                for offset in (column, width + column)
            )
            gate += thread.load(bias, layer, within, column, n=RUN, when=exists)
            return value, gate + jnp.where(exists, 0, -jnp.inf)

        def over_group(values: Sequence[Vector], combine: Combine = operator.add) -> Vector:
            by_channel = thread.split(fold(values, combine))
            return thread.join([across_lanes(x, lanes, combine) for x in by_channel])

        def pool(row: Array) -> None:
            members = [fetch(row, start + lane) for start in range(0, span, lanes)]
            max_gate = over_group([gate for _, gate in members], jnp.maximum)
            weights = [jnp.exp(gate - max_gate) for _, gate in members]
            weighted = [weight * value for weight, (value, _) in zip(weights, members, strict=True)]
            entry = (over_group(weighted) / over_group(weights)).astype(dtype)
            thread.store(out, row, channel, value=entry, when=(lane == 0) & (RUN * run < channels))

        real = first + lane < positions.shape[0]
        position = thread.read(positions, first + lane, when=real)
        completes = real & (position >= 0) & (thread.divide(position + 1, ratio)[1] == 0)
        completing = across_warp(jnp.where(completes, 1 << lane, 0), "or")

        @pl.loop(0, jnp.where(completing == 0, 0, lanes))
        def _(i: Array) -> None:
            pl.when((completing >> i) & 1 == 1)(lambda: pool(first + i))

    grid = -(-len(raw) // lanes), -(-channels // RUN * lanes // GROUP)
    out = [like((len(raw), channels), dtype)]
    return launch("pool_groups", kernel, raw, bias, tails, rows, grid=grid, out=out)[0]


def _keep_tails(raw: Array, tails: Array, rows: tuple[Array, ...], pooled: Array) -> Array:
    """Writes each sequence's last rows into its compressor tail.

    Taking `pooled` as an operand orders this after the pooling, so XLA need not copy the tails.
    """
    ring, width, new_tails = tails.shape[2], raw.shape[1], jax.new_ref(tails)

    def kernel(row: Array, raw: Ref, rows: Ref, _pooled: Ref) -> None:
        layers, slots, positions = rows
        position = thread.read(positions, row)

        @pl.when((position >= 0) & ~_continues(slots, positions, row, ring))
        def _() -> None:
            to = thread.read(layers, 0), thread.read(slots, row), thread.divide(position, ring)[1]
            columns = [start + 4 * thread.index() for start in range(0, width, 4 * GROUP)]
            runs = [thread.load(raw, row, column, n=4, when=column < width) for column in columns]
            for column, run in zip(columns, runs, strict=True):
                thread.store(new_tails, *to, column, value=run, when=column < width)

    launch("keep_tails", kernel, raw, rows, pooled, grid=(len(raw),))
    return jax.freeze(new_tails)


@supports(**HEAD_SIZES, index_head_size=[128])
@jax.jit(static_argnames=("overlap", "dtype"))
def compress(
    raw: Array,
    bias: Array,
    tails: Array,
    layer: Index,
    slot: Array,
    position: Array,
    *,
    overlap: bool,
    dtype: DTypeLike,
) -> tuple[Array, Array]:
    """Returns the entry [T, e] at each row that completes a group, and the new compressor tails."""
    rows = scalar(layer), slot, position
    pooled = _pool(raw, bias, tails, rows, overlap, dtype)
    return pooled, _keep_tails(raw, tails, rows, pooled)
