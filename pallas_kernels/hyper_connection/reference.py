from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pallas_kernels.formats.activations import Operand
from pallas_kernels.formats.numbers import narrow, rounded, widen
from pallas_kernels.formats.weights import Index, Plain, Split
from pallas_kernels.linear.reference import project
from pallas_kernels.norm.reference import normalize
from pallas_kernels.tiling import RowMap, in_fixed_tiles

OneLayer = tuple[Array, Array, Array]  # of a `Connection`: its projection, expanded; scale; base


class Connection(struct.PyTreeNode):
    """Holds the weights that give a token n read weights, n write weights and an n x n mixing.

    A connection that only reads, as before the head, has the first n rows and one scale.
    """

    projection: Split | Plain  # [layers, 2n + n * n, n * D]
    scale: Array  # [layers, 3] float32
    base: Array  # [layers, 2n + n * n] float32
    gain: Array  # [layers, D] float32, of the norm that follows the read

    def of_layer(self, layer: Index) -> OneLayer:
        return self.projection.expand(layer), self.scale[layer], self.base[layer]


def sinkhorn(logits: Array, rounds: int, eps: float) -> Array:
    """Makes logits [..., n, n] nearly doubly stochastic, by Sinkhorn iteration.

    It need not converge, so the order of the row and column normalisations matters.
    """

    def divide(matrix: Array, axis: int) -> Array:
        return matrix / (matrix.sum(axis, keepdims=True) + eps)

    first = divide(jax.nn.softmax(logits, axis=-1) + eps, -2)
    return lax.fori_loop(1, rounds, lambda _, matrix: divide(divide(matrix, -1), -2), first)


def _read_weights(
    streams: Array, weights: OneLayer, eps: float, norm_eps: float
) -> tuple[Array, Array]:
    """Returns the read weights [T, n], and the whole projection of the streams."""
    (matrix, scale, base), n = weights, streams.shape[1]
    u = project(normalize(widen(streams).reshape(len(streams), -1), norm_eps), matrix)
    return jax.nn.sigmoid(scale[0] * u[:, :n] + base[:n]) + eps, u


def _mixing(u: Array, n: int, weights: OneLayer, rounds: int, eps: float) -> Array:
    """Returns [T, 1 + n, n]: the write weights, then the stream-to-stream mixing matrix."""
    _, scale, base = weights
    write = 2 * jax.nn.sigmoid(scale[1] * u[:, n : 2 * n] + base[n : 2 * n])
    logits = (scale[2] * u[:, 2 * n :] + base[2 * n :]).reshape(-1, n, n)
    return jnp.concatenate([write[:, None], sinkhorn(logits, rounds, eps)], axis=1)


def _weighted_sum(streams: Array, read: Array) -> Array:
    return rounded((read[:, :, None] * widen(streams)).sum(1), streams.dtype)


def collapse(streams: Array, weights: OneLayer, eps: float, norm_eps: float) -> tuple[Array, Array]:
    """Returns float32: the sum of streams [T, n, D] by their read weights, and their projection."""
    read, u = _read_weights(streams, weights, eps, norm_eps)
    return _weighted_sum(streams, read), u


@jax.jit(static_argnames=("rounds", "eps", "norm_eps", "over"))
def read_streams(
    streams: Array,  # [T, n, D]
    connection: Connection,
    layer: Index,
    *,
    rounds: int,
    eps: float,
    norm_eps: float,
    over: RowMap = in_fixed_tiles,
) -> tuple[Array, Array | None]:
    """Returns a sublayer's normalised input [T, D], and float32 `mixing` [T, 1 + n, n].

    `mixing` is for `write_streams`, and is None if the connection only reads.
    """
    n, dtype, weights = streams.shape[1], streams.dtype, connection.of_layer(layer)

    def rows(streams: Array) -> tuple[Array, Array | None]:
        x, u = collapse(streams, weights, eps, norm_eps)
        x = narrow(connection.gain[layer] * normalize(x, norm_eps), dtype)
        return x, None if connection.base.shape[1] == n else _mixing(u, n, weights, rounds, eps)

    return over(rows, streams)


@jax.jit(static_argnames=("rounds", "eps", "norm_eps", "over"))
def weigh_streams(
    streams: Array,  # [T, n, D]
    connection: Connection,
    layer: Index,
    *,
    rounds: int,
    eps: float,
    norm_eps: float,
    over: RowMap = in_fixed_tiles,
) -> tuple[Array, Array]:
    """Returns float32 read weights [T, n] for a later `sum_streams`, and `mixing`."""
    weights = connection.of_layer(layer)

    def rows(streams: Array) -> tuple[Array, Array]:
        read, u = _read_weights(streams, weights, eps, norm_eps)
        return read, _mixing(u, streams.shape[1], weights, rounds, eps)

    return over(rows, streams)


@jax.jit(static_argnames=("eps", "over"))
def sum_streams(
    streams: Array,  # [T, n, D]
    read: Array,  # [T, n] float32
    gains: Array | None,  # [layers, D] float32
    layer: Index,
    *,
    eps: float,
    over: RowMap = in_fixed_tiles,
) -> Array:
    """Returns the streams' sum [T, D] by the `read` weights, normalised if there are gains."""

    def rows(streams: Array, read: Array) -> Array:
        x = _weighted_sum(streams, read)
        return narrow(x if gains is None else gains[layer] * normalize(x, eps), streams.dtype)

    return over(rows, streams, read)


@jax.jit(static_argnames="over")
def write_streams(
    streams: Array,  # [T, n, D]
    y: Array,  # [T, D]
    mixing: Array,  # [T, 1 + n, n] float32: from y and each old stream, to each new one
    *,
    over: RowMap = in_fixed_tiles,
) -> Array:
    """Mixes the streams, and adds a sublayer's weighted output y to each."""

    def rows(streams: Array, y: Array, mixing: Array) -> Array:
        n = streams.shape[1]
        mixed = sum(mixing[:, 1 + i, :, None] * widen(streams[:, i, None]) for i in range(n))
        return narrow(mixing[:, 0, :, None] * widen(y[:, None]) + mixed, streams.dtype)

    return over(rows, streams, y, mixing)


def pass_streams(
    streams: Array, y: Array, mixing: Array, connection: Connection, layer: Index, **constants: Any
) -> tuple[Array, Operand, Array | None]:
    """Runs `write_streams`, then `read_streams`. Returns the streams and the read's results."""
    streams = write_streams(streams, y, mixing)
    x, next_mixing = read_streams(streams, connection, layer, **constants)
    return streams, x, next_mixing


def write_and_sum_streams(
    ops: Any,
    streams: Array,
    y: Array,
    mixing: Array,
    read: Array,
    gains: Array,
    layer: Index,
    *,
    eps: float,
    group: int | None = None,  # the `input_group` of the linears that read the sum
) -> tuple[Array, Operand]:
    """Returns the streams after `ops.write_streams`, and `ops.sum_streams` of those."""
    streams = ops.write_streams(streams, y, mixing)
    return streams, ops.sum_streams(streams, read, gains, layer, eps=eps)
