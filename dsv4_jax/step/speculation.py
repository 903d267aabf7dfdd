"""Judging drafts, and making the next ones, inside the step.

A draft's row is sampled as a decode would be, with the drafts before it as its history. The draft
after it stands only if it equals that sample, so the output cannot depend on the drafts.
"""

import jax.numpy as jnp
from jax import Array

from dsv4_jax.model.drafters import Cursor, DraftInputs, drafter_of
from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Params
from dsv4_jax.scheduler.sequence import NOTHING
from dsv4_jax.step.plan import UNUSED
from dsv4_jax.step.state import State


def accept(samples: Array, drafts: Array) -> Array:
    """Of `samples` [slots, 1 + drafts], those after true drafts alone; NOTHING for the rest."""
    stands = jnp.cumsum(samples[:, :-1] != drafts, axis=1) == 0
    return samples.at[:, 1:].set(jnp.where(stands, samples[:, 1:], NOTHING))


def draft(model: Model, params: Params, state: State, inputs: DraftInputs, slot: Array) -> State:
    """New drafts for each of `slot` [C] that is not UNUSED."""
    assert model.config.draft
    drafter = drafter_of(model.config.draft)
    pools = drafter.observe(model, params, state.pools, state.tables, inputs)
    own = jnp.maximum(slot, 0)
    limit = jnp.where(slot == UNUSED, 0, state.limits[own])
    cursor = Cursor(own, state.lengths[own], limit, state.last_tokens[own, 0])

    def choose(logits: Array, earlier: Array, i: Array) -> Array:
        """With the target's own rules and noise, so that near distributions draw the same token."""
        drawn = state.sample(model.ops, logits, own, cursor.length + i + 1, earlier)
        return jnp.maximum(drawn, 0)

    proposal, pools = drafter.propose(model, params, pools, state.tables, cursor, choose)
    last_tokens = state.last_tokens.at[state.target(slot), 1:].set(proposal.tokens, mode="drop")
    return state.replace(pools=pools, last_tokens=last_tokens)
