"""Defines the projections around attention, which treat each token alone.

On a mesh they run inside `shard_map`, and H is a device's own heads.
"""

import jax.numpy as jnp
from jax import Array

from dsv4_jax.config.layers import Compression, Keys, Selection
from dsv4_jax.model.layers import gather_outputs
from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Attention, Compressor, Indexer, LatentAttention
from pallas_kernels.formats.activations import Operand
from pallas_kernels.formats.weights import Index

KEY_NORM_EPS = 1e-6  # of the layer norm of index keys, whatever the config says of other norms


def attention_inputs(
    model: Model, weights: Attention | LatentAttention, layer: Index, x: Operand
) -> tuple[Operand, Array]:
    """The queries' latent [T, query rank], and the token's own row [T, d] before its norm."""
    config, ops = model.config, model.ops
    both = ops.linear(x, weights.query_kv, layer)
    latent = ops.norm_for_linears(both, weights.query_gain, layer, eps=config.norm_eps)
    return latent, both[:, config.query_rank :]


def attention_queries(
    model: Model,
    weights: Attention | LatentAttention,
    layer: Index,
    latent: Operand,
    cos_sin: Array,
) -> Array:
    """[T, H, d]."""
    config, ops, rows = model.config, model.ops, len(cos_sin)
    queries = ops.linear(latent, weights.query_up, layer).reshape(rows, -1, config.query_dim)
    if isinstance(weights, LatentAttention):
        unrotated, tails = jnp.split(queries, [config.query_dim - cos_sin.shape[1]], axis=2)
        absorbed = ops.grouped_linear(unrotated.reshape(rows, -1), weights.heads.keys, layer)
        queries = jnp.concatenate([absorbed.reshape(*tails.shape[:2], -1), tails], axis=2)
    norm_eps = config.norm_eps if config.normalizes_queries else None
    return ops.rotate_heads(queries, cos_sin, norm_eps=norm_eps)


def attention_output(
    model: Model,
    weights: Attention | LatentAttention,
    layer: Index,
    heads: Array,
    inverse_cos_sin: Array,
) -> Array:
    """[T, H, d or latent rank] -> [T, D]."""
    config, ops = model.config, model.ops
    if isinstance(weights, LatentAttention):
        down = weights.heads.values
    else:  # values are rotated rows, so the query's own turn is undone first
        down, heads = weights.output_down, ops.rotate_heads(heads, inverse_cos_sin)
    heads = heads.reshape(len(heads), -1)
    low_rank = ops.grouped_linear(heads, down, layer, quantize=config.quantizes_heads)
    low_rank = gather_outputs(model, low_rank, config.output_groups * config.output_rank)
    return gather_outputs(model, ops.linear(low_rank, weights.output_up, layer), config.hidden_size)


def gate_bias(compression: Compression, weights: Compressor) -> Array:
    """[layers, ratio, w]."""
    if weights.bias is not None:
        return weights.bias
    layers, both, _ = weights.value_gate.shape
    return jnp.zeros((layers, compression.ratio, both // 2), jnp.float32)


def indexer_inputs(
    model: Model, selection: Selection, weights: Indexer, layer: Index, x: Operand, latent: Operand
) -> tuple[Array, Array]:
    """Index queries [T, heads, head dim] before their rotation, and head weights [T, heads]."""
    queries = model.ops.linear(latent, weights.query_up, layer)
    head_weights = model.ops.linear(x, weights.head_weights, layer)
    by_head = queries.reshape(len(queries), selection.heads, -1)
    return _rotated_last(model, selection, by_head), head_weights


def index_keys(
    model: Model, selection: Selection, weights: Indexer, layer: Index, x: Operand
) -> Array:
    """Projected keys [T, head dim] before their rotation, of normalised entries or of inputs."""
    ops, own = model.ops, weights.projection
    assert own
    keys = ops.linear(x, own.matrix, layer)
    if own.bias is None:
        keys = ops.rms_norm(keys, own.gain, layer, eps=model.config.norm_eps)
    else:
        keys = ops.layer_norm(keys, own.gain, own.bias, layer, eps=KEY_NORM_EPS)
    return _rotated_last(model, selection, keys)


def _rotated_last(model: Model, selection: Selection, x: Array) -> Array:
    """Puts index channels in the order that ops rotate. Queries and keys move alike."""
    if selection.keys is not Keys.INPUT:
        return x
    rotated, rest = jnp.split(x, [model.config.layers[0].rotary.channels], axis=-1)
    if selection.pairs_halves:
        rotated = jnp.stack(jnp.split(rotated, 2, axis=-1), axis=-1).reshape(rotated.shape)
    return jnp.concatenate([rest, rotated], axis=-1)
