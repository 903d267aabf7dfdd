"""Defines the parts of a model that treat each token alone, however past tokens are kept.

On a mesh they run inside `shard_map`.
"""

import jax.numpy as jnp
from jax import Array

from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Params
from dsv4_jax.parallel.collectives import gather
from dsv4_jax.parallel.layout import TENSOR
from pallas_kernels.formats.numbers import narrow
from pallas_kernels.formats.weights import Index
from pallas_kernels.hyper_connection.reference import Connection


def embed(model: Model, params: Params, tokens: Array) -> Array:
    """Embeds tokens [T] as streams [T, n, D]. A negative token is padding."""
    rows = narrow(params.embedding.expand(jnp.maximum(tokens, 0)), model.dtype)
    return jnp.repeat(rows[:, None], model.config.streams, axis=1)


def read_connection(
    model: Model, connection: Connection | Array, layer: Index, streams: Array
) -> tuple[Array, Array | None]:
    """Returns a normalised input [T, D], and any mixing matrix for `Ops.write_streams`."""
    if not isinstance(connection, Connection):
        return model.ops.rms_norm(streams[:, 0], connection, layer, eps=model.config.norm_eps), None
    return model.ops.read_streams(streams, connection, layer, **connection_constants(model))


def connection_constants(model: Model) -> dict[str, float]:
    """Returns the keyword arguments that the hyper-connection ops take."""
    residual, norm_eps = model.config.layers[0].residual, model.config.norm_eps
    assert residual
    return {"rounds": residual.sinkhorn_rounds, "eps": residual.eps, "norm_eps": norm_eps}


def logits(model: Model, params: Params, streams: Array) -> Array:
    """Returns float32 logits [T, vocabulary] from the final streams [T, n or 1, D]."""
    x, _ = read_connection(model, params.head_connection, 0, streams)
    local_logits = model.ops.linear(x, params.head, 0, dtype=jnp.float32)
    return gather_outputs(model, local_logits, model.config.vocab_size)


def gather_outputs(model: Model, y: Array, width: int) -> Array:
    """Returns a projection's whole output [T, width], gathering it if it is sharded."""
    return y if y.shape[1] == width else gather(y, model.layout.split(TENSOR), axis=1)
