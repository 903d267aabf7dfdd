from typing import Any

from flax import struct
from jax import Array


class Rope(struct.PyTreeNode):
    """Says how queries are rotated before attention, and its results after. `ops` is an `Ops`."""

    cos_sin: Array  # [T, r] float32
    inverse: Array | None = None  # [T, r] float32: rotates the results back, if values are rotated
    norm_eps: float | None = struct.field(pytree_node=False, default=None)  # of a norm of queries

    def rotate_queries(self, ops: Any, queries: Array) -> Array:
        return ops.rotate_heads(queries, self.cos_sin, norm_eps=self.norm_eps)

    def rotate_results(self, ops: Any, heads: Array) -> Array:
        return heads if self.inverse is None else ops.rotate_heads(heads, self.inverse)


def rotary_attention(ops: Any, rope: Rope, queries: Array, *operands: Any, **options: Any) -> Array:
    """Runs `ops.attention`, with its usual arguments, between the two rotations of `rope`."""
    heads = ops.attention(rope.rotate_queries(ops, queries), *operands, **options)
    return rope.rotate_results(ops, heads)
