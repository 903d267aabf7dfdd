"""Which queries and keys a block of the index kernel takes. No score depends on it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.hopper import thread
from pallas_kernels.hopper.collectives import across_warp, fold, from_lane, warp_prefix
from pallas_kernels.hopper.thread import WARP, Ref, Scalar, divide_up

SCORES_PER_TOKEN = 64  # of the step. A run gets another block for each so many scores


class Share(NamedTuple):
    """One of several equal parts of the keys that a run of one request's queries sees."""

    first: Array  # token of the run
    run: Scalar  # its length
    slot: Array
    visible: Array  # its largest count
    number: Array  # a block has no work unless this is below `among`
    among: Array


def by_count(block: Array, blocks: int, slots: Ref, counts: Ref, turn: int) -> Share:
    """Deals `blocks` out among fewer queries, by how many turns of keys each has."""
    tokens, lane = counts.shape[0], thread.index() & (WARP - 1)
    each = -(-tokens // WARP)
    own = [lane * each + i for i in range(each)]
    slot, count = ([thread.read(ref, t, when=t < tokens) for t in own] for ref in (slots, counts))
    turns = [divide_up(keys, turn) for keys in count]
    # Rounding up costs each query that has keys less than a block.
    spare = across_warp(fold([jnp.minimum(n, 1) for n in turns]), "add")
    quota = jnp.maximum(divide_up(across_warp(fold(turns), "add"), blocks - spare), 1)
    dealt = [divide_up(n, quota) for n in turns]
    number = block - warp_prefix(fold(dealt)) + fold(dealt)
    # The block goes to the last query whose first block is not after it.
    owner = across_warp(jnp.where(number >= 0, lane, 0), "max")
    last = [own[0], slot[0], count[0], number, dealt[0]]
    for i in range(1, each):
        number -= dealt[i - 1]
        later = own[i], slot[i], count[i], number, dealt[i]
        last = [jnp.where(number >= 0, *pair) for pair in zip(later, last, strict=True)]
    first, *rest = (from_lane(x, owner) for x in last)
    return Share(first, 1, *rest)


def by_run(token: Array, copy: Array, copies: int, slots: Ref, counts: Ref, longest: int) -> Share:
    """Each token has `copies` blocks, and those of a run's tokens share out its keys.

    Runs end at multiples of `longest`, and where the request changes.
    """
    tokens, lane = slots.shape[0], thread.index() & (WARP - 1)
    own = thread.divide(token, longest)[1]
    other = token - own + lane
    near = (lane < longest) & (other < tokens)
    slot, count = (thread.read(ref, other, when=near) for ref in (slots, counts))
    own_slot = from_lane(slot, own)
    apart = ~near | (slot != own_slot)
    start = across_warp(jnp.where(apart & (lane < own), lane + 1, 0), "max")
    end = across_warp(jnp.where(apart & (lane > own), lane, WARP), "min")
    visible = across_warp(jnp.where((lane >= start) & (lane < end), count, 0), "max")
    # Every block that takes part converts all the run's queries. The more tokens there are to
    # fill the GPU, the fewer blocks need to.
    run = end - start
    among = jnp.minimum(run * copies, divide_up(run * visible, SCORES_PER_TOKEN * tokens))
    return Share(token - own + start, run, own_slot, visible, copy * run + own - start, among)
