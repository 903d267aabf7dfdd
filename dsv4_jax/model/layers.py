"""The parts of a layer that treat each token alone, however past tokens are kept.

On a mesh they run inside `shard_map`, and H is a device's own heads.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from dsv4_jax.config.layers import HyperConnections, Mixture, ModelConfig, Selection
from dsv4_jax.model.params import Attention, Indexer, Moe, Params
from dsv4_jax.parallel.collectives import gather
from dsv4_jax.parallel.experts import spread_experts
from dsv4_jax.parallel.layout import ONE_DEVICE, TENSOR, Layout
from pallas_kernels.formats.numbers import narrow
from pallas_kernels.formats.weights import Index
from pallas_kernels.hyper_connection.reference import Connection
from pallas_kernels.ops import Ops
from pallas_kernels.router.reference import Routing


@dataclass(frozen=True)
class Model:
    """All that is static about a model. It is hashable, so it can key compiled programs."""

    config: ModelConfig
    dtype: DTypeLike  # of activations: bfloat16 rounds as the publisher does, float32 nothing
    ops: Ops
    layout: Layout = ONE_DEVICE


def embed(model: Model, params: Params, tokens: Array) -> Array:
    """[T] -> streams [T, n, D]. A negative token is padding."""
    rows = narrow(params.embedding.expand(jnp.maximum(tokens, 0)), model.dtype)
    return jnp.repeat(rows[:, None], model.config.layers[0].residual.streams, axis=1)


def read_streams(
    model: Model, residual: HyperConnections, connection: Connection, layer: Index, streams: Array
) -> tuple[Array, Array | None]:
    """A sublayer's input [T, D], and the mixing with which `Ops.write_streams` adds its output."""
    return model.ops.read_streams(
        streams,
        connection,
        layer,
        rounds=residual.sinkhorn_rounds,
        eps=residual.eps,
        norm_eps=model.config.norm_eps,
    )


def attention_inputs(
    model: Model, weights: Attention, layer: Index, x: Array, turn: Array
) -> tuple[Array, Array, Array]:
    """Queries [T, H, d], their latent [T, query rank], and window rows [T, d] before their norm."""
    config, ops = model.config, model.ops
    latent, kv = jnp.split(ops.linear(x, weights.query_kv, layer), [config.query_rank], axis=1)
    latent = ops.rms_norm(latent, weights.query_gain, layer, eps=config.norm_eps)
    queries = ops.linear(latent, weights.query_up, layer).reshape(len(x), -1, config.head_dim)
    return ops.rotate_heads(queries, turn, norm_eps=config.norm_eps), latent, kv


def indexer_inputs(
    model: Model, selection: Selection, weights: Indexer, layer: Index, x: Array, latent: Array
) -> tuple[Array, Array]:
    """Index queries [T, heads, head dim] before their rotation, and head weights [T, heads]."""
    queries = model.ops.linear(latent, weights.query_up, layer)
    head_weights = model.ops.linear(x, weights.head_weights, layer)
    return queries.reshape(len(x), selection.heads, -1), head_weights


def attention_output(
    model: Model, weights: Attention, layer: Index, heads: Array, turn_back: Array
) -> Array:
    """[T, H, d] -> [T, D]. Values are rotated rows, so the query's own turn is undone first."""
    ops = model.ops
    heads = ops.rotate_heads(heads, turn_back).reshape(len(heads), -1)
    low_rank = ops.grouped_linear(heads, weights.output_down, layer)
    low_rank = _whole(model, low_rank, model.config.output_groups * model.config.output_rank)
    return _whole(model, ops.linear(low_rank, weights.output_up, layer), model.config.hidden_size)


def mixture(
    model: Model,
    ffn: Mixture,
    weights: Moe,
    layer: Index,
    x: Array,
    tokens: Array,
    forced: Array | None = None,  # [T, k] experts; a row of -1 is left to the router
) -> tuple[Array, Array]:
    """The output [T, D], and the experts [T, k] that made it."""
    ops, limit = model.ops, ffn.swiglu_limit
    affinity = ops.linear(x, weights.router, layer, dtype=jnp.float32)
    chosen, shares = ops.route(affinity, tokens, weights.routing, layer, scale=ffn.scale)
    if forced is not None:
        chosen, shares = _reroute(model, ffn, affinity, forced, (chosen, shares))
    hidden = ops.swiglu(ops.linear(x, weights.shared_gate_up, layer), limit=limit)
    shared = ops.linear(hidden, weights.shared_down, layer)
    routed = weights.gate_up, weights.down, layer
    if (held := weights.down.shape[1]) == ffn.experts:
        return ops.experts(x, chosen, shares, shared, *routed, limit=limit), chosen

    def part(x: Array, chosen: Array, shares: Array) -> Array:
        return ops.experts_part(x, chosen, shares, *routed, limit=limit)

    return spread_experts(model.layout, held, part, x, chosen, shares, shared), chosen


def _reroute(
    model: Model, ffn: Mixture, affinity: Array, forced: Array, own: tuple[Array, Array]
) -> tuple[Array, Array]:
    """The router weighs given experts as it weighs hashed ones, from a table of the rows."""
    given = forced[:, :1] >= 0
    table = Routing(jnp.zeros_like(affinity[:1]), forced[None], jnp.zeros(1, jnp.int32))
    rows = jnp.where(given[:, 0], jnp.arange(len(forced)), -1)
    chosen, shares = model.ops.route(affinity, rows, table, 0, scale=ffn.scale)
    return jnp.where(given, chosen, own[0]), jnp.where(given, shares, own[1])


def logits(model: Model, params: Params, streams: Array) -> Array:
    """The last layer's streams [T, n, D] -> float32 [T, vocabulary]."""
    residual = model.config.layers[-1].residual
    x, _ = read_streams(model, residual, params.head_connection, 0, streams)
    own = model.ops.linear(x, params.head, 0, dtype=jnp.float32)
    return _whole(model, own, model.config.vocab_size)


def _whole(model: Model, y: Array, width: int) -> Array:
    """[T, width], from the outputs of a projection that the sharding table may have cut."""
    return y if y.shape[1] == width else gather(y, model.layout.split(TENSOR), axis=1)
