"""Hyper-connections, bound by reading and writing the streams.

`gpu_read` projects and collapses them, after any write. The Sinkhorn rounds, a lane for each
element, are a long chain that only the next write waits for, so they run in a kernel of their own,
beside the sublayer.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.formats.activations import Quantized
from pallas_kernels.formats.weights import Index
from pallas_kernels.hopper import thread
from pallas_kernels.hopper.cluster import PEERS
from pallas_kernels.hopper.codes import RUN, load_floats, to_bf16
from pallas_kernels.hopper.collectives import across_lanes, fold, inverse_rms, reciprocal
from pallas_kernels.hopper.launch import launch, like, scalar
from pallas_kernels.hopper.rowwise import row_groups, run_blocks, run_place
from pallas_kernels.hopper.thread import GROUP, Ref
from pallas_kernels.hyper_connection.gpu_read import (
    FIRST_DOT,
    SQUARES,
    STREAMS,
    Pending,
    load_streams,
    read,
    sigmoid,
    weighted_sum,
)
from pallas_kernels.hyper_connection.reference import Connection
from pallas_kernels.norm.gpu import SUM_SCRATCH, normalize_row

with_constants = partial(jax.jit, static_argnames=("rounds", "eps", "norm_eps"))


def _sinkhorn(logit: Array, rounds: int, eps: float) -> Array:
    """Sixteen neighbouring lanes hold a matrix, row after row."""

    def divide(x: Array, apart: int) -> Array:
        return x * reciprocal(across_lanes(x, STREAMS, apart=apart) + eps)

    grown = jnp.exp(logit - across_lanes(logit, STREAMS, jnp.maximum))
    first = divide(grown * reciprocal(across_lanes(grown, STREAMS)) + eps, STREAMS)
    return lax.fori_loop(1, rounds, lambda _, x: divide(divide(x, 1), STREAMS), first)


@with_constants
def _weigh(
    parts: Array, connection: Connection, layer: Index, *, rounds: int, eps: float, norm_eps: float
) -> tuple[Array, Array]:
    """From the `parts` of a read, its read weights [T, n] and `mixing` [T, 1 + n, n]."""
    tokens, n, width = len(parts), STREAMS, connection.gain.shape[1]

    def kernel(block: Array, *refs: Ref) -> None:
        parts, scales, bases, layer, weights, mixing = refs
        index, element = thread.divide(block * GROUP + thread.index(), n * n)
        token, (source, target) = jnp.minimum(index, tokens - 1), thread.divide(element, n)
        layer, first_row = thread.read(layer, 0), (index < tokens) & (source == 0)

        def total(column: Array | int) -> Array:
            return fold([thread.read(parts, token, peer, column) for peer in range(PEERS)])

        factor = inverse_rms(total(SQUARES), n * width, norm_eps)
        read, write, mix = (
            thread.read(scales, layer, kind) * (total(FIRST_DOT + row) * factor)
            + thread.read(bases, layer, row)
            for kind, row in enumerate([target, n + target, 2 * n + element])
        )
        thread.store(weights, token, target, value=sigmoid(read) + eps, when=first_row)
        thread.store(mixing, token, 0, target, value=2 * sigmoid(write), when=first_row)
        mix = _sinkhorn(mix, rounds, eps)
        thread.store(mixing, token, 1 + source, target, value=mix, when=index < tokens)

    return launch(
        "sinkhorn",
        kernel,
        *(parts, connection.scale, connection.base, scalar(layer)),
        grid=(-(-tokens * n * n // GROUP),),
        out=[like((tokens, n), jnp.float32), like((tokens, 1 + n, n), jnp.float32)],
    )


@with_constants
def read_streams(
    streams: Array, connection: Connection, layer: Index, *, rounds: int, **eps: Any
) -> tuple[Array, Array | None]:
    _, parts, x, _ = read(streams, None, connection, layer, **eps)
    return x, None if parts is None else _weigh(parts, connection, layer, rounds=rounds, **eps)[1]


@with_constants
def pass_streams(
    streams: Array,
    y: Array,
    mixing: Array,
    connection: Connection,
    layer: Index,
    *,
    rounds: int,
    **eps: Any,
) -> tuple[Array, Quantized, Array]:
    out = read(streams, Pending(y, mixing), connection, layer, quantizes=True, **eps)
    _, mixing = _weigh(out.parts, connection, layer, rounds=rounds, **eps)
    return out.streams, Quantized(out.x, *out.quantized), mixing


@with_constants
def weigh_streams(
    streams: Array, connection: Connection, layer: Index, *, rounds: int, **eps: Any
) -> tuple[Array, Array]:
    parts = read(streams, None, connection, layer, sums_up=False, **eps).parts
    return _weigh(parts, connection, layer, rounds=rounds, **eps)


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
        x = weighted_sum([thread.read(read, token, i) for i in range(n)], runs)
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
    def kernel(block: Array, streams: Ref, pending: Pending, out: Ref) -> None:
        token, column, real = place = run_place(block, *y.shape)
        for i, run in enumerate(load_streams(streams, pending, place, inside=True)):
            thread.store(out, token, i, column, value=run, when=real)

    grid, out = run_blocks(*y.shape), [like(streams.shape, streams.dtype)]
    return launch("write_streams", kernel, streams, Pending(y, mixing), grid=grid, out=out)[0]
