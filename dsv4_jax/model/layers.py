"""The parts of a layer that treat each token alone, however past tokens are kept.

On a mesh they run inside `shard_map`, and H is a device's own heads.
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
    """[T] -> streams [T, n, D]. A negative token is padding."""
    rows = narrow(params.embedding.expand(jnp.maximum(tokens, 0)), model.dtype)
    return jnp.repeat(rows[:, None], model.config.streams, axis=1)


def read_connection(
    model: Model, connection: Connection | Array, layer: Index, streams: Array
) -> tuple[Array, Array | None]:
    """A normalised input [T, D], and any mixing with which `Ops.write_streams` adds an output."""
    if not isinstance(connection, Connection):
        return model.ops.rms_norm(streams[:, 0], connection, layer, eps=model.config.norm_eps), None
    return model.ops.read_streams(streams, connection, layer, **connection_constants(model))


def connection_constants(model: Model) -> dict[str, float]:
    residual, norm_eps = model.config.layers[0].residual, model.config.norm_eps
    assert residual
    return {"rounds": residual.sinkhorn_rounds, "eps": residual.eps, "norm_eps": norm_eps}


def logits(model: Model, params: Params, streams: Array) -> Array:
    """The streams at their end [T, n or 1, D] -> float32 [T, vocabulary]."""
    x, _ = read_connection(model, params.head_connection, 0, streams)
    own = model.ops.linear(x, params.head, 0, dtype=jnp.float32)
    return gather_outputs(model, own, model.config.vocab_size)


def gather_outputs(model: Model, y: Array, width: int) -> Array:
    """[T, width], from the outputs of a projection that the sharding table may have cut."""
    return y if y.shape[1] == width else gather(y, model.layout.split(TENSOR), axis=1)
