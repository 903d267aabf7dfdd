"""Defines the indexer's projections and the compressor's bias, which treat each token alone."""

import jax.numpy as jnp
from jax import Array

from dsv4_jax.config.layers import Compression, Keys, Selection
from dsv4_jax.model.layer import BoundLayer
from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Compressor, Indexer
from pallas_kernels.formats.activations import Operand

KEY_NORM_EPS = 1e-6  # of the layer norm of index keys, whatever the config says of other norms


def indexer_of(layer: BoundLayer) -> tuple[Selection, Indexer]:
    """Returns the description and the weights of the indexer of a layer that has one."""
    compression = layer.spec.compression
    assert compression
    assert compression.selection
    return compression.selection, layer.params.indexers[compression.name]


def index_queries(layer: BoundLayer, x: Operand, latent: Operand) -> tuple[Array, Array]:
    """Returns unrotated index queries [T, heads, head dim] and head weights [T, heads]."""
    (selection, weights), ops, index = indexer_of(layer), layer.model.ops, layer.indices.picks
    queries = ops.linear(latent, weights.query_up, index)
    head_weights = ops.linear(x, weights.head_weights, index)
    by_head = queries.reshape(len(queries), selection.heads, -1)
    return _rotated_last(layer.model, selection, by_head), head_weights


def index_keys(layer: BoundLayer, x: Operand) -> Array:
    """Projects normalised entries or the layer's inputs to unrotated index keys [T, head dim]."""
    (selection, weights), model, index = indexer_of(layer), layer.model, layer.indices.keys
    ops, projection = model.ops, weights.projection
    assert projection
    keys = ops.linear(x, projection.matrix, index)
    if projection.bias is None:
        keys = ops.rms_norm(keys, projection.gain, index, eps=model.config.norm_eps)
    else:
        keys = ops.layer_norm(keys, projection.gain, projection.bias, index, eps=KEY_NORM_EPS)
    return _rotated_last(model, selection, keys)


def gate_bias(compression: Compression, weights: Compressor) -> Array:
    """Returns the compressor's gate bias [layers, ratio, w], or zeros if it has none."""
    if weights.bias is not None:
        return weights.bias
    layers, joined_width, _ = weights.value_gate.shape
    return jnp.zeros((layers, compression.ratio, joined_width // 2), jnp.float32)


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
