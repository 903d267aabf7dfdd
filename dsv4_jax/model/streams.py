"""Defines how a sublayer reads the residual streams, and how its output is added to them."""

from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from dsv4_jax.model.model import Model
from pallas_kernels.formats import numbers
from pallas_kernels.formats.activations import Operand
from pallas_kernels.formats.weights import Index
from pallas_kernels.hyper_connection.reference import Connection
from pallas_kernels.norm.reference import add


class Streams(NamedTuple):
    """Holds the residual streams, and the hyper-connection state that passes between sublayers."""

    values: Array  # [T, n, D]
    weights: Array | None  # float32 [T, n], by which the next sublayer reads shifted streams
    mixing: Array | None = None  # from a sublayer's `read` until its output is in the values
    pending: Array | None = None  # [T, D]: an output that `defer` has left for the next read to add


def start(model: Model, values: Array) -> Streams:
    """Wraps the embedded tokens [T, n, D] as the streams that enter the first layer."""
    residual = model.config.layers[0].residual
    if not (residual and residual.shifted):
        return Streams(values, None)
    return Streams(values, jnp.zeros(values.shape[:2], jnp.float32).at[:, 0].set(1))


def start_loop(model: Model, values: Array) -> Streams:
    """Returns the streams that enter the first layer, as the initial carry of a scan over layers.

    A scan's carry must keep its structure. So if layers `defer` their writes, these streams have
    a pending write too, which is an identity and changes nothing.
    """
    streams = start(model, values)
    if not _defers(model):
        return streams
    return defer(model, awaiting_zeros(model, streams), jnp.zeros_like(values[:, 0]))


def awaiting_zeros(model: Model, streams: Streams) -> Streams:
    """Returns the streams as a sublayer's `read` leaves them, such that zeros change nothing."""
    streams = settle(model, streams)
    if not model.config.layers[0].residual:
        return streams
    tokens, n, _ = streams.values.shape
    identity = jnp.broadcast_to(jnp.eye(1 + n, n, -1, jnp.float32), (tokens, 1 + n, n))
    return streams._replace(mixing=identity)


def read(
    model: Model, connection: Connection | Array, layer: Index, streams: Streams
) -> tuple[Operand, Streams]:
    """Returns a sublayer's normalised input [T, D], and the streams that await its output."""
    ops, eps, (values, weights, mixing, pending) = model.ops, model.config.norm_eps, streams
    x: Operand
    if pending is not None and mixing is None:
        total, x = ops.add_and_norm(ops, values[:, 0], pending, connection, layer, eps=eps)
        values = total[:, None]
    elif weights is not None:
        assert isinstance(connection, Connection)
        reader = weights, connection.gain, layer
        if pending is None:
            x = ops.sum_streams(values, *reader, eps=eps)
        else:
            written, group = (values, pending, mixing), model.config.release.block[1]
            values, x = ops.write_and_sum_streams(ops, *written, *reader, eps=eps, group=group)
        weights, mixing = ops.weigh_streams(values, connection, layer, **_constants(model))
    elif pending is not None:
        written = values, pending, mixing
        values, x, mixing = ops.pass_streams(*written, connection, layer, **_constants(model))
    else:
        x, mixing = read_connection(model, connection, layer, values)
    return x, Streams(values, weights, mixing)


def read_connection(
    model: Model, connection: Connection | Array, layer: Index, values: Array
) -> tuple[Array, Array | None]:
    """Reads streams [T, n, D] that await nothing. Returns the input [T, D] and any mixing."""
    if not isinstance(connection, Connection):
        return model.ops.rms_norm(values[:, 0], connection, layer, eps=model.config.norm_eps), None
    return model.ops.read_streams(values, connection, layer, **_constants(model))


def _constants(model: Model) -> dict[str, float]:
    """Returns the keyword arguments that the hyper-connection ops take."""
    residual, norm_eps = model.config.layers[0].residual, model.config.norm_eps
    assert residual
    return {"rounds": residual.sinkhorn_rounds, "eps": residual.eps, "norm_eps": norm_eps}


def write(model: Model, streams: Streams, y: Array) -> Streams:
    """Adds the output [T, D] of the sublayer that last read the streams."""
    values, weights, mixing, _ = streams
    if model.config.layers[0].residual:
        return Streams(model.ops.write_streams(values, y, mixing), weights)
    return Streams(model.rounding.of_activation(add(values, y[:, None])), None)


def defer(model: Model, streams: Streams, y: Array) -> Streams:
    """Adds an output like `write`, but leaves it to the next read where that saves a pass."""
    return streams._replace(pending=y) if _defers(model) else write(model, streams, y)


def _defers(model: Model) -> bool:
    layer = model.config.layers[0]
    if layer.residual:
        return not layer.residual.shifted or "write_and_sum_streams" in model.ops.kernels
    # For one stream it saves only a launch, which counts in layers as short as these.
    return layer.attends_densely and "add_and_norm" in model.ops.kernels


def settle(model: Model, streams: Streams) -> Streams:
    """Returns the streams with any deferred write applied."""
    return streams if streams.pending is None else write(model, streams, streams.pending)


def end(model: Model, streams: Streams) -> Array:
    """Returns the streams that the head reads.

    With `HyperConnections.shifted`, the last sublayer has already computed their read weights, so
    they are summed into one.
    """
    values, weights, *_ = settle(model, streams)
    if weights is None:
        return values
    return model.ops.sum_streams(values, weights, None, 0, eps=model.config.norm_eps)[:, None]


def mean(values: Array) -> Array:
    """Averages streams [T, n, D] to [T, D], adding them in a fixed order."""
    total = reduce(jnp.add, numbers.widen(values).swapaxes(0, 1))
    return numbers.narrow(total / values.shape[1], values.dtype)
