"""Computes hyper-connections, which are bound by reading and writing the streams.

After `gpu_project`, a second pass collapses the streams, with a block for each token. The Sinkhorn
iterations, with a lane for each matrix element, are a long serial chain that only the next write
waits for. They therefore run in a kernel of their own, concurrently with the sublayer.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.formats.activations import Quantized
from pallas_kernels.formats.weights import Index, Split
from pallas_kernels.hopper import rowwise, thread
from pallas_kernels.hopper.codes import RUN, load_floats, round_bf16, to_bf16
from pallas_kernels.hopper.collectives import across_lanes, fold, from_lane, inverse_rms, reciprocal
from pallas_kernels.hopper.launch import launch, like, scalar
from pallas_kernels.hopper.rowwise import Place, codes_and_scales, normalize_row, store_quantized
from pallas_kernels.hopper.thread import GROUP, WARP, Ref, Scalar
from pallas_kernels.hyper_connection import gpu_project
from pallas_kernels.hyper_connection.gpu_project import FIRST_DOT, PIECE, SQUARES, STREAMS, Pending
from pallas_kernels.hyper_connection.reference import Connection
from pallas_kernels.ops import supports

with_limits = supports(stream_width=rowwise.ROW_WIDTHS, stream_count=[STREAMS])
with_constants = jax.jit(static_argnames=("rounds", "eps", "norm_eps"))


class Projected(NamedTuple):
    """Holds what a token's stream weights are made from: arrays outside a kernel, refs inside."""

    sums: Any  # of `project`
    scale: Any
    base: Any

    def logit(
        self, layer: Array, token: Array, kind: int, row: Array, lanes: int, norm_eps: float
    ) -> Array:
        """Returns the logit of one weight. `kind` is 0 for read, 1 for write and 2 for mixing.

        `lanes` lanes, four apart, must ask for the same logit, and they share the work of summing.
        """
        pieces, first = self.sums.shape[1], (thread.index() >> 2) & (lanes - 1)

        def total(column: Scalar) -> Array:
            lane_pieces = [first + start for start in range(0, pieces, lanes)]
            parts = [thread.read(self.sums, token, p, column, when=p < pieces) for p in lane_pieces]
            return across_lanes(fold(parts), lanes, apart=STREAMS)

        factor = inverse_rms(total(SQUARES), STREAMS * PIECE * pieces, norm_eps)
        scale, base = thread.read(self.scale, layer, kind), thread.read(self.base, layer, row)
        return scale * (total(FIRST_DOT + row) * factor) + base


def _sigmoid(x: Array) -> Array:
    return reciprocal(1 + jnp.exp(-x))


def _sinkhorn(logit: Array, rounds: int, eps: float) -> Array:
    """Runs Sinkhorn normalisation on a matrix that 16 neighbouring lanes hold, row after row."""

    def divide(x: Array, apart: int) -> Array:
        return x * reciprocal(across_lanes(x, STREAMS, apart=apart) + eps)

    exps = jnp.exp(logit - across_lanes(logit, STREAMS, jnp.maximum))
    first = divide(exps * reciprocal(across_lanes(exps, STREAMS)) + eps, STREAMS)
    return lax.fori_loop(1, rounds, lambda _, x: divide(divide(x, 1), STREAMS), first)


