"""Implements DeepSeek-V2's latent attention, which has no indexer and may have no query rank."""

import jax.numpy as jnp
from jax import Array

from dsv4_jax.model.attention.kind import DenseKind
from dsv4_jax.model.attention.latent import LatentKind
from dsv4_jax.model.attention.metadata import AttentionMetadata
from pallas_kernels.formats.activations import Operand
from pallas_kernels.formats.rows import PagedRows


class DenseLatentKind(LatentKind, DenseKind):
    @property
    def eps(self) -> float:
        return self.spec.norm_eps or self.config.norm_eps

    @property
    def scale(self) -> float:
        return self.spec.scale

    def inputs(self, x: Operand) -> tuple[Operand, Array]:
        """Without a query rank, the input takes the place of the query latent."""
        if self.spec.query_rank:
            return super().inputs(x)
        kv = self.ops.linear(x, self.weights.query_kv, self.layer)
        return x, self.terms.add("query_kv", x, kv)

    def prepare(self, x: Operand, cos_sin: Array) -> tuple[Array, Array]:
        ops, (query_latent, kv) = self.ops, self.inputs(x)
        latent, rotary = jnp.split(kv, [self.spec.rank], axis=1)
        latent = ops.rms_norm(latent, self.weights.kv_gain, self.layer, eps=self.eps)
        rows = ops.rotate_heads(jnp.concatenate([latent, rotary], axis=1)[:, None], cos_sin)[:, 0]
        return self.queries(query_latent, cos_sin), rows

    def store(self, x: Operand, rows: PagedRows, at: AttentionMetadata) -> tuple[Array, Array]:
        ops, (query_latent, kv) = self.ops, self.inputs(x)
        kv, target = at.all_rows(kv), (rows, at.slot, at.new_entry)
        pool = ops.store_rows(kv, self.weights.kv_gain, at.cos_sin, *target, eps=self.eps)
        return self.queries(query_latent, at.own_rows(at.cos_sin)), pool
