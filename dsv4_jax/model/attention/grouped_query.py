"""Implements grouped-query attention: each group of heads shares a cached key and value."""

from jax import Array

from dsv4_jax.config.layers import GroupedQuery
from dsv4_jax.model.attention.kind import DenseKind
from dsv4_jax.model.attention.metadata import AttentionMetadata
from dsv4_jax.model.params import GroupedQueryAttention
from dsv4_jax.model.tensor_shards import own_linear
from dsv4_jax.parallel.collectives import gather_outputs
from pallas_kernels.formats.activations import Operand
from pallas_kernels.formats.rows import PagedRows


class GroupedQueryKind(DenseKind):
    spec: GroupedQuery
    weights: GroupedQueryAttention

    @property
    def scale(self) -> float:
        return self.spec.head_dim**-0.5

    def prepare(self, x: Operand, cos_sin: Array) -> tuple[Array, Array]:
        return self.ops.prepare_heads(*self._project(x), cos_sin, self.layer, eps=self.eps)

    def store(self, x: Operand, rows: PagedRows, at: AttentionMetadata) -> tuple[Array, Array]:
        ops, target = self.ops, (rows, at.slot, at.new_entry)
        if at.shards:  # the rows must be gathered between the two halves of the fused op
            queries, new_rows = self.prepare(x, at.own_rows(at.cos_sin))
            return queries, ops.store_rows(at.all_rows(new_rows), None, None, *target, eps=self.eps)
        return ops.store_heads(
            ops, *self._project(x), at.cos_sin, self.layer, *target, eps=self.eps
        )

    def _project(self, x: Operand) -> tuple[Array, Array | None]:
        """Returns each KV head's queries, key and value [T, KV heads, G + 2, d], and any gains."""
        spec, gains = self.spec, self.weights.head_gains
        joined = own_linear(self.model, x, self.weights.query_key_value, self.layer)
        joined = self.terms.add_own("query_key_value", x, joined)
        by_head = joined.reshape(len(joined), -1, spec.heads // spec.kv_heads + 2, spec.head_dim)
        return by_head, None if gains is None else gains.reshape(-1, 2, spec.head_dim)

    def _project_groups(self, heads: Array) -> Array:
        return gather_outputs(heads, self.spec.heads * self.spec.head_dim)
