"""The residual schemes: how a sublayer reads the streams, and how its output joins them."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from dsv4_jax.model.layers import Model, read_connection
from dsv4_jax.model.params import Recall
from pallas_kernels.formats import numbers
from pallas_kernels.formats.weights import Index
from pallas_kernels.hyper_connection.reference import Connection


class Streams(NamedTuple):
    values: Array  # [T, n, D]
    weights: Array | None  # float32 [T, n], by which the next sublayer reads shifted streams
    mixing: Array | None = None  # between a sublayer's `read` and its `write`


def start(model: Model, values: Array) -> Streams:
    residual = model.config.layers[0].residual
    if not (residual and residual.shifted):
        return Streams(values, None)
    return Streams(values, jnp.zeros(values.shape[:2], jnp.float32).at[:, 0].set(1))


def read(
    model: Model, connection: Connection | Array, layer: Index, streams: Streams
) -> tuple[Array, Streams]:
    """A sublayer's normalised input [T, D], and the streams as they wait for its output."""
    ops, (values, weights, _), eps = model.ops, streams, model.config.norm_eps
    residual = model.config.layers[0].residual
    if weights is None:
        x, mixing = read_connection(model, connection, layer, values)
    else:
        assert residual
        assert isinstance(connection, Connection)
        x = ops.sum_streams(values, weights, connection.gain, layer, eps=eps)
        weights, mixing = ops.weigh_streams(
            values,
            connection,
            layer,
            rounds=residual.sinkhorn_rounds,
            eps=residual.eps,
            norm_eps=eps,
        )
    return x, Streams(values, weights, mixing)


def write(model: Model, streams: Streams, y: Array) -> Streams:
    """Adds the output [T, D] of the sublayer that has read them."""
    values, weights, mixing = streams
    if model.config.layers[0].residual:
        return Streams(model.ops.write_streams(values, y, mixing), weights)
    total = numbers.widen(values) + numbers.widen(y)[:, None]
    return Streams(numbers.narrow(total, values.dtype), None)


def end(model: Model, streams: Streams) -> Array:
    """What the head reads. Shifted streams have their weights already, and so become one."""
    if streams.weights is None:
        return streams.values
    return model.ops.sum_streams(*streams[:2], None, 0, eps=model.config.norm_eps)[:, None]


def recall(model: Model, weights: Recall, layer: Index, streams: Streams, rows: Array) -> Streams:
    """Engram's update, from uint32 `rows` [T, Engram layers, columns, words] of its tables."""
    engram = model.config.engram
    assert engram
    stored = numbers.from_words(rows[:, layer], jnp.uint8)
    codes, exponents = jnp.split(stored[..., : engram.row_bytes], [engram.head_dim], axis=-1)
    found = numbers.narrow(numbers.dequantize_fp8(codes, exponents, engram.group), model.dtype)
    keys_value = model.ops.linear(found.reshape(len(found), -1), weights.keys_value, layer)
    eps = model.config.norm_eps
    return streams._replace(
        values=model.ops.recall(streams.values, keys_value, weights.gains, layer, eps=eps)
    )
