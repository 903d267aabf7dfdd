"""Runs the backbone over a flat list of token rows, which serves both prefill and decode."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from dsv4_jax.cache.pools import PageTables, Pools
from dsv4_jax.config.layers import Layer, Makes, Mixture, ModelConfig, Run, cut_into_runs
from dsv4_jax.model import streams
from dsv4_jax.model.attention.metadata import attention_metadata
from dsv4_jax.model.attention.paged import paged_attention, store_entries, with_plan
from dsv4_jax.model.attention.selection import nothing_selected
from dsv4_jax.model.embedding import embed
from dsv4_jax.model.layer import BoundLayer, Carry, Choices, Rows, bind, run_layer, with_engram
from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Params
from dsv4_jax.parallel.collectives import all_rows, own_rows
from dsv4_jax.parallel.layout import CONTEXT
from pallas_kernels.expert_bank.reference import ExpertBank

# With this many rows for each expert, a step needs nearly all of them and computes long enough
# to hide some of their transfer, so it streams offloaded layers whole.
STREAMING_ROWS_PER_EXPERT = 16

C = TypeVar("C")


class Forward(NamedTuple):
    """Holds the results of one pass through the backbone.

    Each layer's choices and streams have only this context shard's share of the rows.
    """

    streams: Array  # [T, n or 1, D]: what the head reads
    pools: Pools
    choices: list[Choices]  # each layer's; those that go unused cost nothing under jit
    taps: Array  # [T, layers that a draft head reads, D]: the means of their streams
    hidden_states: list[Array]  # each layer's streams; unused ones also cost nothing
    bank: ExpertBank | None


LayerOutputs = list[tuple[Choices, Array]]  # each layer's choices and output streams


def forward(
    model: Model,
    params: Params,
    pools: Pools,
    tables: PageTables,
    rows: Rows,
    forced: list[Choices] | None = None,  # by layer; a row of -1 is left to the layer
    upper_rows: int | None = None,  # at most this many rows are at or above their floor
    bank: ExpertBank | None = None,
) -> Forward:
    """Runs the backbone over one step's rows.

    The page tables must hold a page for every position up to each row's own: from position 0 for
    entries, and as far back as the window reaches for window rows.
    """
    config, count, first = model.config, len(rows.slot), model.config.first_upper_layer
    rows, carry = start(model, params, pools, rows)
    run = partial(_run_layers, model, params, tables, forced)
    lower_rows = rows._replace(floor=None)
    carry, outputs = run(config.layers[:first], 0, lower_rows, carry._replace(bank=bank))
    if first is None:
        return _result(*end(model, carry, count), carry, outputs)

    # Every row stores its entries, but only rows at or above their floor run the upper layers.
    rows, lower = enter_upper_layers(model, params, tables, rows, carry)
    run_upper = partial(run, upper_layers(config), first)
    if upper_rows is None:
        carry, upper_outputs = run_upper(rows, lower)
        return _result(*end(model, carry, count), carry, outputs + upper_outputs)
    index = jnp.flatnonzero(rows.position >= 0, size=upper_rows, fill_value=count)
    shards = model.layout.split(CONTEXT)
    carry = all_rows(lower._replace(pools={}, bank=None), shards, count)
    rows, carry = jax.tree.map(itemgetter(index), (rows, carry))
    carry = own_rows(carry, shards)._replace(pools=lower.pools, bank=lower.bank)
    carry, upper_outputs = run_upper(_pad_others(rows, index < count), carry)
    ends = end(model, lower, count), end(model, carry, upper_rows)
    last, taps = jax.tree.map(lambda whole, part: whole.at[index].set(part, mode="drop"), *ends)

    def in_all_rows(part: Array) -> Array:
        blank = jnp.full((count, *part.shape[1:]), -1, part.dtype)
        whole = blank.at[index].set(all_rows(part, shards, upper_rows), mode="drop")
        return own_rows(whole, shards)

    outputs += [(jax.tree.map(in_all_rows, choices), hidden) for choices, hidden in upper_outputs]
    return _result(last, taps, carry, outputs)


def start(model: Model, params: Params, pools: Pools, rows: Rows) -> tuple[Rows, Carry]:
    """Returns the rows with their padding in the form that layers expect, and the first carry."""
    config, rows = model.config, _pad_others(rows, rows.slot >= 0)
    tokens = own_rows(rows.token, model.layout.split(CONTEXT))
    count = len(tokens)
    return rows, Carry(
        pools,
        streams.start_loop(model, embed(model, params, tokens)),
        nothing_selected(config, count),
        jnp.zeros((count, len(config.tapped), config.hidden_size), model.dtype),
    )


def enter_upper_layers(
    model: Model, params: Params, tables: PageTables, rows: Rows, carry: Carry
) -> tuple[Rows, Carry]:
    """Stores the first upper layer's entries, and pads out the rows that skip the upper layers."""
    assert model.config.first_upper_layer is not None
    layer = bind(model, params, model.config.first_upper_layer)
    carry = with_engram(layer, rows, carry)
    x, _ = streams.read(model, params.attention_connection, layer.indices.layer, carry.streams)
    metadata = attention_metadata(model.layout, layer.spec, tables, rows.slot, rows.position)
    pools = store_entries(layer, x, None, metadata, carry.pools)
    rows = rows if rows.floor is None else _pad_others(rows, rows.position >= rows.floor)
    return rows, carry._replace(pools=pools)


