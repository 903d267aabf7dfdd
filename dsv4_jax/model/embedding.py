"""Defines the two ends of the model: tokens to residual streams, and streams to logits."""

import jax
import jax.numpy as jnp
from jax import Array

from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Params
from dsv4_jax.model.streams import read_connection
from dsv4_jax.model.tensor_shards import whole_linear
from pallas_kernels.formats.numbers import narrow


def embed(model: Model, params: Params, tokens: Array) -> Array:
    """Embeds tokens [T] as streams [T, n, D]. A negative token is padding."""
    rows = narrow(params.embedding.expand(jnp.maximum(tokens, 0)), model.dtype)
    return jnp.repeat(rows[:, None], model.config.streams, axis=1)


def logits(model: Model, params: Params, streams: Array) -> Array:
    """Returns float32 logits [T, vocabulary] from the final streams [T, n or 1, D]."""
    x, _ = read_connection(model, params.head_connection, 0, streams)
    head = params.head or jax.tree.map(lambda x: x[None], params.embedding)
    return whole_linear(model, x, head, 0, model.config.vocab_size, dtype=jnp.float32)
