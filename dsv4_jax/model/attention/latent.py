"""Implements multi-head latent attention (MLA), in its absorbed form.

Each head's key matrix is applied to its query, and its value matrix to its output. In between it
is multi-query attention over the cached latents, which are never expanded.
"""

import jax.numpy as jnp
from jax import Array

from dsv4_jax.config.layers import Latent
from dsv4_jax.model.attention import multi_query
from dsv4_jax.model.attention.sublayer import Softmax, Sublayer
from dsv4_jax.model.params import LatentAttention
from dsv4_jax.parallel.collectives import gather_outputs
from pallas_kernels.formats.activations import Operand, plain
from pallas_kernels.rotary_attention.reference import Rope

LatentSublayer = Sublayer[Latent, LatentAttention]

inputs = multi_query.inputs


def queries(sublayer: LatentSublayer, source: Operand) -> Array:
    (ops, _, spec, weights, layer), rows = sublayer, len(plain(source))
    heads = ops.linear(source, weights.query_up, layer).reshape(rows, -1, spec.query_dim)
    unrotated, rotary = jnp.split(heads, [spec.key_dim], axis=2)
    absorbed = ops.grouped_linear(unrotated.reshape(rows, -1), weights.heads.keys, layer)
    return jnp.concatenate([absorbed.reshape(*rotary.shape[:2], -1), rotary], axis=2)


def rope(sublayer: LatentSublayer, cos_sin: Array, inverse: Array) -> Rope:
    return Rope(cos_sin)


def softmax(sublayer: LatentSublayer) -> Softmax:
    return Softmax(scale=sublayer.spec.scale, values=sublayer.spec.rank)


def output(sublayer: LatentSublayer, heads: Array) -> Array:
    ops, config, spec, weights, layer = sublayer
    values = ops.grouped_linear(heads.reshape(len(heads), -1), weights.heads.values, layer)
    y = ops.linear(gather_outputs(values, spec.heads * spec.value_dim), weights.output_up, layer)
    return gather_outputs(y, config.hidden_size)
