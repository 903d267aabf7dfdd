"""Implements V4's multi-query attention: one cached row is every head's key and value."""

from jax import Array

from dsv4_jax.config.layers import MultiQuery
from dsv4_jax.model.attention.kind import Softmax, SparseKind
from dsv4_jax.model.params import Attention
from dsv4_jax.model.tensor_shards import own_groups
from dsv4_jax.parallel.collectives import gather_outputs
from pallas_kernels.rotary_attention.reference import Rope


class MultiQueryKind(SparseKind):
    spec: MultiQuery
    weights: Attention

    def rope(self, cos_sin: Array, inverse: Array) -> Rope:
        """Undoes the query's rotation in the heads' outputs, since values are rotated rows."""
        norm_eps = self.config.norm_eps if self.spec.normalizes_queries else None
        return Rope(cos_sin, inverse, norm_eps)

    def softmax(self) -> Softmax:
        return Softmax(sinks=self.weights.sinks)

    def _project_groups(self, heads: Array) -> Array:
        spec, matrices = self.spec, self.weights.output_down
        groups = own_groups(self.model, heads, matrices, self.layer, quantize=spec.quantizes_heads)
        groups = self.terms.add_own("output_down", heads, groups)
        return gather_outputs(groups, spec.output_groups * spec.output_rank)