@with_constants
def _weigh(
    projected: Projected, layer: Index, *, rounds: int, eps: float, norm_eps: float
) -> tuple[Array, Array]:
    """Returns the read weights [T, n] and `mixing` [T, 1 + n, n]."""
    tokens, n = len(projected.sums), STREAMS

    def kernel(block: Array, projected: Projected, layer: Ref, weights: Ref, mixing: Ref) -> None:
        index, element = thread.divide(block * GROUP + thread.index(), n * n)
        token, (source, target) = jnp.minimum(index, tokens - 1), thread.divide(element, n)
        logit = partial(projected.logit, thread.read(layer, 0), token, norm_eps=norm_eps)
        read, write = (logit(kind, kind * n + target, lanes=n) for kind in range(2))
        mix = logit(2, 2 * n + element, lanes=1)
        first_row = (index < tokens) & (source == 0)
        thread.store(weights, token, target, value=_sigmoid(read) + eps, when=first_row)
        thread.store(mixing, token, 0, target, value=2 * _sigmoid(write), when=first_row)
        mix = _sinkhorn(mix, rounds, eps)
        thread.store(mixing, token, 1 + source, target, value=mix, when=index < tokens)

    grid = (-(-tokens * n * n // GROUP),)
    out = [like((tokens, n), jnp.float32), like((tokens, 1 + n, n), jnp.float32)]
    return launch("sinkhorn", kernel, projected, scalar(layer), grid=grid, out=out)


def _collapse(
    streams: Array,
    weights: Array | Projected,
    gains: Array | None,
    layer: Index,
    *,
    norm_eps: float,
    eps: float = 0,
    quantizes: bool = False,
) -> list[Array]:
    """Returns the streams' weighted sum, normalised if there are `gains`.

    With `quantizes`, its FP8 codes and scales follow.
    """
    tokens, n, width = streams.shape

    def kernel(block: Array, *refs: Any) -> None:
        streams, weights, gains, layer, out, *quantized, scratch = refs
        token = tokens - 1 - block  # the tokens written last may still be in L2
        layer, column, stream = thread.read(layer, 0), thread.index() * RUN, thread.index() & 3
        real = column < width
        load = partial(load_floats, when=real)
        runs = [load(streams, token, i, column) for i in range(n)]
        gain = None if gains is None else load(gains, layer, column)
        if isinstance(weights, Projected):
            weight = _sigmoid(weights.logit(layer, token, 0, stream, WARP // n, norm_eps)) + eps
        else:
            weight = thread.read(weights, token, stream)
        x = round_bf16(fold([from_lane(weight, i) * run for i, run in enumerate(runs)]))
        x = to_bf16(x) if gain is None else normalize_row(x, gain, width, norm_eps, scratch)
        thread.store(out, token, column, value=x, when=real)
        if quantizes:
            store_quantized(quantized, Place(token, column, real), x.astype(jnp.float32))

    out = [like((tokens, width), streams.dtype), *(codes_and_scales(tokens, width) * quantizes)]
    operands = streams, weights, gains, scalar(layer)
    return rowwise.launch_by_row("sum_streams", kernel, *operands, out=out)


def _project(
    streams: Array, pending: Pending | None, connection: Connection, layer: Index
) -> tuple[Array, Projected]:
    assert isinstance(connection.projection, Split)
    written, sums = gpu_project.project(streams, pending, connection.projection, layer)
    projected = Projected(sums, connection.scale, connection.base)
    return streams if written is None else written, projected


@with_limits
@with_constants
def read_streams(
    streams: Array, connection: Connection, layer: Index, *, rounds: int, **eps: Any
) -> tuple[Array, Array | None]:
    """Returns a sublayer's normalised input [T, D], and `mixing` if the connection writes."""
    _, projected = _project(streams, None, connection, layer)
    (x,) = _collapse(streams, projected, connection.gain, layer, **eps)
    writes = connection.base.shape[1] > STREAMS
    return x, _weigh(projected, layer, rounds=rounds, **eps)[1] if writes else None


@with_limits
@with_constants
def pass_streams(
    streams: Array, y: Array, mixing: Array, connection: Connection, layer: Index, **constants: Any
) -> tuple[Array, Quantized, Array]:
    """Fuses `write_streams` and `read_streams`. Returns the streams, then the read's results."""
    streams, projected = _project(streams, Pending(y, mixing), connection, layer)
    eps = {name: constants[name] for name in ("eps", "norm_eps")}
    x = _collapse(streams, projected, connection.gain, layer, quantizes=True, **eps)
    return streams, Quantized(*x), _weigh(projected, layer, **constants)[1]


@with_limits
@with_constants
def weigh_streams(
    streams: Array, connection: Connection, layer: Index, **constants: Any
) -> tuple[Array, Array]:
    """Returns the read weights [T, n] for a later `sum_streams`, and `mixing`."""
    return _weigh(_project(streams, None, connection, layer)[1], layer, **constants)


@with_limits
@jax.jit(static_argnames="eps")
def sum_streams(
    streams: Array, read: Array, gains: Array | None, layer: Index, *, eps: float
) -> Array:
    """Sums the streams by the weights `read`, and normalises the sum if there are `gains`."""
    return _collapse(streams, read, gains, layer, norm_eps=eps)[0]


@with_limits
@jax.jit
def write_streams(streams: Array, y: Array, mixing: Array) -> Array:
    """Returns the streams after mixing them with each other and with a sublayer's output `y`."""

    def kernel(block: Array, streams: Ref, pending: Pending, out: Ref) -> None:
        location = rowwise.run_index(block, *y.shape)
        gpu_project.Loaded.at(streams, pending, *location).write(out, *location)

    grid, out = rowwise.run_blocks(*y.shape), [like(streams.shape, streams.dtype)]
    return launch("write_streams", kernel, streams, Pending(y, mixing), grid=grid, out=out)[0]
