"""Defines the projections around attention, which treat each token alone.

On a mesh they run inside `shard_map`, and H counts the heads on one device.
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
    """Returns the query latent [T, query rank] and each token's KV row [T, d] before its norm."""
    config, ops = model.config, model.ops
    query_kv = ops.linear(x, weights.query_kv, layer)
    latent = ops.norm_for_linears(query_kv, weights.query_gain, layer, eps=config.norm_eps)
    return latent, query_kv[:, config.query_rank :]


def attention_queries(
    model: Model,
    weights: Attention | LatentAttention,
    layer: Index,
    latent: Operand,
    cos_sin: Array,
) -> Array:
    """Returns the rotated queries [T, H, d]. Under latent attention they absorb the key matrix."""
    config, ops, rows = model.config, model.ops, len(cos_sin)
    queries = ops.linear(latent, weights.query_up, layer).reshape(rows, -1, config.query_dim)
    if isinstance(weights, LatentAttention):
        unrotated, rotary = jnp.split(queries, [config.query_dim - cos_sin.shape[1]], axis=2)
        absorbed = ops.grouped_linear(unrotated.reshape(rows, -1), weights.heads.keys, layer)
        queries = jnp.concatenate([absorbed.reshape(*rotary.shape[:2], -1), rotary], axis=2)
    norm_eps = config.norm_eps if config.normalizes_queries else None
    return ops.rotate_heads(queries, cos_sin, norm_eps=norm_eps)


def attention_output(
    model: Model,
    weights: Attention | LatentAttention,
    layer: Index,
    heads: Array,
    inverse_cos_sin: Array,
) -> Array:
    """Projects the heads' outputs [T, H, d or latent rank] to the sublayer's output [T, D]."""
    config, ops = model.config, model.ops
    if isinstance(weights, LatentAttention):
        down = weights.heads.values
    else:  # values are rotated rows, so the query's rotation is undone first
        down, heads = weights.output_down, ops.rotate_heads(heads, inverse_cos_sin)
    heads = heads.reshape(len(heads), -1)
    low_rank = ops.grouped_linear(heads, down, layer, quantize=config.quantizes_heads)
    low_rank = gather_outputs(model, low_rank, config.output_groups * config.output_rank)
    return gather_outputs(model, ops.linear(low_rank, weights.output_up, layer), config.hidden_size)


def gate_bias(compression: Compression, weights: Compressor) -> Array:
    """Returns the compressor's gate bias [layers, ratio, w], or zeros if it has none."""
    if weights.bias is not None:
        return weights.bias
    layers, joined_width, _ = weights.value_gate.shape
    return jnp.zeros((layers, compression.ratio, joined_width // 2), jnp.float32)


def indexer_inputs(
    model: Model, selection: Selection, weights: Indexer, layer: Index, x: Operand, latent: Operand
) -> tuple[Array, Array]:
    """Returns unrotated index queries [T, heads, head dim] and head weights [T, heads]."""
    queries = model.ops.linear(latent, weights.query_up, layer)
    head_weights = model.ops.linear(x, weights.head_weights, layer)
    by_head = queries.reshape(len(queries), selection.heads, -1)
    return _rotated_last(model, selection, by_head), head_weights


def index_keys(
    model: Model, selection: Selection, weights: Indexer, layer: Index, x: Operand
) -> Array:
    """Projects normalised entries or the layer's inputs to unrotated index keys [T, head dim]."""
    ops, projection = model.ops, weights.projection
    assert projection
    keys = ops.linear(x, projection.matrix, layer)
    if projection.bias is None:
        keys = ops.rms_norm(keys, projection.gain, layer, eps=model.config.norm_eps)
    else:
        keys = ops.layer_norm(keys, projection.gain, projection.bias, layer, eps=KEY_NORM_EPS)
    return _rotated_last(model, selection, keys)


def _rotated_last(model: Model, selection: Selection, x: Array) -> Array:
    """Moves the rotary channels to the end, in neighbouring pairs, where the ops expect them.

    Index queries and keys are permuted alike, so their dot products do not change.
    """
    if selection.keys is not Keys.INPUT:
        return x
    rotated, rest = jnp.split(x, [model.config.layers[0].rotary.channels], axis=-1)
    if selection.pairs_halves:
        rotated = jnp.stack(jnp.split(rotated, 2, axis=-1), axis=-1).reshape(rotated.shape)
    return jnp.concatenate([rest, rotated], axis=-1)
