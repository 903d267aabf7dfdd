"""Hyper-connections, bound by reading and writing the streams.

A read is three kernels. `hopper.matmul` projects the streams in fixed slices of their columns.
Then a block takes a token: two warps add up the slices, and all threads collapse and normalise
the streams. The Sinkhorn rounds, a lane for each element, are a long chain that only the write
waits for, so they run in a kernel of their own, beside the sublayer. `weigh_streams` is the same
three, but stops at the read weights.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.formats.weights import TILE_OUT, Index, Split
from pallas_kernels.hopper import thread
from pallas_kernels.hopper.codes import RUN, load_floats, round_bf16, to_bf16
from pallas_kernels.hopper.collectives import (
    across_lanes,
    block_sum,
    fold,
    inverse_rms,
    reciprocal,
)
from pallas_kernels.hopper.launch import launch, like, scalar
from pallas_kernels.hopper.matmul import dense_matmul
from pallas_kernels.hopper.matmul_formats import Bf16Weights
from pallas_kernels.hopper.rowwise import row_groups, run_blocks, run_place
from pallas_kernels.hopper.thread import GROUP, WARP, Ref, Vector
from pallas_kernels.hyper_connection.reference import Connection
from pallas_kernels.norm.gpu import SUM_SCRATCH, normalize_row

STREAMS = 4
TERMS = 2  # of a `Split`: 16 bits, eight more than the streams have, and they fit one slab


def _sigmoid(x: Array) -> Array:
    return reciprocal(1 + jnp.exp(-x))


def _sinkhorn(logit: Array, rounds: int, eps: float) -> Array:
    """Sixteen neighbouring lanes hold a matrix, row after row."""

    def divide(x: Array, apart: int) -> Array:
        return x * reciprocal(across_lanes(x, STREAMS, apart=apart) + eps)

    grown = jnp.exp(logit - across_lanes(logit, STREAMS, jnp.maximum))
    first = divide(grown * reciprocal(across_lanes(grown, STREAMS)) + eps, STREAMS)
    return lax.fori_loop(1, rounds, lambda _, x: divide(divide(x, 1), STREAMS), first)


def _mixing(logits: Array, rounds: int, eps: float) -> Array:
    """[T, n + n * n] -> [T, 1 + n, n]."""
    tokens, n = len(logits), STREAMS

    def kernel(block: Array, logits: Ref, out: Ref) -> None:
        index, element = thread.divide(block * GROUP + thread.index(), n * n)
        token, (source, target) = jnp.minimum(index, tokens - 1), thread.divide(element, n)
        write = 2 * _sigmoid(thread.read(logits, token, target))
        mix = _sinkhorn(thread.read(logits, token, n + element), rounds, eps)
        thread.store(out, token, 0, target, value=write, when=(index < tokens) & (source == 0))
        thread.store(out, token, 1 + source, target, value=mix, when=index < tokens)

    grid, out = (-(-tokens * n * n // GROUP),), [like((tokens, 1 + n, n), jnp.float32)]
    return launch("sinkhorn", kernel, logits, grid=grid, out=out)[0]


def _weighted_sum(shares: list[Array], runs: list[Vector]) -> Vector:
    return round_bf16(fold([share * run for share, run in zip(shares, runs, strict=True)]))


@partial(jax.jit, static_argnames=("rounds", "eps", "norm_eps", "sums_up"))
def read_streams(
    streams: Array,
    connection: Connection,
    layer: Index,
    *,
    rounds: int,
    eps: float,
    norm_eps: float,
    sums_up: bool = True,  # or the first result is the read weights
) -> tuple[Array, Array | None]:
    tokens, n, width = streams.shape
    projection = connection.projection
    assert isinstance(projection, Split)
    rows, slices = projection.rows, projection.slices
    term_rows = projection.terms.shape[1] // (3 * slices)
    weights = Bf16Weights(projection.terms, slices, rows=TERMS * term_rows)
    parts = dense_matmul(
        "project_streams", streams.reshape(tokens, -1), weights, layer, jnp.float32
    )
    writes, threads = rows > n, row_groups(width) * GROUP

    def kernel(token: Array, *refs: Ref) -> None:
        streams, parts, scales, bases, gains, layer, out, *logits_out, sums, more_sums, dots = refs
        me, layer = thread.index(), thread.read(layer, 0)
        column, real = me * RUN, me * RUN < width
        packed = [thread.load(streams, token, i, column, n=RUN, when=real) for i in range(n)]
        read_scale, read_bases = thread.read(scales, layer, 0), thread.load(bases, layer, 0, n=n)

        term, lane = thread.divide(me, WARP)

        @pl.when((term < TERMS) & (lane < rows))
        def _add_slices() -> None:
            starts = range(0, slices * TILE_OUT, TILE_OUT)
            each = [thread.read(parts, token, start + term * term_rows + lane) for start in starts]
            thread.store(dots, term, lane, value=fold(each))

        def dot(row: Array | int) -> Array:
            return fold([thread.read(dots, term, row) for term in range(TERMS)])

        if sums_up:
            gain = load_floats(gains, layer, column, when=real)
        runs = [run.astype(jnp.float32) for run in packed]
        squares = block_sum(fold(fold([run * run for run in runs])), sums, threads)
        factor = inverse_rms(squares, n * width, norm_eps)
        logits = read_scale * (thread.join([dot(i) for i in range(n)]) * factor) + read_bases
        shares = [_sigmoid(logit) + eps for logit in thread.split(logits)]
        if sums_up:
            x = normalize_row(_weighted_sum(shares, runs), gain, width, norm_eps, more_sums)
            thread.store(out, token, column, value=x, when=real)
        else:
            thread.store(out, token, 0, value=thread.join(shares), when=me == 0)

        if writes:

            @pl.when((me >= n) & (me < rows))
            def _pass_on_logits() -> None:
                scale = thread.read(scales, layer, jnp.where(me < 2 * n, 1, 2))
                logit = scale * (dot(me) * factor) + thread.read(bases, layer, me)
                thread.store(logits_out[0], token, me - n, value=logit)

    x, *logits = launch(
        "read_streams" if sums_up else "weigh_streams",
        kernel,
        *(streams, parts, connection.scale, connection.base, connection.gain, scalar(layer)),
        grid=(tokens,),
        groups=threads // GROUP,
        out=[like((tokens, width), streams.dtype) if sums_up else like((tokens, n), jnp.float32)]
        + [like((tokens, rows - n), jnp.float32)] * writes,
        scratch=[SUM_SCRATCH, SUM_SCRATCH, plgpu.SMEM((TERMS, WARP), jnp.float32)],
    )
    return x, _mixing(logits[0], rounds, eps) if writes else None


def weigh_streams(
    streams: Array, connection: Connection, layer: Index, **constants: float
) -> tuple[Array, Array]:
    return read_streams(streams, connection, layer, sums_up=False, **constants)


@partial(jax.jit, static_argnames="eps")
def sum_streams(
    streams: Array, read: Array, gains: Array | None, layer: Index, *, eps: float
) -> Array:
    tokens, n, width = streams.shape

    def kernel(token: Array, *refs: Ref) -> None:
        streams, read, gains, layer, out, sums = refs
        column = thread.index() * RUN
        load = partial(load_floats, when=column < width)
        runs = [load(streams, token, i, column) for i in range(n)]
        x = _weighted_sum([thread.read(read, token, i) for i in range(n)], runs)
        if gains is not None:
            x = normalize_row(x, load(gains, thread.read(layer, 0), column), width, eps, sums)
        thread.store(out, token, column, value=to_bf16(x), when=column < width)

    return launch(
        "sum_streams",
        kernel,
        *(streams, read, gains, scalar(layer)),
        grid=(tokens,),
        groups=row_groups(width),
        out=[like((tokens, width), streams.dtype)],
        scratch=[SUM_SCRATCH],
    )[0]


@jax.jit
def write_streams(streams: Array, y: Array, mixing: Array) -> Array:
    n = streams.shape[1]

    def kernel(block: Array, streams: Ref, y: Ref, mixing: Ref, out: Ref) -> None:
        token, column, real = run_place(block, *y.shape)
        new = load_floats(y, token, column)
        old = [load_floats(streams, token, i, column) for i in range(n)]
        write, *mix = (thread.read_run(mixing, token, i, 0, n=n) for i in range(1 + n))
        for j in range(n):
            first, *rest = (mix[i][j] * old[i] for i in range(n))
            stream = to_bf16(write[j] * new + sum(rest, first))
            thread.store(out, token, j, column, value=stream, when=real)

    grid, out = run_blocks(*y.shape), [like(streams.shape, streams.dtype)]
    return launch("write_streams", kernel, streams, y, mixing, grid=grid, out=out)[0]
