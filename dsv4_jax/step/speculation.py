"""Verifies drafts, and proposes the next ones, inside the step.

A draft's row is sampled as a decode would be, with the drafts before it as its history. The next
draft is accepted only if it equals that sample, so the output cannot depend on the drafts.
"""

import jax.numpy as jnp
from jax import Array

from dsv4_jax.model.drafters import drafter_of
from dsv4_jax.model.drafters.blocks import Cursor, DraftInputs
from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Params
from dsv4_jax.scheduler.sequence import NO_TOKEN
from dsv4_jax.step.plan import UNUSED
from dsv4_jax.step.state import State


def accept(samples: Array, drafts: Array) -> Array:
    """Returns `samples` [slots, 1 + drafts], with NO_TOKEN for those that follow a wrong draft."""
    accepted = jnp.cumsum(samples[:, :-1] != drafts, axis=1) == 0
    return samples.at[:, 1:].set(jnp.where(accepted, samples[:, 1:], NO_TOKEN))


def draft(model: Model, params: Params, state: State, inputs: DraftInputs, slot: Array) -> State:
    """Proposes new drafts for each slot in `slot` [C] that is not UNUSED, and stores them."""
    assert model.config.draft
    drafter = drafter_of(model.config.draft)
    pools = drafter.observe(model, params, state.pools, state.tables, inputs)
    safe_slot = jnp.maximum(slot, 0)
    limit = jnp.where(slot == UNUSED, 0, state.limits[safe_slot])
    cursor = Cursor(safe_slot, state.lengths[safe_slot], limit, state.last_tokens[safe_slot, 0])

    def choose(logits: Array, earlier: Array, i: Array) -> Array:
        """Samples with the target's rules and noise, so that similar distributions agree."""
        drawn = state.sample(model, logits, safe_slot, cursor.length + i + 1, earlier)
        return jnp.maximum(drawn, 0)

    proposal, pools = drafter.propose(model, params, pools, state.tables, cursor, choose)
    last_tokens = state.last_tokens.at[state.target(slot), 1:].set(proposal.tokens, mode="drop")
    return state.replace(pools=pools, last_tokens=last_tokens)
