"""Runs the backbone over a flat list of token rows, which serves both prefill and decode."""

from dataclasses import replace
from functools import partial
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from dsv4_jax.cache.pools import PageTables, Pools
from dsv4_jax.config.layers import Layer, Makes, Mixture, ModelConfig, Run, cut_into_runs
from dsv4_jax.model import layers, streams
from dsv4_jax.model.attention.metadata import (
    AttentionMetadata,
    LayerIndices,
    attention_metadata,
    layer_indices,
)
from dsv4_jax.model.attention.paged import paged_attention, store_entries
from dsv4_jax.model.attention.selection import Selected, nothing_selected
from dsv4_jax.model.engram import apply_engram
from dsv4_jax.model.ffn import feed_forward
from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Params
from dsv4_jax.model.streams import Streams
from pallas_kernels.expert_bank.reference import ExpertBank
from pallas_kernels.formats.activations import Operand

# With this many rows for each expert, a step needs nearly all of them and computes long enough
# to hide some of their transfer, so it streams offloaded layers whole.
STREAMING_ROWS_PER_EXPERT = 16


class Rows(NamedTuple):
    """Holds a step's rows, as int32 [T]. A sequence's rows are adjacent and in position order."""

    token: Array
    slot: Array  # negative for padding, whose token and position are ignored
    position: Array
    floor: Array | None = None  # the sequence's first position that runs the upper layers
    engram_rows: Array | None = None  # uint32 [T, Engram layers, columns, words]


class Choices(NamedTuple):
    """Holds the experts and picks that one layer chose for each row."""

    experts: Array | None  # [T, k]
    picks: Array | None  # [T, top_k] entries, ascending and padded with -1


class Forward(NamedTuple):
    """Holds the results of one pass through the backbone."""

    streams: Array  # [T, n or 1, D]: what the head reads
    pools: Pools
    choices: list[Choices]  # each layer's; those that go unused cost nothing under jit
    taps: Array  # [T, layers that a draft head reads, D]: the means of their streams
    hidden_states: list[Array]  # each layer's streams; unused ones also cost nothing
    bank: ExpertBank | None


class Carry(NamedTuple):
    """Holds what passes between layers. All but the pools and the bank have a row per token."""

    pools: Pools
    streams: Streams
    selected: Selected
    taps: Array | None = None
    bank: ExpertBank | None = None  # the routed experts, if they are offloaded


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
    carry, outputs = run(
        config.layers[:first], 0, rows._replace(floor=None), carry._replace(bank=bank)
    )
    if first is None:
        return _result(*end(model, carry), carry, outputs)

    # Every row stores its entries, but only rows at or above their floor run the upper layers.
    rows, carry = enter_upper_layers(model, params, tables, rows, carry)
    upper_specs, lower_carry = upper_layers(config), carry
    if upper_rows is None:
        carry, upper_outputs = run(upper_specs, first, rows, carry)
        return _result(*end(model, carry), carry, outputs + upper_outputs)
    upper_index = jnp.flatnonzero(rows.position >= 0, size=upper_rows, fill_value=count)
    rows, upper_carry = jax.tree.map(
        itemgetter(upper_index), (rows, carry._replace(pools={}, bank=None))
    )
    upper_carry = upper_carry._replace(pools=carry.pools, bank=carry.bank)
    carry, upper_outputs = run(
        upper_specs, first, _pad_others(rows, upper_index < count), upper_carry
    )
    last, taps = jax.tree.map(
        lambda whole, part: whole.at[upper_index].set(part, mode="drop"),
        end(model, lower_carry),
        end(model, carry),
    )
    return _result(last, taps, carry, outputs + upper_outputs)


def start(model: Model, params: Params, pools: Pools, rows: Rows) -> tuple[Rows, Carry]:
    """Returns the rows with their padding in the form that layers expect, and the first carry."""
    config, count, rows = model.config, len(rows.slot), _pad_others(rows, rows.slot >= 0)
    return rows, Carry(
        pools,
        streams.start_loop(model, layers.embed(model, params, rows.token)),
        nothing_selected(config, count),
        jnp.zeros((count, len(config.tapped), config.hidden_size), model.dtype),
    )


def run_layer(
    model: Model,
    spec: Layer,
    params: Params,
    indices: LayerIndices,
    rows: Rows,  # a negative token is padding
    metadata: AttentionMetadata,
    tables: PageTables,
    carry: Carry,
    forced: Choices | None = None,
) -> tuple[Carry, Choices]:
    """Runs one layer's attention and FFN, and returns the new carry and the layer's choices."""
    experts, picks = forced or (None, None)
    carry, x, picks = up_to_ffn(model, spec, params, indices, rows, metadata, tables, carry, picks)
    y, experts, bank = feed_forward(
        model, spec.ffn, params, indices.ffn, x, rows.token, experts, carry.bank
    )
    return after_ffn(model, carry._replace(bank=bank), y), Choices(experts, picks)


def up_to_ffn(
    model: Model,
    spec: Layer,
    params: Params,
    indices: LayerIndices,
    rows: Rows,
    metadata: AttentionMetadata,
    tables: PageTables,
    carry: Carry,
    forced: Array | None,  # [T, top_k] picks
) -> tuple[Carry, Operand, Array | None]:
    """Runs a layer up to its FFN. Returns the carry, the FFN's input [T, D] and any picks."""
    carry = _engram(model, spec, params, indices, rows, carry)
    x, waiting = streams.read(model, params.attention_connection, indices.layer, carry.streams)
    taps = _tap(model, indices.layer, carry.taps, waiting.values)
    y, pools, selected, picks = paged_attention(
        model, spec, params, indices, x, metadata, tables, carry.pools, carry.selected, forced
    )
    attended = streams.defer(model, waiting, y)
    x, waiting = streams.read(model, params.ffn_connection, indices.layer, attended)
    return Carry(pools, waiting, selected, taps, carry.bank), x, picks


