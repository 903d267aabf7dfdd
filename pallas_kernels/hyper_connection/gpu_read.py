"""One pass over the streams: a sublayer's write, the projection, and the next sublayer's read.

A cluster of eight blocks takes eight or sixteen tokens, and each of its warps 32 columns of all
four streams, which stay in registers throughout. The projection and both norms are sums over the
cluster. Few tokens are bound by latency, and many by L2, from which each cluster reads the
projection again.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.formats.weights import Index, Split
from pallas_kernels.hopper import cluster, thread
from pallas_kernels.hopper.cluster import PEERS, Sums
from pallas_kernels.hopper.codes import RUN, group_amax, load_floats, round_bf16, to_bf16
from pallas_kernels.hopper.collectives import (
    across_lanes,
    fold,
    from_lane,
    inverse_rms,
    reciprocal,
    sync_group,
)
from pallas_kernels.hopper.launch import launch, like, scalar
from pallas_kernels.hopper.quantized import codes_and_scales, store_quantized
from pallas_kernels.hopper.rowwise import Place
from pallas_kernels.hopper.thread import GROUP, WARP, Ref, Vector
from pallas_kernels.hyper_connection.reference import Connection

STREAMS = 4
QUAD, EIGHT = 4, 8  # `mma` gives each of eight tokens four lanes
SQUARES, FIRST_DOT = 0, 1  # the columns of a token's sums
FEW_TOKENS = 128


class Pending(NamedTuple):
    y: Any  # [T, D]
    mixing: Any  # [T, 1 + n, n]


class Results(NamedTuple):
    """Each is None unless it was asked for."""

    streams: Any  # after the write
    parts: Any  # [T, peer, 32]: each block's part of a token's sums
    x: Any
    quantized: Any  # its codes and scales


def sigmoid(x: Array) -> Array:
    return reciprocal(1 + jnp.exp(-x))


def weighted_sum(shares: list[Array], runs: list[Vector]) -> Vector:
    return round_bf16(fold([share * run for share, run in zip(shares, runs, strict=True)]))


def load_streams(streams: Ref, pending: Pending | None, place: Place, inside: Any) -> list[Vector]:
    """A bfloat16 run of each stream, after any pending write. Unless `inside`, they are zero."""
    token, column, _ = place
    runs = [thread.load(streams, token, i, column, n=RUN, when=inside) for i in range(STREAMS)]
    if pending is None:
        return runs
    new, old = load_floats(pending.y, token, column, when=inside), _widen(runs)
    write, *mix = (
        thread.read_run(pending.mixing, token, i, 0, n=STREAMS) for i in range(1 + STREAMS)
    )
    for j in range(STREAMS):
        first, *rest = (mix[i][j] * old[i] for i in range(STREAMS))
        runs[j] = to_bf16(write[j] * new + sum(rest, first))
    return runs


def _widen(runs: list[Vector]) -> list[Vector]:
    return [run.astype(jnp.float32) for run in runs]


def _multiply(total: list[Array], high: Vector, low: Vector, x: Vector) -> list[Array]:
    """Adds eight rows of two terms, times eight tokens, over the 32 columns of a warp.

    Both operands have a lane's eight columns where `mma` expects others, which comes to the same.
    """
    code = """mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32
        {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"""
    upper, lower, tokens = (thread.split(run, jnp.uint32) for run in (high, low, x))
    for i in (0, 2):
        operands = upper[i], lower[i], upper[i + 1], lower[i + 1], *tokens[i : i + 2]
        total = thread.ptx(code, *operands, *total, returns=[jnp.float32] * 4)
    return total


def _project(
    projection: Split,
    layer: Array,
    eights: list[list[Vector]],
    column: Array,
    inside: Any,
    to: Sums,
) -> None:
    """By two of the three terms: 16 bits, eight more than the streams have."""
    terms, (row, quarter) = projection.terms, thread.divide(thread.index() & (WARP - 1), QUAD)
    term_rows = terms.shape[1] // (3 * projection.slices)
    width = terms.shape[2] * projection.slices // STREAMS
    places = [thread.divide(i * width + column, terms.shape[2]) for i in range(STREAMS)]

    def load(first: int, piece: Array, within: Array) -> list[Vector]:
        rows = [(3 * piece + term) * term_rows + first + row for term in range(2)]
        return [thread.load(terms, layer, at, within, n=RUN, when=inside) for at in rows]

    weights = {first: [load(first, *at) for at in places] for first in range(0, term_rows, EIGHT)}
    for first, by_stream in weights.items():
        for eight, runs in enumerate(eights):
            total = [jnp.float32(0)] * 4
            for (high, low), run in zip(by_stream, runs, strict=True):
                total = _multiply(total, high, low, run)
            for i in range(2):
                token = eight * EIGHT + 2 * quarter + i
                to.put(token, FIRST_DOT + first + row, total[i] + total[2 + i])


def _put_squares(runs: list[Vector], token: Array, to: Sums) -> None:
    squares = across_lanes(fold(fold([run * run for run in runs])), QUAD)
    to.put(token, SQUARES, squares, when=thread.index() & (QUAD - 1) == 0)


def _quantize(rows: list[Vector], places: list[Place], scratch: Ref, out: list[Ref]) -> None:
    """The 128 columns of a scale are those of a warpgroup."""
    (warp, lane), rows = thread.divide(thread.index(), WARP), _widen(rows)
    for eight, run in enumerate(rows):
        thread.store(scratch, eight, lane >> 2, warp, value=group_amax(run, QUAD * RUN))
    sync_group()
    for eight, (run, place) in enumerate(zip(rows, places, strict=True)):
        amax = fold(thread.read_run(scratch, eight, lane >> 2, warp & -4, n=4), jnp.maximum)
        store_quantized(out, place, run, amax)


def read(
    streams: Array,
    pending: Pending | None,
    connection: Connection,
    layer: Index,
    *,
    eps: float,
    norm_eps: float,
    sums_up: bool = True,
    quantizes: bool = False,
) -> Results:
    tokens, n, width = streams.shape
    groups = -(-width // (PEERS * GROUP))
    warps, has_registers = groups * GROUP // WARP, groups <= 4
    tile = EIGHT * (2 if tokens > FEW_TOKENS and has_registers else 1)

    def kernel(block: Array, *refs: Any) -> None:
        streams, pending, connection, layer, out, dots, squares, amaxes = refs
        if sums_up:
            cluster.prepare([dots, squares])
        layer, (warp, lane) = thread.read(layer, 0), thread.divide(thread.index(), WARP)
        own, quarter = thread.divide(lane, QUAD)
        column = ((cluster.own_peer() * warps + warp) * QUAD + quarter) * RUN
        inside = True if width == PEERS * groups * GROUP else column < width
        rows, first = [eight + own for eight in range(0, tile, EIGHT)], block * tile
        places = [
            Place(jnp.minimum(first + row, tokens - 1), column, (first + row < tokens) & inside)
            for row in rows
        ]

        eights = [load_streams(streams, pending, place, inside) for place in places]
        for runs, row, (token, _, real) in zip(eights, rows, places, strict=True):
            for i, run in enumerate(runs if pending else ()):
                thread.store(out.streams, token, i, column, value=run, when=real)
            _put_squares(_widen(runs), row, dots)
        _project(connection.projection, layer, eights, column, inside, dots)
        if sums_up:
            scale = thread.read(connection.scale, layer, 0)
            base = thread.read(connection.base, layer, quarter)
            gain = load_floats(connection.gain, layer, column, when=inside)
            cluster.await_peers()
        for row, slot, real, part in dots.of_block():
            if sums_up:
                dots.send(row, slot, real, part)
            if out.parts is not None:
                at = first + row, cluster.own_peer(), slot
                thread.store(out.parts, *at, value=part, when=real & (first + row < tokens))
        if not sums_up:
            return

        def collapse(runs: list[Vector], row: Array) -> Vector:
            factor = inverse_rms(dots.total(row, SQUARES), n * width, norm_eps)
            share = sigmoid(scale * (dots.total(row, FIRST_DOT + quarter) * factor) + base) + eps
            shares = [from_lane(share, own * QUAD + i) for i in range(n)]
            x = weighted_sum(shares, _widen(runs))
            _put_squares([x], row, squares)
            return x

        dots.wait()
        collapsed = list(map(collapse, eights, rows))
        for part in squares.of_block():
            squares.send(*part)
        squares.wait()
        factors = [inverse_rms(squares.total(row, SQUARES), width, norm_eps) for row in rows]
        normed = [
            to_bf16(gain * (x * factor)) for x, factor in zip(collapsed, factors, strict=True)
        ]
        for x, (token, _, real) in zip(normed, places, strict=True):
            thread.store(out.x, token, column, value=x, when=real)
        if quantizes:
            _quantize(normed, places, amaxes, out.quantized)

    writes = connection.base.shape[1] > n
    out = Results(
        streams=pending and like(streams.shape, streams.dtype),
        parts=like((tokens, PEERS, WARP), jnp.float32) if writes else None,
        x=like((tokens, width), streams.dtype) if sums_up else None,
        quantized=codes_and_scales(tokens, width) if quantizes else None,
    )
    return launch(
        "read_streams",
        kernel,
        *(streams, pending, connection, scalar(layer)),
        grid=(-(-tokens // tile),),
        groups=groups,
        peers=PEERS,
        out=[out],
        scratch=[
            Sums.scratch(warps, tile, FIRST_DOT + n),
            Sums.scratch(warps, tile, 1),
            plgpu.SMEM((tile // EIGHT, EIGHT, warps), jnp.float32),
        ],
    )[0]
