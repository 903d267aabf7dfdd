"""What a device does in a step, and to score its rows. Shapes are one device's own."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dsv4_jax.cache.pools import PageTables
from dsv4_jax.model import layers
from dsv4_jax.model.drafters import DraftInputs
from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Params
from dsv4_jax.model.step import Choices, Forward, Rows, forward
from dsv4_jax.parallel.collectives import gather, has_rank
from dsv4_jax.parallel.layout import AXES, CONTEXT, DATA
from dsv4_jax.sampling.controls import TokenRules, unpack_controls
from dsv4_jax.sampling.logprobs import Ranking, log_softmax, rank_tokens
from dsv4_jax.sampling.sampler import FAILED, processed_logits
from dsv4_jax.scheduler.sequence import LAST_SAMPLED, NOTHING
from dsv4_jax.step import speculation
from dsv4_jax.step.plan import UNUSED, Plan, Plans, unpack_plan
from dsv4_jax.step.state import State, count_tokens
from pallas_kernels.expert_bank.reference import ExpertBank


class StepResult(NamedTuple):
    tokens: Array  # [replicas * slots, 1 + drafts] int32: the new ones or FAILED, then NOTHING
    streams: Array  # [T, n, D]: for scoring
    drafts: Array | None  # [replicas * slots, drafts], if the host must find their Engram rows
    expert_counts: Array | None = None  # [1, 2] int32: the bank's hits and misses, on all devices


def step(
    model: Model,
    params: Params,
    state: State,
    plans: Plans,
    *,
    bucket: int,
    upper_rows: int | None = None,
) -> tuple[State, StepResult]:
    """Computes the plan's rows, and samples for each chunk that reaches its sequence's end.

    With `upper_rows`, the decoder has room for only that many of the rows.
    """
    return _step(model, params, state, plans, None, bucket, upper_rows)[:2]


def traced_step(
    model: Model,
    params: Params,
    state: State,
    plans: Plans,
    forced: list[Choices],
    *,
    bucket: int,
) -> tuple[State, StepResult, tuple[list[Choices], list[Array]]]:
    """As `step`, but it obeys `forced`, and also returns each layer's choices and streams."""
    state, result, out = _step(model, params, state, plans, forced, bucket, None)
    return state, result, from_replicas(model, (out.choices, out.hidden_states))


def _step(
    model: Model,
    params: Params,
    state: State,
    plans: Plans,
    forced: list[Choices] | None,
    bucket: int,
    upper_rows: int | None,
) -> tuple[State, StepResult, Forward]:
    state, plan, rows = open_step(model, state, plans, bucket)
    out = forward(model, params, state.pools, state.tables, rows, forced, upper_rows, state.bank)
    bank, counts = take_expert_counts(model, out.bank) if out.bank else (None, None)
    state = state.replace(pools=out.pools, bank=bank)
    state, result = close_step(model, params, state, plan, rows, out.streams, out.taps)
    return state, result._replace(expert_counts=counts), out


def take_expert_counts(model: Model, bank: ExpertBank) -> tuple[ExpertBank, Array]:
    """Returns the hits and misses [1, 2] of all devices' banks, and clears this one's."""
    counts = gather(bank.counts, model.layout.split(*AXES)).sum(0, keepdims=True)
    return bank.replace(counts=jnp.zeros_like(bank.counts)), counts


def open_step(model: Model, state: State, plans: Plans, bucket: int) -> tuple[State, Plan, Rows]:
    """Makes the plan's changes to the slots, and fills in what only the device knows of a row."""
    plan = unpack_plan(plans.packed, bucket, len(state.lengths), model.config.drafts)
    state = _apply_changes(model, state, plan)
    slot, offset, token, floor = plan.rows.T
    depth, position = _depth(token), state.lengths[slot] + offset
    token = jnp.where(token <= LAST_SAMPLED, state.last_tokens[slot, depth], token)
    slot = jnp.where(position < state.limits[slot], slot, UNUSED)
    return state, plan, Rows(token, slot, position, floor, plans.engram_rows)


def close_step(
    model: Model,
    params: Params,
    state: State,
    plan: Plan,
    rows: Rows,
    streams: Array,  # these two are those of `Forward`
    taps: Array,
) -> tuple[State, StepResult]:
    """Samples, judges the drafts, moves the slots on, and drafts again."""
    _, _, planned, floor = plan.rows.T
    slot, position, depth = rows.slot, rows.position, _depth(planned)
    with jax.named_scope("sample"):
        row, drafts = plan.sampled_rows, state.last_tokens[:, 1:]
        own = jnp.where(row == UNUSED, UNUSED, slot[row])
        history = jnp.where(jnp.arange(drafts.shape[1]) < depth[row, None], drafts[own], NOTHING)
        logits = layers.logits(model, params, streams[row])
        drawn = state.sample(model.ops, logits, own, position[row] + 1, history)
    samples = jnp.full_like(state.last_tokens, NOTHING)
    samples = samples.at[state.target(own), depth[row]].set(drawn, mode="drop")
    # A prompt row samples nothing, but a NaN there has gone into the pools all the same.
    spoiled = jnp.where(jnp.isfinite(streams).all((1, 2)), UNUSED, slot)
    samples = samples.at[state.target(spoiled), depth].set(FAILED, mode="drop")
    tokens = speculation.accept(samples, drafts)

    kept = (slot != UNUSED) & ((depth == 0) | (tokens[slot, depth] != NOTHING))
    state = _advance(state, jnp.where(kept, slot, UNUSED), tokens)
    if model.config.draft:
        with jax.named_scope("draft"):
            place = jnp.maximum(slot, 0), jnp.where(kept & (position >= floor), position, -1)
            seen = DraftInputs(rows.token, *place, streams, taps)
            state = speculation.draft(model, params, state, seen, plan.drafting)
    told = state.last_tokens[:, 1:] if model.config.engram and model.config.draft else None
    tokens, told = from_replicas(model, (tokens, told))
    return state, StepResult(tokens, streams, told)