def after_ffn(model: Model, carry: Carry, y: Array) -> Carry:
    """Ends a layer by adding the FFN's output [T, D] to the streams."""
    return carry._replace(streams=streams.defer(model, carry.streams, y))


def enter_upper_layers(
    model: Model, params: Params, tables: PageTables, rows: Rows, carry: Carry
) -> tuple[Rows, Carry]:
    """Stores the first upper layer's entries, and pads out the rows that skip the upper layers."""
    config = model.config
    assert config.first_upper_layer is not None
    spec, indices = (
        config.layers[config.first_upper_layer],
        layer_indices(config, config.first_upper_layer),
    )
    carry = _engram(model, spec, params, indices, rows, carry)
    x, _ = streams.read(model, params.attention_connection, indices.layer, carry.streams)
    metadata = attention_metadata(model.layout, spec, rows.slot, rows.position)
    pools = store_entries(model, spec, params, indices, x, None, metadata, tables, carry.pools)
    rows = rows if rows.floor is None else _pad_others(rows, rows.position >= rows.floor)
    return rows, carry._replace(pools=pools)


def end(model: Model, carry: Carry) -> tuple[Array, Array]:
    """Returns `Forward.streams` and `Forward.taps` from the last layer's carry."""
    assert carry.taps is not None
    config, last, taps = model.config, streams.settle(model, carry.streams), carry.taps
    if len(config.layers) in config.tapped:
        taps = taps.at[:, -1].set(streams.mean(last.values))
    return streams.end(model, last), taps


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
    """Runs `specs`, the layers from `first` on, with one scan for each repeating pattern."""
    config, outputs = model.config, []
    kind_of = attrgetter("window", "rotary", "compression")
    kinds = {kind_of(spec): spec for spec in specs}
    metadata = {
        kind: attention_metadata(model.layout, spec, rows.slot, rows.position, rows.floor)
        for kind, spec in kinds.items()
    }

    def pattern(run: Run, carry: Carry, inputs: Any) -> tuple[Carry, LayerOutputs]:
        (repeat, forced_choices), outputs = inputs, []
        for offset, spec in enumerate(run.pattern):
            indices, layer_metadata = (
                _layer_indices(config, run, offset, repeat),
                metadata[kind_of(spec)],
            )
            carry, choices = run_layer(
                model,
                spec,
                params,
                indices,
                rows,
                layer_metadata,
                tables,
                carry,
                forced_choices[offset],
            )
            outputs.append((choices, streams.settle(model, carry.streams).values))
        return carry, outputs

    if carry.bank is not None and (streamed := _streamed(model, specs, first, len(rows.slot))):
        carry = carry._replace(bank=carry.bank.start_streaming(streamed))
    for run in cut_into_runs(specs, first):
        inputs = jnp.arange(run.repeats), _by_repeat(run, forced)
        carry, stacked = lax.scan(partial(pattern, run), carry, inputs)
        for repeat in range(run.repeats):
            outputs += jax.tree.map(itemgetter(repeat), stacked)
    return carry._replace(bank=carry.bank and carry.bank.stop_streaming()), outputs


def _streamed(model: Model, specs: tuple[Layer, ...], first: int, rows: int) -> range:
    """Returns the stack indices of the MoE layers among `specs`, or none if rows are few."""
    mixtures = [spec.ffn for spec in specs if isinstance(spec.ffn, Mixture)]
    rows *= model.layout.pooled_replicas
    if any(
        rows * ffn.experts_per_token < STREAMING_ROWS_PER_EXPERT * ffn.experts for ffn in mixtures
    ):
        return range(0)
    before = sum(layer < first for layer in model.config.mixtures)
    return range(before, before + len(mixtures))


def _engram(
    model: Model, spec: Layer, params: Params, indices: LayerIndices, rows: Rows, carry: Carry
) -> Carry:
    if not spec.engram:
        return carry
    assert params.recall
    assert rows.engram_rows is not None
    updated = apply_engram(model, params.recall, indices.engram, carry.streams, rows.engram_rows)
    return carry._replace(streams=updated)


def _by_repeat(run: Run, by_layer: list[Choices] | None) -> list[Choices | None]:
    """Returns the choices of each layer of the run's pattern, stacked over the repeats."""
    period = len(run.pattern)
    if by_layer is None:
        return [None] * period
    in_run = by_layer[run.first : run.first + period * run.repeats]
    return [jax.tree.map(lambda *x: jnp.stack(x), *in_run[i::period]) for i in range(period)]


def _tap(model: Model, layer: Any, taps: Array | None, entering: Array) -> Array | None:
    """Records the mean of the streams that enter a tapped layer.

    Every layer writes the column of the next tapped layer at or above it, so that a scan needs no
    branch. The tapped layer writes its column last, so its mean is the one that remains.
    """
    if taps is None or not model.config.tapped:
        return taps
    column = (layer > jnp.array(model.config.tapped)).sum()
    return taps.at[:, column].set(streams.mean(entering), mode="drop")


def _layer_indices(config: ModelConfig, run: Run, offset: int, repeat: Array) -> LayerIndices:
    """Returns the stack indices of layer `offset` of the pattern, in the given repeat."""
    first = layer_indices(config, run.first + offset)
    second = (
        layer_indices(config, run.first + offset + len(run.pattern)) if run.repeats > 1 else first
    )
    return LayerIndices(*(a + repeat * (b - a) for a, b in zip(first, second, strict=True)))
