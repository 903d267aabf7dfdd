"""The residual schemes: how a sublayer reads the streams, and how its output joins them."""

from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from dsv4_jax.model.layers import connection_constants, read_connection
from dsv4_jax.model.model import Model
from pallas_kernels.formats import numbers
from pallas_kernels.formats.activations import Operand
from pallas_kernels.formats.weights import Index
from pallas_kernels.hyper_connection.reference import Connection


class Streams(NamedTuple):
    values: Array  # [T, n, D]
    weights: Array | None  # float32 [T, n], by which the next sublayer reads shifted streams
    mixing: Array | None = None  # from a sublayer's `read` until its output is in the values
    pending: Array | None = None  # [T, D]: that output, once it has been left to the next read


def start(model: Model, values: Array) -> Streams:
    residual = model.config.layers[0].residual
    if not (residual and residual.shifted):
        return Streams(values, None)
    return Streams(values, jnp.zeros(values.shape[:2], jnp.float32).at[:, 0].set(1))


def start_loop(model: Model, values: Array) -> Streams:
    """As `defer` leaves them, since a loop's carry keeps its shape. The write changes nothing."""
    if not _defers(model):
        return start(model, values)
    tokens, n, _ = values.shape
    keep = jnp.broadcast_to(jnp.eye(1 + n, n, -1, jnp.float32), (tokens, 1 + n, n))
    return Streams(values, None, keep, jnp.zeros_like(values[:, 0]))


def read(
    model: Model, connection: Connection | Array, layer: Index, streams: Streams
) -> tuple[Operand, Streams]:
    """A sublayer's normalised input [T, D], and the streams as they wait for its output."""
    ops, (values, weights, mixing, pending) = model.ops, streams
    if pending is not None:
        constants = connection_constants(model)
        values, x, mixing = ops.pass_streams(
            values, pending, mixing, connection, layer, **constants
        )
    elif weights is None:
        x, mixing = read_connection(model, connection, layer, values)
    else:
        assert isinstance(connection, Connection)
        x = ops.sum_streams(values, weights, connection.gain, layer, eps=model.config.norm_eps)
        weights, mixing = ops.weigh_streams(
            values, connection, layer, **connection_constants(model)
        )
    return x, Streams(values, weights, mixing)


def write(model: Model, streams: Streams, y: Array) -> Streams:
    """Adds the output [T, D] of the sublayer that has read them."""
    values, weights, mixing, _ = streams
    if model.config.layers[0].residual:
        return Streams(model.ops.write_streams(values, y, mixing), weights)
    total = numbers.widen(values) + numbers.widen(y)[:, None]
    return Streams(numbers.narrow(total, values.dtype), None)


def defer(model: Model, streams: Streams, y: Array) -> Streams:
    """`write`, left to the next read where that saves a pass over the streams."""
    return streams._replace(pending=y) if _defers(model) else write(model, streams, y)


def _defers(model: Model) -> bool:
    residual = model.config.layers[0].residual
    return residual is not None and not residual.shifted


def settle(model: Model, streams: Streams) -> Streams:
    """With any deferred write done."""
    return streams if streams.pending is None else write(model, streams, streams.pending)


def end(model: Model, streams: Streams) -> Array:
    """What the head reads. Shifted streams have their weights already, and so become one."""
    values, weights, *_ = settle(model, streams)
    if weights is None:
        return values
    return model.ops.sum_streams(values, weights, None, 0, eps=model.config.norm_eps)[:, None]


def mean(values: Array) -> Array:
    """[T, n, D] -> [T, D], summed in one order."""
    total = reduce(jnp.add, numbers.widen(values).swapaxes(0, 1))
    return numbers.narrow(total / values.shape[1], values.dtype)
