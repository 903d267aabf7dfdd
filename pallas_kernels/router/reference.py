from functools import partial

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pallas_kernels.formats.weights import Index
from pallas_kernels.tiling import RowMap, in_fixed_tiles


class Routing(struct.PyTreeNode):
    """How each layer chooses: by score plus bias, or from a table of token ids."""

    bias: Array  # [layers, E] float32
    tables: Array  # [max(1, layers with a table), V, k] int32
    table_of_layer: Array  # [layers] int32; -1 where scores choose


def _within_best_groups(merits: Array, groups: int, kept: int) -> Array:
    """[T, E], with -inf outside the `kept` runs of experts whose best two add up to most."""
    if kept == groups:
        return merits
    runs = merits.reshape(len(merits), groups, -1)
    _, best = lax.top_k(lax.top_k(runs, min(2, runs.shape[-1]))[0].sum(-1), kept)
    is_kept = (best[:, :, None] == jnp.arange(groups)).any(1)
    return jnp.where(is_kept[:, :, None], runs, -jnp.inf).reshape(merits.shape)


@partial(jax.jit, static_argnames=("scale", "sigmoid", "groups", "over"))
def route(
    logits: Array,  # [T, E] float32
    tokens: Array,  # [T] int32; negative for padding
    routing: Routing,
    layer: Index,
    *,
    scale: float,
    sigmoid: bool = False,  # the score, in place of the root of the softplus
    groups: tuple[int, int] = (1, 1),  # how many there are, and how many a token may use
    over: RowMap = in_fixed_tiles,
) -> tuple[Array, Array]:
    """Experts [T, k], best first and -1 for padding, and float32 weights that sum to `scale`."""
    table = routing.table_of_layer[layer]

    def rows(logits: Array, tokens: Array) -> tuple[Array, Array]:
        scores = jax.nn.sigmoid(logits) if sigmoid else jnp.sqrt(jax.nn.softplus(logits))
        merits = _within_best_groups(scores + routing.bias[layer], *groups)
        _, best = lax.top_k(merits, routing.tables.shape[-1])
        chosen = jnp.where(table < 0, best, routing.tables[table, tokens])
        weights = jnp.take_along_axis(scores, chosen, axis=-1)
        weights = weights / (weights.sum(-1, keepdims=True) + 1e-20) * scale
        real = tokens[:, None] >= 0
        return jnp.where(real, chosen, -1), jnp.where(real, weights, 0)

    return over(rows, logits, tokens)
