"""Assigns queries and keys to the blocks of the index kernel. No score depends on the choice."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.hopper import thread
from pallas_kernels.hopper.collectives import across_warp, fold, from_lane, warp_prefix
from pallas_kernels.hopper.thread import WARP, Ref, Scalar, divide_up

# A run gets one block for every `SCORES_PER_TOKEN` * (the step's tokens) scores.
SCORES_PER_TOKEN = 64


class Share(NamedTuple):
    """Describes one of several equal parts of the keys that a run of queries sees."""

    first: Array  # the run's first token. A run lies within one sequence
    run: Scalar  # the run's length
    slot: Array
    visible: Array  # the most keys that any of its queries sees
    number: Array  # which part this is. The block has no work unless it is below `among`
    among: Array  # how many parts there are


def by_count(block: Array, blocks: int, slots: Ref, counts: Ref, stage_keys: int) -> Share:
    """Returns this block's share, when `blocks` are divided among fewer queries by key count.

    `stage_keys` is the number of keys in one iteration.
    """
    tokens, lane = counts.shape[0], thread.index() & (WARP - 1)
    per_lane = -(-tokens // WARP)
    lane_tokens = [lane * per_lane + i for i in range(per_lane)]
    slot = [thread.read(slots, t, when=t < tokens) for t in lane_tokens]
    count = [thread.read(counts, t, when=t < tokens) for t in lane_tokens]
    iterations = [divide_up(keys, stage_keys) for keys in count]
    # Rounding up costs each query that has keys less than a block.
    spare = across_warp(fold([jnp.minimum(n, 1) for n in iterations]), "add")
    quota = jnp.maximum(divide_up(across_warp(fold(iterations), "add"), blocks - spare), 1)
    allotted = [divide_up(n, quota) for n in iterations]
    number = block - warp_prefix(fold(allotted)) + fold(allotted)
    # The block goes to the last query whose first block is not after it.
    owner = across_warp(jnp.where(number >= 0, lane, 0), "max")
    last = [lane_tokens[0], slot[0], count[0], number, allotted[0]]
    for i in range(1, per_lane):
        number -= allotted[i - 1]
        later = lane_tokens[i], slot[i], count[i], number, allotted[i]
        last = [jnp.where(number >= 0, *pair) for pair in zip(later, last, strict=True)]
    first, *rest = (from_lane(x, owner) for x in last)
    return Share(first, 1, *rest)


def by_run(token: Array, copy: Array, copies: int, slots: Ref, counts: Ref, longest: int) -> Share:
    """Returns this block's share, when the blocks of a run's tokens divide the run's keys.

    Each token has `copies` blocks. Runs end at multiples of `longest`, and where the sequence
    changes.
    """
    tokens, lane = slots.shape[0], thread.index() & (WARP - 1)
    offset = thread.divide(token, longest)[1]
    other = token - offset + lane
    near = (lane < longest) & (other < tokens)
    slot, count = (thread.read(ref, other, when=near) for ref in (slots, counts))
    run_slot = from_lane(slot, offset)
    apart = ~near | (slot != run_slot)
    start = across_warp(jnp.where(apart & (lane < offset), lane + 1, 0), "max")
    end = across_warp(jnp.where(apart & (lane > offset), lane, WARP), "min")
    visible = across_warp(jnp.where((lane >= start) & (lane < end), count, 0), "max")
    # Every block that takes part converts all the run's queries. The more tokens there are to
    # fill the GPU, the fewer blocks need to.
    run = end - start
    parts = jnp.minimum(run * copies, divide_up(run * visible, SCORES_PER_TOKEN * tokens))
    return Share(token - offset + start, run, run_slot, visible, copy * run + offset - start, parts)
