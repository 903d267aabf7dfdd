"""Defines the step, and the programs that finish and score its rows. Shapes are per device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dsv4_jax.cache.pools import PageTables
from dsv4_jax.model import embedding
from dsv4_jax.model.drafters import drafter_of
from dsv4_jax.model.drafters.blocks import NO_DRAFT, DraftInputs
from dsv4_jax.model.layer import Choices, Rows
from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Params
from dsv4_jax.model.step import Forward, forward
from dsv4_jax.parallel.collectives import all_rows, gather, has_rank
from dsv4_jax.parallel.layout import AXES, CONTEXT, DATA
from dsv4_jax.sampling.controls import TokenRules, unpack_controls
from dsv4_jax.sampling.logprobs import Ranking, log_softmax, rank_tokens
from dsv4_jax.sampling.sampler import FAILED, processed_logits
from dsv4_jax.scheduler.sequence import LAST_SAMPLED, NO_TOKEN
from dsv4_jax.step import speculation
from dsv4_jax.step.plan import UNUSED, HeldInputs, Plan, StepInputs, unpack_plan
from dsv4_jax.step.state import State, count_tokens
from pallas_kernels.engram.gpu_late import with_late_rows
from pallas_kernels.expert_bank.reference import ExpertBank


class StepResult(NamedTuple):
    """Holds what a step returns beside the new state."""

    tokens: Array  # [replicas * slots, 1 + drafts] int32: new tokens or FAILED, then NO_TOKEN
    streams: Array  # [T, n, D]: for scoring, and for the held rows
    taps: Array | None  # `Forward.taps` for the held rows, if the draft head reads any
    expert_counts: Array | None = None  # [1, 2] int32: the bank's hits and misses, on all devices
    layers: tuple[list[Choices], list[Array]] | None = None  # choices and streams, if traced
    choices: Array | None = None  # [replicas * T, columns] int32: those of `Model.returned`


def step(
    model: Model,
    params: Params,
    state: State,
    inputs: StepInputs,
    *,
    bucket: int,
    upper_rows: int | None = None,
    forward: Callable[..., Forward] = forward,  # the FFN split has its own
) -> tuple[State, StepResult]:
    """Computes the plan's rows, and samples for each chunk that reaches its sequence's end.

    With `upper_rows`, the upper layers have room for only that many of the rows.
    """
    state, plan, rows = _open_step(model, state, inputs, bucket)
    cache = state.pools, state.tables
    out = forward(model, params, *cache, rows, inputs.forced, upper_rows, state.bank)
    bank, counts = _take_expert_counts(model, out.bank) if out.bank else (None, None)
    state = state.replace(pools=out.pools, bank=bank)
    state, tokens = _close_step(model, params, state, plan, rows, out.streams, out.taps)
    traced = out.choices, out.hidden_states
    layers = from_shards(model, traced, bucket=bucket) if inputs.forced else None
    choices = returned_choices(model, out.choices, bucket)
    tokens, taps = from_replicas(model, tokens), out.taps if model.config.tapped else None
    return state, StepResult(tokens, out.streams, taps, counts, layers, choices)


def sample_held(
    model: Model, params: Params, state: State, inputs: HeldInputs, *, bucket: int
) -> tuple[State, Array]:
    """Finishes `bucket` rows that the last step has held, as that step would have with their masks.

    Returns its `StepResult.tokens`, with the new ones added.
    """
    state, plan, rows = _open_step(model, state, StepInputs(inputs.packed), bucket)
    place = state.target(rows.slot), _depth(plan.rows[:, 2])
    masks = state.rules.mask.at[place].set(inputs.masks, mode="drop")
    state = state.replace(rules=state.rules._replace(mask=masks))
    streams, taps = jax.tree.map(lambda x: x[:bucket], (inputs.streams, inputs.taps))
    state, tokens = _close_step(model, params, state, plan, rows, streams, taps)
    return state, from_replicas(model, jnp.where(inputs.tokens == NO_TOKEN, tokens, inputs.tokens))


def returned_choices(model: Model, by_layer: list[Choices], bucket: int) -> Array | None:
    """Joins the choices that every step returns, so that they reach the host in one copy."""
    experts, picks = model.returned.widths(model.config)
    columns: Any = [by_layer[at].experts for at in experts] + [by_layer[at].picks for at in picks]
    return from_shards(model, jnp.concatenate(columns, 1), bucket=bucket) if columns else None


def _take_expert_counts(model: Model, bank: ExpertBank) -> tuple[ExpertBank, Array]:
    """Returns the hits and misses [1, 2] of all devices' banks, and clears this one's."""
    counts = gather(bank.counts, model.layout.split(*AXES)).sum(0, keepdims=True)
    return bank.replace(counts=jnp.zeros_like(bank.counts)), counts


def _open_step(
    model: Model, state: State, inputs: StepInputs, bucket: int
) -> tuple[State, Plan, Rows]:
    """Applies the plan's changes to the slots, and builds the rows that the model takes.

    Only the device knows a row's position, and its token if that was just sampled or drafted.
    """
    plan = unpack_plan(inputs.packed, bucket, len(state.lengths), model.config.drafts)
    state = _apply_changes(state, plan)
    slot, offset, token, floor = plan.rows.T
    depth, position = _depth(token), state.lengths[slot] + offset
    token = jnp.where(token <= LAST_SAMPLED, state.last_tokens[slot, depth], token)
    is_dropped = (depth > 0) & (token == NO_DRAFT)  # as padding, it reads no expert and no entry
    slot = jnp.where((position < state.limits[slot]) & ~is_dropped, slot, UNUSED)
    engram_rows = inputs.engram_rows
    if engram_rows is not None and model.backend.takes_late_rows(model.layout):
        engram_rows = with_late_rows(engram_rows)
    return state, plan, Rows(token, slot, position, floor, engram_rows, inputs.adapter)


def _close_step(
    model: Model,
    params: Params,
    state: State,
    plan: Plan,
    rows: Rows,
    streams: Array,  # `streams` and `taps` are the fields of `Forward`
    taps: Array | None,
) -> tuple[State, Array]:
    """Samples, verifies the drafts and advances the slots. Returns their new tokens.

    Held rows are passed over like padding.
    """
    _, _, planned_token, floor = plan.rows.T
    slot = jnp.where(plan.held == UNUSED, rows.slot, UNUSED)
    position, depth = rows.position, _depth(planned_token)
    with jax.named_scope("sample"):
        row, drafts = plan.sampled_rows, state.last_tokens[:, 1:]
        sampled_slot = jnp.where(row == UNUSED, UNUSED, slot[row])
        is_earlier = jnp.arange(drafts.shape[1]) < depth[row, None]
        history = jnp.where(is_earlier, drafts[sampled_slot], NO_TOKEN)
        logits = embedding.logits(model, params, streams[row])
        drawn = state.sample(model, logits, sampled_slot, position[row] + 1, history, depth[row])
    samples = jnp.full_like(state.last_tokens, NO_TOKEN)
    samples = samples.at[state.target(sampled_slot), depth[row]].set(drawn, mode="drop")
    # A prompt row samples nothing, but a NaN there has gone into the pools all the same.
    spoiled = jnp.where(jnp.isfinite(streams).all((1, 2)), UNUSED, slot)
    samples = samples.at[state.target(spoiled), depth].set(FAILED, mode="drop")
    tokens = speculation.accept(samples, drafts)

    accepted = (slot != UNUSED) & ((depth == 0) | (tokens[slot, depth] != NO_TOKEN))
    state = _advance(state, jnp.where(accepted, slot, UNUSED), tokens)
    if model.config.draft:
        with jax.named_scope("observe"):
            kept_position = jnp.where(accepted & (position >= floor), position, -1)
            kept = DraftInputs(rows.token, jnp.maximum(slot, 0), kept_position, streams, taps)
            observe = drafter_of(model.config.draft).observe
            state = state.replace(pools=observe(model, params, state.pools, state.tables, kept))
    return state, tokens


def from_replicas(model: Model, arrays: Any) -> Any:
    """Gathers `arrays` from all data replicas, joined along their first axis."""
    return gather(arrays, model.layout.split(DATA))


def from_shards(model: Model, arrays: Any, *, bucket: int) -> Any:
    """Gathers every replica's rows of `arrays`, of which each context shard has its own share."""
    return from_replicas(model, all_rows(arrays, model.layout.split(CONTEXT), bucket))


