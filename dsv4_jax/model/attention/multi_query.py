"""Implements V4's multi-query attention, in which one cached row is every head's key and value."""

from jax import Array

from dsv4_jax.config.layers import MultiQuery
from dsv4_jax.model.attention.sublayer import Softmax, Sublayer
from dsv4_jax.model.params import Attention
from dsv4_jax.parallel.collectives import gather_outputs
from pallas_kernels.formats.activations import Operand

MultiQuerySublayer = Sublayer[MultiQuery, Attention]


def inputs(sublayer: MultiQuerySublayer, x: Operand) -> tuple[Operand, Array]:
    """Returns the query latent [T, query rank] and each token's KV row [T, d] before its norm."""
    ops, config, spec, weights, layer = sublayer
    query_kv = ops.linear(x, weights.query_kv, layer)
    latent = ops.norm_for_linears(query_kv, weights.query_gain, layer, eps=config.norm_eps)
    return latent, query_kv[:, spec.query_rank :]


def queries(sublayer: MultiQuerySublayer, source: Operand, cos_sin: Array) -> Array:
    ops, config, spec, weights, layer = sublayer
    heads = ops.linear(source, weights.query_up, layer).reshape(len(cos_sin), -1, spec.head_dim)
    norm_eps = config.norm_eps if spec.normalizes_queries else None
    return ops.rotate_heads(heads, cos_sin, norm_eps=norm_eps)


def softmax(sublayer: MultiQuerySublayer) -> Softmax:
    return Softmax(sinks=sublayer.weights.sinks)


def output(sublayer: MultiQuerySublayer, heads: Array, inverse_cos_sin: Array) -> Array:
    """Undoes the query's rotation, since values are rotated rows, and projects in two stages."""
    ops, config, spec, weights, layer = sublayer
    heads = ops.rotate_heads(heads, inverse_cos_sin).reshape(len(heads), -1)
    groups = ops.grouped_linear(heads, weights.output_down, layer, quantize=spec.quantizes_heads)
    groups = gather_outputs(groups, spec.output_groups * spec.output_rank)
    return gather_outputs(ops.linear(groups, weights.output_up, layer), config.hidden_size)
