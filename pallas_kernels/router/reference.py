from typing import Literal

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pallas_kernels.formats.weights import Index
from pallas_kernels.tiling import RowMap, in_fixed_tiles

Scoring = Literal["sqrtsoftplus", "sigmoid", "softmax"]  # as a config's `scoring_func` names them

_SCORES = {
    "sqrtsoftplus": lambda logits: jnp.sqrt(jax.nn.softplus(logits)),
    "sigmoid": jax.nn.sigmoid,
    "softmax": jax.nn.softmax,
}


class Routing(struct.PyTreeNode):
    """Holds how each layer chooses experts: by score plus bias, or from a table by token id."""

    bias: Array  # [layers, E] float32
    tables: Array  # [max(1, layers with a table), V, k] int32
    table_of_layer: Array  # [layers] int32; -1 where scores choose


def _within_best_groups(biased_scores: Array, groups: int, top_groups: int, judges: int) -> Array:
    """Sets scores [T, E] to -inf outside the `top_groups` best groups.

    A group is judged by the sum of its `judges` best scores.
    """
    if top_groups == groups:
        return biased_scores
    by_group = biased_scores.reshape(len(biased_scores), groups, -1)
    totals = lax.top_k(by_group, min(judges, by_group.shape[-1]))[0].sum(-1)
    _, best = lax.top_k(totals, top_groups)
    is_kept = (best[:, :, None] == jnp.arange(groups)).any(1)
    return jnp.where(is_kept[:, :, None], by_group, -jnp.inf).reshape(biased_scores.shape)


@jax.jit(static_argnames=("scale", "scoring", "normalize", "groups", "over"))
def route(
    logits: Array,  # [T, E] float32
    tokens: Array,  # [T] int32; negative for padding
    routing: Routing,
    layer: Index,
    *,
    scale: float,
    scoring: Scoring = "sqrtsoftplus",
    normalize: bool = True,  # whether a token's scores are divided by their sum
    groups: tuple[int, int] = (1, 1),  # how many expert groups there are, and a token may use
    over: RowMap = in_fixed_tiles,
) -> tuple[Array, Array]:
    """Returns the top-k experts [T, k] and their float32 routing weights: scores times `scale`.

    Experts that scores choose come best first. Padding gets expert -1 and weight 0. A group is
    judged by its best two experts, or under a softmax by its best one.
    """
    table, judges = routing.table_of_layer[layer], 1 if scoring == "softmax" else 2

    def rows(logits: Array, tokens: Array) -> tuple[Array, Array]:
        scores = _SCORES[scoring](logits)
        biased_scores = _within_best_groups(scores + routing.bias[layer], *groups, judges)
        _, best = lax.top_k(biased_scores, routing.tables.shape[-1])
        chosen = jnp.where(table < 0, best, routing.tables[table, tokens])
        weights = jnp.take_along_axis(scores, chosen, axis=-1)
        if normalize:
            weights /= weights.sum(-1, keepdims=True) + 1e-20
        real = tokens[:, None] >= 0
        return jnp.where(real, chosen, -1), jnp.where(real, weights * scale, 0)

    return over(rows, logits, tokens)