def _depth(planned_token: Array) -> Array:
    """Returns which draft a planned token stands for, counting from 1, or 0 if it is no draft."""
    return jnp.maximum(LAST_SAMPLED - planned_token, 0)


def _apply_changes(state: State, plan: Plan) -> State:
    """Resets the slots of newly admitted sequences, and adds new pages to the page tables."""
    admitted, tables = state.target(plan.admissions[:, 0]), state.tables
    slot, page_index, entries, window = plan.new_pages.T
    place = state.target(slot), page_index
    return state.replace(
        lengths=state.lengths.at[admitted].set(plan.admissions[:, 1], mode="drop"),
        limits=state.limits.at[admitted].set(plan.admissions[:, 2], mode="drop"),
        last_tokens=state.last_tokens.at[admitted].set(0, mode="drop"),
        controls=state.controls.at[admitted].set(plan.admissions[:, 3:], mode="drop"),
        tables=PageTables(
            entries=tables.entries.at[place].set(entries, mode="drop"),
            window=tables.window.at[place].set(window, mode="drop"),
        ),
    )


def _advance(state: State, slot: Array, tokens: Array) -> State:
    """Advances each slot's length, records its newest token and counts its new tokens.

    `slot` [T] names the slot of each accepted row, and `tokens` is [slots, 1 + drafts].
    """
    newest = state.last_tokens[:, 0]
    for column in tokens.T:
        newest = jnp.where(column == NO_TOKEN, newest, column)
    return state.replace(
        lengths=state.lengths.at[state.target(slot)].add(1, mode="drop"),
        last_tokens=state.last_tokens.at[:, 0].set(newest),
        rules=count_tokens(state.rules, tokens, 1),
    )


