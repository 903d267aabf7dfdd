"""Routing: a warp takes a token, and draws its best remaining expert k times."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.formats.weights import Index
from pallas_kernels.hopper import thread
from pallas_kernels.hopper.collectives import across_lanes, across_warp, fold, from_lane
from pallas_kernels.hopper.launch import launch, like, scalar
from pallas_kernels.hopper.thread import GROUP, WARP, Ref, Vector
from pallas_kernels.router.reference import Routing
from pallas_kernels.top_k.reference import ABSENT, rank


def _root_softplus(logit: Array) -> Array:
    """Mosaic has no `log1p`; a quotient undoes the rounding of 1 + x."""
    small = jnp.exp(-jnp.abs(logit))
    near_one = 1 + small
    log1p = jnp.where(near_one == 1, small, jnp.log(near_one) * small / (near_one - 1))
    return jnp.sqrt(jnp.maximum(logit, 0) + log1p)


def _sigmoid(logit: Array) -> Array:
    return 1 / (1 + jnp.exp(-logit))


def _best_two(ranks: list[Array]) -> Array:
    """The sum of the two best scores among these ranks of every lane; of one, if it is alone."""
    top = across_warp(fold(ranks, jnp.maximum), "max")
    ties = across_warp(fold([jnp.int32(each == top) for each in ranks]), "add")
    below = [jnp.where(each == top, ABSENT, each) for each in ranks]
    second = jnp.where(ties > 1, top, across_warp(fold(below, jnp.maximum), "max"))

    def score(rank: Array) -> Array:
        size = lax.bitcast_convert_type(jnp.maximum(rank, -rank), jnp.float32)
        return jnp.where(rank < 0, -size, size)

    return score(top) + score(jnp.where(second == ABSENT, 0, second))


def _within_best_groups(merits: Vector, lane: Array, size: int, groups: int, kept: int) -> Vector:
    """A lane holds every 32nd expert, and also ranks the group of its own number."""
    ranks = thread.split(rank(merits))
    group_of = [thread.divide(i * WARP + lane, size)[0] for i in range(len(ranks))]

    def total(group: int) -> Array:
        held = range(group * size // WARP, -(-(group + 1) * size // WARP))
        return rank(_best_two([jnp.where(group_of[i] == group, ranks[i], ABSENT) for i in held]))

    totals = [total(group) for group in range(groups)]
    own = fold([jnp.where(lane == group, each, 0) for group, each in enumerate(totals)])
    ahead = [(each > own) | ((each == own) & (lane > group)) for group, each in enumerate(totals)]
    place = fold([jnp.int32(each) for each in ahead])
    each = zip(thread.split(merits), group_of, strict=True)
    return thread.join([jnp.where(from_lane(place, at) < kept, x, -jnp.inf) for x, at in each])


@partial(jax.jit, static_argnames=("scale", "sigmoid", "groups"))
def route(
    logits: Array,
    tokens: Array,
    routing: Routing,
    layer: Index,
    *,
    scale: float,
    sigmoid: bool = False,
    groups: tuple[int, int] = (1, 1),
) -> tuple[Array, Array]:
    if groups[0] > WARP:
        raise ValueError(f"The router's kernel takes up to {WARP} groups, not {groups[0]}.")
    scores = _sigmoid if sigmoid else _root_softplus
    (count, experts), k = logits.shape, routing.tables.shape[-1]

    def kernel(
        block: Array, logits: Ref, tokens: Ref, routing: Ref, layer: Ref, chosen: Ref, shares: Ref
    ) -> None:
        index, lane = thread.divide(block * GROUP + thread.index(), WARP)
        row, layer = jnp.minimum(index, count - 1), thread.read(layer, 0)
        token, table = thread.read(tokens, row), thread.read(routing.table_of_layer, layer)
        mine = [start + lane for start in range(0, experts, WARP)]
        affinity, bias = (
            thread.join([thread.read(ref, at, e, when=e < experts) for e in mine])
            for ref, at in ((logits, row), (routing.bias, layer))
        )
        hashed = (table >= 0) & (token >= 0) & (lane < k)
        choice = thread.read(routing.tables, table, token, lane, when=hashed)

        ids = thread.join(mine)
        present, merits = ids < experts, scores(affinity) + bias
        if groups[1] < groups[0]:
            merits = _within_best_groups(merits, lane, experts // groups[0], *groups)
        ranks = jnp.where(present, rank(merits), ABSENT)
        for draw in range(k):
            top = across_warp(fold(ranks, jnp.maximum), "max")
            best = across_warp(fold(jnp.where(ranks == top, ids, experts), jnp.minimum), "min")
            ranks = jnp.where(ids == best, ABSENT, ranks)
            choice = jnp.where((table < 0) & (lane == draw), best, choice)

        score = jnp.where(lane < k, scores(thread.read(logits, row, choice)), 0)
        share = score / (across_lanes(score, WARP) + 1e-20) * scale
        wanted = (index < count) & (lane < k)
        thread.store(chosen, row, lane, value=jnp.where(token < 0, -1, choice), when=wanted)
        thread.store(shares, row, lane, value=jnp.where(token < 0, 0, share), when=wanted)

    grid = (-(-count * WARP // GROUP),)
    out = [like((count, k), jnp.int32), like((count, k), jnp.float32)]
    return launch("route", kernel, logits, tokens, routing, scalar(layer), grid=grid, out=out)