def end(model: Model, carry: Carry, count: int) -> tuple[Array, Array]:
    """Returns `Forward.streams` and `Forward.taps` of all `count` rows, from the last carry."""
    assert carry.taps is not None
    config, last, taps = model.config, streams.settle(model, carry.streams), carry.taps
    if len(config.layers) in config.tapped:
        taps = taps.at[:, -1].set(streams.mean(last.values))
    return all_rows((streams.end(model, last), taps), model.layout.split(CONTEXT), count)


def upper_layers(config: ModelConfig) -> tuple[Layer, ...]:
    """Returns the upper layers' specs, without the work that `enter_upper_layers` has done."""
    first, *later = config.layers[config.first_upper_layer :]
    return replace(first, makes=first.makes & ~(Makes.ENTRIES | Makes.KEYS), engram=False), *later


def _result(last: Array, taps: Array, carry: Carry, outputs: LayerOutputs) -> Forward:
    choices, hidden_states = map(list, zip(*outputs, strict=True))
    return Forward(last, carry.pools, choices, taps, hidden_states, carry.bank)


def _pad_others(rows: Rows, real: Array) -> Rows:
    """Turns the rows that are not `real` into padding: token and position -1, in slot 0."""
    token, position = (jnp.where(real, column, -1) for column in (rows.token, rows.position))
    return rows._replace(token=token, slot=jnp.where(real, rows.slot, 0), position=position)


def _run_layers(
    model: Model,
    params: Params,
    tables: PageTables,
    forced: list[Choices] | None,
    specs: tuple[Layer, ...],
    first: int,
    rows: Rows,
    carry: Carry,
) -> tuple[Carry, LayerOutputs]:
    """Runs `specs`, the layers from `first` on."""
    addressing = attrgetter("window", "rotary", "compression")  # all that metadata depends on
    places = tables, rows.slot, rows.position, rows.floor
    metadata = {
        key: with_plan(model, spec, attention_metadata(model.layout, spec, *places))
        for key, spec in {addressing(spec): spec for spec in specs}.items()
    }

    def run(layer: BoundLayer, carry: Carry, forced: Choices) -> tuple[Carry, Any]:
        attend = partial(paged_attention, metadata[addressing(layer.spec)], forced.picks)
        carry, choices = run_layer(layer, rows, carry, attend, forced.experts)
        return carry, (choices, streams.settle(model, carry.streams).values)

    streamed = _streamed(model, specs, first, len(rows.slot))
    if streamed and carry.bank and not carry.bank.read_only:
        carry = carry._replace(bank=carry.bank.start_streaming(streamed))
    unrolling = partial(model.backend.unrolling, rows=len(rows.slot))
    carry, outputs = scan_layers(model, params, specs, first, forced, run, carry, unrolling)
    return carry._replace(bank=carry.bank and carry.bank.stop_streaming()), outputs


def scan_layers(
    model: Model,
    params: Params,
    specs: tuple[Layer, ...],
    first: int,
    forced: list[Choices] | None,  # by layer, for the whole model
    body: Callable[[BoundLayer, C, Choices], tuple[C, Any]],
    carry: C,
    unrolling: Callable[[Run], int] = lambda run: 1,
) -> tuple[C, list[Any]]:
    """Calls `body` on `specs`, the layers from `first` on, with a scan for each repeating pattern.

    Returns the last carry, and what `body` gave for each layer.
    """

    def pattern(run: Run, carry: C, inputs: Any) -> tuple[C, list[Any]]:
        (repeat, forced_choices), outputs = inputs, []
        for offset, choices in enumerate(forced_choices):
            carry, output = body(_bind_in_run(model, params, run, offset, repeat), carry, choices)
            outputs.append(output)
        return carry, outputs

    outputs = []
    for run in cut_into_runs(specs, first):
        inputs = jnp.arange(run.repeats), _by_repeat(run, forced)
        carry, stacked = lax.scan(partial(pattern, run), carry, inputs, unroll=unrolling(run))
        for repeat in range(run.repeats):
            outputs += jax.tree.map(itemgetter(repeat), stacked)
    return carry, outputs


def _streamed(model: Model, specs: tuple[Layer, ...], first: int, rows: int) -> range:
    """Returns the stack indices of the MoE layers among `specs`, or none if rows are few."""
    mixtures = [spec.ffn for spec in specs if isinstance(spec.ffn, Mixture)]
    layout = model.layout
    rows = rows * layout.data if layout.expert_parallel else layout.own_row_count(rows)
    if any(rows * x.experts_per_token < STREAMING_ROWS_PER_EXPERT * x.experts for x in mixtures):
        return range(0)
    before = sum(layer < first for layer in model.config.mixtures)
    return range(before, before + len(mixtures))


def _by_repeat(run: Run, by_layer: list[Choices] | None) -> list[Choices]:
    """Returns the choices of each layer of the run's pattern, stacked over the repeats."""
    period = len(run.pattern)
    if by_layer is None:
        return [Choices(None, None)] * period
    in_run = by_layer[run.first : run.first + period * run.repeats]
    return [jax.tree.map(lambda *x: jnp.stack(x), *in_run[i::period]) for i in range(period)]


def _bind_in_run(model: Model, params: Params, run: Run, offset: int, repeat: Array) -> BoundLayer:
    """Returns layer `offset` of the run's pattern, with its stack indices in the given repeat."""
    number, stride = run.first + offset, len(run.pattern) * (run.repeats > 1)
    first, second = (bind(model, params, at).indices for at in (number, number + stride))
    indices = jax.tree.map(lambda a, b: a + repeat * (b - a), first, second)
    return BoundLayer(model, run.pattern[offset], params, indices)