def set_rules(
    model: Model, rules: TokenRules, replica: Array, slot: Array, slot_rules: TokenRules
) -> TokenRules:
    """Sets one slot's token rules.

    They are as wide as the vocabulary, so they are sent apart from the plan, and only for a request
    that has any.
    """
    slot = jnp.where(has_rank(replica, model.layout.split(DATA)), slot, len(rules.output_counts))
    return jax.tree.map(lambda rule, row: rule.at[slot].set(row, mode="drop"), rules, slot_rules)


def take_tile(
    model: Model, result: StepResult, rows_to_score: Array
) -> tuple[Array, Array, Array | None]:
    """Returns the streams, next tokens and taps of `rows_to_score` [R, 3]: row, slot, token.

    It is separate from `score` and `sample_held`, so that only this is compiled for each bucket.
    """
    row, slot, token = rows_to_score.T
    sampled = result.tokens[slot, _depth(token)]
    streams, taps = jax.tree.map(lambda x: x[row], (result.streams, result.taps))
    return streams, jnp.where(token <= LAST_SAMPLED, sampled, token), taps


def score(model: Model, params: Params, streams: Array, tokens: Array) -> tuple[Ranking, Array]:
    """Returns how `tokens` [R] rank after `streams` [R, n, D], and all log-probabilities [R, V]."""
    logprobs = log_softmax(embedding.logits(model, params, streams))
    return from_replicas(model, rank_tokens(logprobs, tokens)), logprobs


def score_processed(
    model: Model,
    params: Params,
    state: State,
    streams: Array,
    tokens: Array,
    new_tokens: Array,  # the last step's `StepResult.tokens`
    rows_to_score: Array,  # as in `take_tile`
) -> tuple[Ranking, Array]:
    """Scores like `score`, but in the processed distributions that the last step sampled from."""
    _, slot, token = rows_to_score.T
    # The step has already counted each token and those accepted after it, so undo those counts.
    since = jnp.arange(new_tokens.shape[1]) >= _depth(token)[:, None]
    counted = jnp.where(since, new_tokens[slot], NO_TOKEN)
    logits = processed_logits(
        model.ops,
        embedding.logits(model, params, streams),
        unpack_controls(state.controls[slot]),
        state.rules_of(slot, _depth(token), counted, -1),
        state.lengths[slot] + 1 - (counted != NO_TOKEN).sum(1),
    )
    logprobs = log_softmax(logits)
    return from_replicas(model, rank_tokens(logprobs, tokens)), logprobs
