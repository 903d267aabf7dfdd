"""Implements multi-head latent attention (MLA), in its absorbed form.

Each head's key matrix is applied to its query, and its value matrix to its output. In between
it is multi-query attention over the cached latents, which are never expanded.
"""

import jax.numpy as jnp
from jax import Array

from dsv4_jax.config.layers import Latent
from dsv4_jax.model.attention.kind import Softmax, SparseKind
from dsv4_jax.model.params import LatentAttention
from dsv4_jax.model.tensor_shards import own_groups
from dsv4_jax.parallel.collectives import gather_outputs
from pallas_kernels.formats.activations import Operand
from pallas_kernels.rotary_attention.reference import Rope


class LatentKind(SparseKind):
    spec: Latent
    weights: LatentAttention

    def queries(self, latent: Operand, cos_sin: Array | None = None) -> Array:
        """Returns the absorbed queries [T, H, d]. With `cos_sin`, they are rotated meanwhile."""
        unrotated, rotary = jnp.split(super().queries(latent), [self.spec.key_dim], axis=2)
        if cos_sin is not None:
            rotary = self.ops.rotate_heads(rotary, cos_sin)
        unrotated = unrotated.reshape(len(unrotated), -1)
        absorbed = own_groups(self.model, unrotated, self.weights.heads.keys, self.layer)
        absorbed = self.terms.add_own("keys", unrotated, absorbed)
        return jnp.concatenate([absorbed.reshape(*rotary.shape[:2], -1), rotary], axis=2)

    def rope(self, cos_sin: Array, inverse: Array) -> Rope:
        return Rope(cos_sin)

    def softmax(self) -> Softmax:
        return Softmax(scale=self.spec.scale, values=self.spec.rank)

    def _project_groups(self, heads: Array) -> Array:
        values = own_groups(self.model, heads, self.weights.heads.values, self.layer)
        values = self.terms.add_own("values", heads, values)
        return gather_outputs(values, self.spec.heads * self.spec.value_dim)
