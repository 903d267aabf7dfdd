"""Routes tokens to experts. A warp takes a token, and finds its top-k by k rounds of argmax."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.formats.weights import Index
from pallas_kernels.hopper import thread
from pallas_kernels.hopper.collectives import across_lanes, across_warp, fold, from_lane
from pallas_kernels.hopper.launch import launch, like, scalar
from pallas_kernels.hopper.thread import GROUP, WARP, Ref, Vector
from pallas_kernels.ops import supports
from pallas_kernels.router.reference import Routing, Scoring
from pallas_kernels.top_k.reference import ABSENT, rank

BY_LANE = range(WARP + 1)  # a lane takes each of a token's experts, and each group


def _root_softplus(logit: Array) -> Array:
    """Returns sqrt(softplus(logit)). Mosaic lacks `log1p`, so a quotient corrects log(1 + x)."""
    small = jnp.exp(-jnp.abs(logit))
    near_one = 1 + small
    log1p = jnp.where(near_one == 1, small, jnp.log(near_one) * small / (near_one - 1))
    return jnp.sqrt(jnp.maximum(logit, 0) + log1p)


def _sigmoid(logit: Array) -> Array:
    return 1 / (1 + jnp.exp(-logit))


def _softmax(logits: Vector, present: Vector) -> Callable[[Array], Array]:
    """Returns the function from a logit to its share among the logits that this warp holds."""
    logits = jnp.where(present, logits, -jnp.inf)
    peak = across_lanes(fold(logits, jnp.maximum), WARP, jnp.maximum)
    total = across_lanes(fold(jnp.exp(logits - peak)), WARP)
    return lambda logit: jnp.exp(logit - peak) / total


def _best_two(ranks: list[Array]) -> Array:
    """Sums the warp's two best scores, given as ranks. A lone score is returned as it is."""
    top = across_warp(fold(ranks, jnp.maximum), "max")
    ties = across_warp(fold([jnp.int32(r == top) for r in ranks]), "add")
    below = [jnp.where(r == top, ABSENT, r) for r in ranks]
    second = jnp.where(ties > 1, top, across_warp(fold(below, jnp.maximum), "max"))

    def score(rank: Array) -> Array:
        size = lax.bitcast_convert_type(jnp.maximum(rank, -rank), jnp.float32)
        return jnp.where(rank < 0, -size, size)

    return score(top) + score(jnp.where(second == ABSENT, 0, second))


def _within_best_groups(
    biased: Vector, lane: Array, size: int, groups: int, top_groups: int, by_best_one: bool
) -> Vector:
    """Sets the scores outside the `top_groups` best groups of experts to -inf.

    A lane holds every 32nd expert, and lane g also finds the position of group g among the groups.
    """
    ranks = thread.split(rank(biased))
    group_of = [thread.divide(i * WARP + lane, size)[0] for i in range(len(ranks))]

    def total(group: int) -> Array:
        regs = range(group * size // WARP, -(-(group + 1) * size // WARP))
        members = [jnp.where(group_of[i] == group, ranks[i], ABSENT) for i in regs]
        if by_best_one:
            return across_warp(fold(members, jnp.maximum), "max")
        return rank(_best_two(members))

    totals = [total(group) for group in range(groups)]
    lane_total = fold([jnp.where(lane == group, t, 0) for group, t in enumerate(totals)])
    others = enumerate(totals)
    ahead = [(t > lane_total) | ((t == lane_total) & (lane > group)) for group, t in others]
    position = fold([jnp.int32(t) for t in ahead])
    pairs = zip(thread.split(biased), group_of, strict=True)
    kept = [jnp.where(from_lane(position, g) < top_groups, x, -jnp.inf) for x, g in pairs]
    return thread.join(kept)


@supports(expert_count=range(1024 + 1), expert_top_k=BY_LANE, expert_group_count=BY_LANE)
@jax.jit(static_argnames=("scale", "scoring", "normalize", "groups"))
def route(
    logits: Array,
    tokens: Array,
    routing: Routing,
    layer: Index,
    *,
    scale: float,
    scoring: Scoring = "sqrtsoftplus",
    normalize: bool = True,
    groups: tuple[int, int] = (1, 1),
) -> tuple[Array, Array]:
    """Returns each token's top-k experts [T, k], -1 for padding, and their routing weights."""
    if groups[0] > WARP:
        raise ValueError(f"The router's kernel takes up to {WARP} groups, not {groups[0]}.")
    is_softmax, alone = scoring == "softmax", _sigmoid if scoring == "sigmoid" else _root_softplus
    (count, experts), k = logits.shape, routing.tables.shape[-1]

    def kernel(block: Array, *refs: Ref) -> None:
        logits, tokens, routing, layer, chosen, weights = refs
        index, lane = thread.divide(block * GROUP + thread.index(), WARP)
        row, layer = jnp.minimum(index, count - 1), thread.read(layer, 0)
        token, table = thread.read(tokens, row), thread.read(routing.table_of_layer, layer)
        lane_experts = [start + lane for start in range(0, experts, WARP)]
        affinity, bias = (
            thread.join([thread.read(ref, i, e, when=e < experts) for e in lane_experts])
            for ref, i in ((logits, row), (routing.bias, layer))
        )
        hashed = (table >= 0) & (token >= 0) & (lane < k)
        expert = thread.read(routing.tables, table, token, lane, when=hashed)

        ids = thread.join(lane_experts)
        present = ids < experts
        scores = _softmax(affinity, present) if is_softmax else alone
        biased = scores(affinity) + bias
        if groups[1] < groups[0]:
            biased = _within_best_groups(biased, lane, experts // groups[0], *groups, is_softmax)
        ranks = jnp.where(present, rank(biased), ABSENT)
        for draw in range(k):
            top = across_warp(fold(ranks, jnp.maximum), "max")
            best = across_warp(fold(jnp.where(ranks == top, ids, experts), jnp.minimum), "min")
            ranks = jnp.where(ids == best, ABSENT, ranks)
            expert = jnp.where((table < 0) & (lane == draw), best, expert)

        score = jnp.where(lane < k, scores(thread.read(logits, row, expert)), 0)
        weight = (score / (across_lanes(score, WARP) + 1e-20) if normalize else score) * scale
        in_bounds = (index < count) & (lane < k)
        thread.store(chosen, row, lane, value=jnp.where(token < 0, -1, expert), when=in_bounds)
        thread.store(weights, row, lane, value=jnp.where(token < 0, 0, weight), when=in_bounds)

    grid = (-(-count * WARP // GROUP),)
    out = [like((count, k), jnp.int32), like((count, k), jnp.float32)]
    return launch("route", kernel, logits, tokens, routing, scalar(layer), grid=grid, out=out)
