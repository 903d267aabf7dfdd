from collections.abc import Callable
from functools import partial, reduce

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pallas_kernels.formats.numbers import narrow, widen
from pallas_kernels.formats.weights import Index
from pallas_kernels.tiling import in_fixed_tiles

# Ranks are padded to blocks of this size, and blocks are added in order. So an adapter's bits do
# not depend on how much room the stacks have for larger ones.
RANK_BLOCK = 16
# A CPU sums outputs that fill no whole vector in a way that depends on the compiler's options, and
# those of a trainer are not the engine's.
OUTPUT_MULTIPLE = 16

_einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)


class LowRank(struct.PyTreeNode):
    """Holds several adapters' float32 factors for one matrix, with a pair for each joined part.

    A grouped matrix has one part. A factor that is only one group wide serves all its groups.
    """

    a: tuple[Array, ...]  # [layers, slots, rank, in]
    b: tuple[Array, ...]  # [layers, slots, rank, out], already scaled
    groups: int = struct.field(pytree_node=False, default=1)  # as in `grouped_linear`
    turns: int = struct.field(pytree_node=False, default=1)  # that interleaved parts' outputs take


@jax.jit
def add_low_rank(
    y: Array,  # [T, out]: the matrix's own output
    x: Array,  # [T, in]: its input, which is not quantised here
    factors: LowRank,
    slot: Array,  # [T]: each row's adapter, or -1
    layer: Index,
) -> Array:
    """Adds to each row its adapter's term, in float32. A row without one keeps its bits."""

    def rows(y: Array, x: Array, slot: Array) -> Array:
        term = low_rank_term(x, factors, lambda stack: stack[layer, slot], y.shape[1])
        return jnp.where(slot[:, None] < 0, y, narrow(widen(y) + term, y.dtype))

    return in_fixed_tiles(rows, y, x, slot)


def low_rank_term(x: Array, factors: LowRank, take: Callable[[Array], Array], width: int) -> Array:
    """Returns the term [T, width]. `take` maps a stack to the rows' factor [T or 1, rank, n]."""
    by_group = widen(x).reshape(len(x), factors.groups, -1)

    def blocks(stack: Array, group_width: int) -> list[Array]:
        factor = take(stack)
        factor = factor.reshape(*factor.shape[:2], -1, min(factor.shape[2], group_width))
        return jnp.split(factor, factor.shape[1] // RANK_BLOCK, axis=1)

    def of_block(a: Array, b: Array) -> Array:
        outputs = b.shape[3]
        b = jnp.pad(b, [(0, 0)] * 3 + [(0, -outputs % OUTPUT_MULTIPLE)])
        return _einsum("trg,trgo->tgo", _einsum("tgi,trgi->trg", by_group, a), b)[..., :outputs]

    def of_part(a: Array, b: Array) -> Array:
        terms = map(of_block, blocks(a, by_group.shape[2]), blocks(b, width // factors.groups))
        return reduce(jnp.add, terms).reshape(len(x), factors.turns, -1)

    return jnp.concatenate([*map(of_part, factors.a, factors.b)], axis=2).reshape(len(x), width)
