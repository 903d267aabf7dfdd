"""Adds to the residual streams what Engram has looked up for each token's n-grams."""

import jax.numpy as jnp
from jax import Array

from dsv4_jax.model.model import Model
from dsv4_jax.model.params import EngramWeights
from dsv4_jax.model.streams import Streams, settle
from pallas_kernels.formats import numbers
from pallas_kernels.formats.weights import Index


def apply_engram(
    model: Model, weights: EngramWeights, layer: Index, streams: Streams, rows: Array
) -> Streams:
    """Updates the streams from the looked-up `rows`, uint32 [T, Engram layers, columns, words]."""
    engram = model.config.engram
    assert engram
    stored = numbers.from_words(rows[:, layer], jnp.uint8)
    codes, exponents = jnp.split(stored[..., : engram.row_bytes], [engram.head_dim], axis=-1)
    embeddings = numbers.narrow(numbers.dequantize_fp8(codes, exponents, engram.group), model.dtype)
    keys_value = model.ops.linear(
        embeddings.reshape(len(embeddings), -1), weights.keys_value, layer
    )
    streams, eps = settle(model, streams), model.config.norm_eps
    return streams._replace(
        values=model.ops.add_engram(streams.values, keys_value, weights.gains, layer, eps=eps)
    )
