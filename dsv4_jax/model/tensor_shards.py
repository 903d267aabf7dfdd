"""Runs ops on a tensor shard's part of the heads or outputs, with the bits of the whole.

A kernel adds up each output in one order, however many outputs there are. XLA chooses an order from
the shapes that it sees. So any other op is shown the whole shapes, filled up with copies of the
shard's part: there, tensor parallelism saves memory and no time.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from dsv4_jax.model.model import Model
from dsv4_jax.parallel.collectives import gather_outputs, rank
from dsv4_jax.parallel.layout import TENSOR
from pallas_kernels.formats.activations import Operand
from pallas_kernels.formats.weights import Dense, Grouped, Index, Plain


class _Repeated(struct.PyTreeNode):
    """Presents a packed weight's outputs or groups several times over, to a reference op."""

    weight: Dense | Grouped
    copies: int = struct.field(pytree_node=False)

    @property
    def shape(self) -> tuple[int, ...]:
        layers, parts, *rest = self.weight.shape
        return layers, parts * self.copies, *rest

    @property
    def input_group(self) -> int | None:
        return self.weight.input_group

    def expand(self, layer: Index) -> Array:
        return jnp.concatenate([self.weight.expand(layer)] * self.copies)


def _needs_whole_shapes(model: Model, op: str, weight: Any) -> bool:
    return model.layout.tensor > 1 and not model.backend.has_kernel(model.ops, op, weight)


def on_own_part(
    model: Model,
    op: str,
    function: Callable[..., Array],
    *parts: Any,  # if the op multiplies by a weight, that is the last
) -> Array:
    """Returns `function(*parts)`, which calls `op`. The parts and the result are cut on axis 1."""
    if not _needs_whole_shapes(model, op, parts[-1]):
        return function(*parts)
    return on_whole_shapes(model, function, *parts)


def on_whole_shapes(model: Model, function: Callable[..., Array], *parts: Any) -> Array:
    """Repeats this shard's parts up to the whole shapes, and returns its part of the result."""
    if (copies := model.layout.tensor) == 1:
        return function(*parts)

    def repeated(part: Any) -> Any:
        if isinstance(part, Array | Plain | None):
            return jax.tree.map(lambda x: jnp.concatenate([x] * copies, axis=1), part)
        return _Repeated(part, copies)

    whole = function(*map(repeated, parts))
    size = whole.shape[1] // copies
    return lax.dynamic_slice_in_dim(whole, rank((TENSOR,)) * size, size, axis=1)


def own_linear(model: Model, x: Operand, weight: Dense, layer: Index, **options: Any) -> Array:
    """Returns this shard's outputs of a linear whose weight is cut."""
    if isinstance(weight, Plain) and _needs_whole_shapes(model, "linear", weight):
        weight, layer = jax.tree.map(lambda x: x[layer][None], weight), 0  # to repeat only this
    return on_own_part(model, "linear", lambda w: model.ops.linear(x, w, layer, **options), weight)


def whole_linear(
    model: Model, x: Operand, weight: Dense, layer: Index, width: int, **options: Any
) -> Array:
    """Returns all `width` outputs of a linear, gathering them if its weight is cut."""
    if weight.shape[1] == width:
        return model.ops.linear(x, weight, layer, **options)
    return gather_outputs(own_linear(model, x, weight, layer, **options), width)


def own_groups(model: Model, x: Array, weight: Grouped, layer: Index, **options: Any) -> Array:
    """Returns `Ops.grouped_linear` of this shard's groups."""

    def project(x: Array, weight: Grouped) -> Array:
        return model.ops.grouped_linear(x, weight, layer, **options)

    return on_own_part(model, "grouped_linear", project, x, weight)
