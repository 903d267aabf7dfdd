"""Defines what a kind of attention must supply. Each kind is a module beside this one.

A kind says how a token becomes queries and a cached row, and how the heads' outputs become the
sublayer's. Which rows a query attends to is the layer table's business, and the same for all kinds.
On a mesh these functions run inside `shard_map`, and H counts the heads on one device.
"""

from typing import Generic, NamedTuple, Protocol, TypeVar

from jax import Array

from dsv4_jax.config.layers import ModelConfig
from pallas_kernels.formats.activations import Operand
from pallas_kernels.formats.weights import Index
from pallas_kernels.ops import Ops
from pallas_kernels.rotary_attention.reference import Rope

Spec = TypeVar("Spec")
Weights = TypeVar("Weights")


class Sublayer(NamedTuple, Generic[Spec, Weights]):
    """Holds one layer's attention: its kind's sizes, and its index into that kind's weights."""

    ops: Ops
    config: ModelConfig
    spec: Spec
    weights: Weights
    layer: Index


class Softmax(NamedTuple):
    """Says how queries weigh the cached rows. The fields are arguments of `Ops.attention`."""

    sinks: Array | None = None
    scale: float | None = None
    values: int | None = None


class AttentionKind(Protocol):
    """Describes a kind of attention by the parts that treat each token alone."""

    def inputs(self, sublayer: Sublayer, x: Operand) -> tuple[Operand, Array]:
        """Returns what queries are made from, and each token's KV row [T, d] before its norm."""

    def queries(self, sublayer: Sublayer, source: Operand) -> Array:
        """Returns the unrotated queries [T, H, d], from the first result of `inputs`."""

    def rope(self, sublayer: Sublayer, cos_sin: Array, inverse: Array) -> Rope:
        """Returns how the queries, and the heads' outputs, are rotated."""

    def softmax(self, sublayer: Sublayer) -> Softmax:
        """Returns how the queries weigh the cached rows."""

    def output(self, sublayer: Sublayer, heads: Array) -> Array:
        """Projects the heads' outputs [T, H, value channels] to the sublayer's output [T, D]."""
