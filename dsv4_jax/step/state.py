"""Defines the state that stays on a device between steps. Shapes are per device."""

import functools
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from dsv4_jax.cache.pages import Lifetime
from dsv4_jax.cache.pools import PageTables, Pools, pool_shapes
from dsv4_jax.model.model import Model
from dsv4_jax.sampling.controls import CONTROL_WORDS, Controls, TokenRules, unpack_controls
from dsv4_jax.sampling.masks import mask_words
from dsv4_jax.sampling.sampler import sample
from dsv4_jax.scheduler.capacity import Capacity
from dsv4_jax.step.plan import UNUSED
from pallas_kernels.cutoff.reference import NO_GOAL
from pallas_kernels.expert_bank.reference import ExpertBank


class State(struct.PyTreeNode):
    """Holds the KV cache and each slot's state, and is donated to every step.

    Admitting a sequence sets all that its slot will read, so the initial values do not matter.
    """

    pools: Pools
    tables: PageTables
    lengths: Array  # [slots] int32
    limits: Array  # [slots] int32: no position from here on is computed
    last_tokens: Array  # [slots, 1 + drafts] int32: the newest token, then the drafts after it
    controls: Array  # [slots, CONTROL_WORDS] int32
    rules: TokenRules  # [slots, V] each, but with a mask to follow each of `last_tokens`
    # Offloaded experts. Unlike the rest, these are weights, which a blank state cannot replace.
    bank: ExpertBank | None = None

    def target(self, slot: Array) -> Array:
        """Returns `slot` as a scatter index, with UNUSED moved out of range so that it is dropped.

        As -1 it would wrap round to the last slot, even in drop mode.
        """
        return jnp.where(slot == UNUSED, len(self.lengths), slot)

    def rules_of(self, slot: Array, depth: Array | None, tokens: Array, change: int) -> TokenRules:
        """Returns the rules of `slot` [R], with `change` added to the counts of `tokens` [R, n].

        The mask is the one that follows `depth` [R] drafts. With None, it allows every token.
        """
        rules = jax.tree.map(lambda by_slot: by_slot[slot], self.rules)
        masks = self.rules.mask
        mask = ~jnp.zeros_like(rules.mask[:, 0]) if depth is None else masks[slot, depth]
        return count_tokens(rules._replace(mask=mask), tokens, change)

    def sample(
        self,
        model: Model,
        logits: Array,
        slot: Array,
        position: Array,
        uncounted: Array,
        depth: Array | None = None,  # as in `rules_of`
    ) -> Array:
        """Samples at `position` [R], as if the output so far ended in `uncounted` [R, drafts]."""
        controls, idle = unpack_controls(self.controls[slot]), slot == UNUSED
        # A search for a cutoff takes as long for one row as for all, so padding asks for none.
        top_k = jnp.where(idle, NO_GOAL, controls.top_k)
        controls = controls._replace(top_k=top_k, top_p=jnp.where(idle, 1, controls.top_p))

        def draw(controls: Controls) -> Array:
            rules = self.rules_of(slot, depth, uncounted, 1)
            return sample(model.ops, logits, controls, rules, position)

        if not model.backend.branches:
            return draw(controls)
        # Told that every row is greedy, the compiler leaves out the noise and the cutoffs.
        greedy = controls._replace(greedy=cast(Array, np.ones(len(slot), bool)))
        is_greedy = (controls.greedy | idle).all()
        return lax.cond(is_greedy, lambda: draw(greedy), lambda: draw(controls))


def count_tokens(rules: TokenRules, tokens: Array, change: int) -> TokenRules:
    """Adds `change` to the output counts of `tokens` [R, n], ignoring negative tokens."""
    rows, vocab_size = rules.output_counts.shape
    indices = jnp.arange(rows)[:, None], jnp.where(tokens < 0, vocab_size, tokens)
    return rules._replace(output_counts=rules.output_counts.at[indices].add(change, mode="drop"))


def blank_state(model: Model, *, capacity: Capacity) -> State:
    """Returns one device's state, zeroed and with no expert bank."""
    slots, shards = capacity.slots, capacity.shards
    units = {
        Lifetime.ENTRIES: capacity.rounds * shards,
        Lifetime.WINDOW: capacity.window_pages,
        Lifetime.SLOT: slots,
    }
    shapes = pool_shapes(model.pools, units, shards)
    table = jnp.zeros((slots, capacity.table_width), jnp.int32)
    by_token = functools.partial(jnp.zeros, (slots, model.config.vocab_size))
    rule_dtypes = jnp.float32, jnp.bool, jnp.bool, jnp.int32
    masks = slots, 1 + model.config.drafts, mask_words(model.config.vocab_size)
    return State(
        pools={name: jnp.zeros(pool.shape, pool.dtype) for name, pool in shapes.items()},
        tables=PageTables(entries=table, window=table),
        lengths=jnp.zeros(slots, jnp.int32),
        limits=jnp.zeros(slots, jnp.int32),
        last_tokens=jnp.zeros((slots, 1 + model.config.drafts), jnp.int32),
        controls=jnp.zeros((slots, CONTROL_WORDS), jnp.int32),
        rules=TokenRules._make([*map(by_token, rule_dtypes), jnp.zeros(masks, jnp.uint32)]),
    )