def from_replicas(model: Model, arrays: Any) -> Any:
    return gather(arrays, model.layout.split(DATA))


def _depth(planned_token: Array) -> Array:
    """The number of drafts up to a row: 0 for any row that is not a draft."""
    return jnp.maximum(LAST_SAMPLED - planned_token, 0)


def _apply_changes(model: Model, state: State, plan: Plan) -> State:
    admitted, shards = state.target(plan.admissions[:, 0]), model.layout.context
    slot, place, entries, window = plan.new_pages.T
    here = has_rank(place % shards, model.layout.split(CONTEXT))
    own = state.tables.entries.at[state.target(jnp.where(here, slot, UNUSED)), place // shards]
    return state.replace(
        lengths=state.lengths.at[admitted].set(plan.admissions[:, 1], mode="drop"),
        limits=state.limits.at[admitted].set(plan.admissions[:, 2], mode="drop"),
        last_tokens=state.last_tokens.at[admitted].set(0, mode="drop"),
        controls=state.controls.at[admitted].set(plan.admissions[:, 3:], mode="drop"),
        tables=PageTables(
            entries=own.set(entries // shards, mode="drop"),
            window=state.tables.window.at[state.target(slot), place].set(window, mode="drop"),
        ),
    )


def _advance(state: State, slot: Array, tokens: Array) -> State:
    """Past the rows of `slot` [T], and the new `tokens` [slots, 1 + drafts]."""
    newest = state.last_tokens[:, 0]
    for column in tokens.T:
        newest = jnp.where(column == NOTHING, newest, column)
    return state.replace(
        lengths=state.lengths.at[state.target(slot)].add(1, mode="drop"),
        last_tokens=state.last_tokens.at[:, 0].set(newest),
        rules=count_tokens(state.rules, tokens, 1),
    )


def set_rules(
    model: Model, rules: TokenRules, replica: Array, slot: Array, own: TokenRules
) -> TokenRules:
    """Only a request that has rules pays for sending them: they are as wide as the vocabulary."""
    slot = jnp.where(has_rank(replica, model.layout.split(DATA)), slot, len(rules.output_counts))
    return jax.tree.map(lambda by_slot, row: by_slot.at[slot].set(row, mode="drop"), rules, own)


def set_masks(model: Model, masks: Array, places: Array, new: Array) -> Array:
    """Puts `new` [R, words] among the slots' `masks`, at `places` [R, 2]: replica, slot."""
    replica, slot = places.T
    slot = jnp.where(has_rank(replica, model.layout.split(DATA)), slot, len(masks))
    return masks.at[slot].set(new, mode="drop")


def take_tile(model: Model, result: StepResult, picks: Array) -> tuple[Array, Array]:
    """The streams and next tokens of `picks` [R, 3]: row, slot, token as in a plan.

    Apart from `score`, so that only this gather is compiled for each bucket.
    """
    row, slot, token = picks.T
    sampled = result.tokens[slot, _depth(token)]
    return result.streams[row], jnp.where(token <= LAST_SAMPLED, sampled, token)


def score(model: Model, params: Params, streams: Array, tokens: Array) -> tuple[Ranking, Array]:
    """How `tokens` [R] rank after `streams` [R, n, D], and all the log-probabilities [R, V]."""
    logprobs = log_softmax(layers.logits(model, params, streams))
    return from_replicas(model, rank_tokens(logprobs, tokens)), logprobs


def score_processed(
    model: Model,
    params: Params,
    state: State,
    streams: Array,
    tokens: Array,
    new_tokens: Array,  # the step's, by slot
    picks: Array,
) -> tuple[Ranking, Array]:
    """As `score`, in the distributions from which the last step drew `tokens`."""
    _, slot, token = picks.T
    # The step has counted each of them, and those that it accepted after them.
    since = jnp.arange(new_tokens.shape[1]) >= _depth(token)[:, None]
    counted = jnp.where(since, new_tokens[slot], NOTHING)
    logits = processed_logits(
        model.ops,
        layers.logits(model, params, streams),
        unpack_controls(state.controls[slot]),
        state.rules_of(slot, counted, -1),
        state.lengths[slot] + 1 - (counted != NOTHING).sum(1),
    )
    logprobs = log_softmax(logits)
    return from_replicas(model, rank_tokens(logprobs, tokens)), logprobs
