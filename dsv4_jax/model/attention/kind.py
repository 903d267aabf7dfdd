"""Defines what a kind of attention supplies: the parts that treat each token alone.

A kind says how a token becomes queries and a cached row, and how the heads' outputs become the
sublayer's. Which rows a query attends to is the layer table's business.
On a mesh these methods run inside `shard_map`, and H counts the heads on one device.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

from jax import Array

from dsv4_jax.model.adapters import terms_of
from dsv4_jax.model.attention.metadata import AttentionMetadata
from dsv4_jax.model.layer import BoundLayer
from dsv4_jax.model.params import Attention, LatentAttention
from dsv4_jax.model.tensor_shards import own_linear, whole_linear
from pallas_kernels.formats.activations import Operand
from pallas_kernels.formats.rows import PagedRows
from pallas_kernels.rotary_attention.reference import Rope


class Softmax(NamedTuple):
    """Says how queries weigh the cached rows. The fields are arguments of `Ops.attention`."""

    sinks: Array | None = None
    scale: float | None = None
    values: int | None = None


class AttentionKind(ABC):
    """Holds one layer's attention: its kind's sizes, and its index into that kind's weights."""

    def __init__(self, layer: BoundLayer) -> None:
        self.model, self.layer = layer.model, layer.indices.layer
        self.ops, self.config = self.model.ops, self.model.config
        self.spec, self.weights = self.config.attention, layer.params.attention
        self.terms = terms_of(self.model, layer.params, "attention", self.layer)

    @property
    def eps(self) -> float:
        """Returns the epsilon of the norms inside attention."""
        return self.config.norm_eps

    def output(self, heads: Array) -> Array:
        """Projects the heads' outputs [T, H, value channels] to the sublayer's output [T, D]."""
        by_group = self._project_groups(heads.reshape(len(heads), -1))
        width = self.config.hidden_size
        y = whole_linear(self.model, by_group, self.weights.output_up, self.layer, width)
        return self.terms.add("output_up", by_group, y)

    @abstractmethod
    def _project_groups(self, heads: Array) -> Array:
        """Projects each group of heads apart, and gathers the groups of all devices."""


class SparseKind(AttentionKind):
    """Serves layers that attend to a window or to picks. All heads read the same cached rows."""

    weights: Attention | LatentAttention

    def inputs(self, x: Operand) -> tuple[Operand, Array]:
        """Returns the query latent [T, query rank], and the KV rows [T, d] before their norm."""
        ops, weights = self.ops, self.weights
        query_kv = self.terms.add("query_kv", x, ops.linear(x, weights.query_kv, self.layer))
        gain, group = weights.query_gain, weights.query_up.input_group
        latent = ops.norm_for_linears(query_kv, gain, self.layer, eps=self.eps, group=group)
        return latent, query_kv[:, self.spec.query_rank :]

    def queries(self, latent: Operand) -> Array:
        """Returns the unrotated queries [T, H, d]."""
        heads = own_linear(self.model, latent, self.weights.query_up, self.layer)
        heads = self.terms.add_own("query_up", latent, heads)
        return heads.reshape(len(heads), -1, self.spec.query_dim)

    @abstractmethod
    def rope(self, cos_sin: Array, inverse: Array) -> Rope:
        """Returns how the queries, and the heads' outputs, are rotated."""

    @abstractmethod
    def softmax(self) -> Softmax:
        """Returns how the queries weigh the cached rows."""


class DenseKind(AttentionKind):
    """Serves layers in which a query attends to every token so far."""

    @property
    @abstractmethod
    def scale(self) -> float:
        """Returns what multiplies the attention scores before the softmax."""

    @abstractmethod
    def prepare(self, x: Operand, cos_sin: Array) -> tuple[Array, Array]:
        """Returns the rotated queries [T, H, d], and the finished rows [T, width] to attend to."""

    @abstractmethod
    def store(self, x: Operand, rows: PagedRows, at: AttentionMetadata) -> tuple[Array, Array]:
        """Returns the queries of `prepare`, and the pool of `rows` with its rows written."""
