"""Implements V4's multi-query attention, in which one cached row is every head's key and value."""

from jax import Array

from dsv4_jax.config.layers import MultiQuery
from dsv4_jax.model.attention.sublayer import Softmax, Sublayer
from dsv4_jax.model.params import Attention
from dsv4_jax.parallel.collectives import gather_outputs
from pallas_kernels.formats.activations import Operand
from pallas_kernels.rotary_attention.reference import Rope

MultiQuerySublayer = Sublayer[MultiQuery, Attention]


def inputs(sublayer: MultiQuerySublayer, x: Operand) -> tuple[Operand, Array]:
    """Returns the query latent [T, query rank] and each token's KV row [T, d] before its norm."""
    ops, config, spec, weights, layer = sublayer
    query_kv = ops.linear(x, weights.query_kv, layer)
    latent = ops.norm_for_linears(query_kv, weights.query_gain, layer, eps=config.norm_eps)
    return latent, query_kv[:, spec.query_rank :]


def queries(sublayer: MultiQuerySublayer, source: Operand) -> Array:
    ops, _, spec, weights, layer = sublayer
    heads = ops.linear(source, weights.query_up, layer)
    return heads.reshape(len(heads), -1, spec.head_dim)


def rope(sublayer: MultiQuerySublayer, cos_sin: Array, inverse: Array) -> Rope:
    """Undoes the query's rotation in the heads' outputs, since values are rotated rows."""
    norm_eps = sublayer.config.norm_eps if sublayer.spec.normalizes_queries else None
    return Rope(cos_sin, inverse, norm_eps)


def softmax(sublayer: MultiQuerySublayer) -> Softmax:
    return Softmax(sinks=sublayer.weights.sinks)


def output(sublayer: MultiQuerySublayer, heads: Array) -> Array:
    """Projects in two stages: each group of heads apart, and then all of them."""
    ops, config, spec, weights, layer = sublayer
    heads = heads.reshape(len(heads), -1)
    groups = ops.grouped_linear(heads, weights.output_down, layer, quantize=spec.quantizes_heads)
    groups = gather_outputs(groups, spec.output_groups * spec.output_rank)
    return gather_outputs(ops.linear(groups, weights.output_up, layer), config.hidden_size)
