"""Proposes drafts, in a program that runs before the step, and accepts them in the step.

A draft's row is sampled as a decode would be, with the drafts before it as its history. The next
draft is accepted only if it equals that sample, so the output cannot depend on the drafts.
"""

import jax
import jax.numpy as jnp
from jax import Array

from dsv4_jax.model.drafters import drafter_of
from dsv4_jax.model.drafters.blocks import NO_DRAFT, Cursor
from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Params
from dsv4_jax.parallel.collectives import gather
from dsv4_jax.parallel.layout import DATA
from dsv4_jax.scheduler.sequence import NO_TOKEN
from dsv4_jax.step.plan import UNUSED, DraftPlan
from dsv4_jax.step.state import State


def accept(samples: Array, drafts: Array) -> Array:
    """Returns `samples` [slots, 1 + drafts], with NO_TOKEN for those that follow a wrong draft."""
    accepted = jnp.cumsum(samples[:, :-1] != drafts, axis=1) == 0
    return samples.at[:, 1:].set(jnp.where(accepted, samples[:, 1:], NO_TOKEN))


def propose(model: Model, params: Params, state: State, plan: DraftPlan) -> tuple[State, Array]:
    """Stores new drafts for the plan's slots. Returns all slots', as [replicas * slots, drafts]."""
    assert model.config.draft
    drafter, slot = drafter_of(model.config.draft), plan.slots
    safe_slot = jnp.maximum(slot, 0)
    limit = jnp.where(slot == UNUSED, 0, state.limits[safe_slot])
    cursor = Cursor(safe_slot, state.lengths[safe_slot], limit, state.last_tokens[safe_slot, 0])

    def choose(logits: Array, earlier: Array, i: Array) -> Array:
        """Samples with the target's rules and noise, so that similar distributions agree.

        No mask applies: the host makes those from the drafts.
        """
        drawn = state.sample(model, logits, safe_slot, cursor.length + i + 1, earlier)
        return jnp.maximum(drawn, 0)

    proposal, pools = drafter.propose(model, params, state.pools, state.tables, cursor, choose)
    drafts = proposal.tokens
    if proposal.confidences is not None:
        # A draft counts only if all before it are accepted too.
        chance = jnp.cumprod(jax.nn.sigmoid(proposal.confidences), axis=1)
        drafts = jnp.where(chance < plan.least_chance, NO_DRAFT, drafts)
    last_tokens = state.last_tokens.at[state.target(slot), 1:].set(drafts, mode="drop")
    state = state.replace(pools=pools, last_tokens=last_tokens)
    return state, gather(last_tokens[:, 1:], model.layout.split(DATA))
