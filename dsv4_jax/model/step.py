"""The backbone over a flat list of token rows. Prefill and decode are both just such rows."""

from functools import partial, reduce
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from dsv4_jax.cache.pools import PageTables, Pools
from dsv4_jax.config.layers import Layer, ModelConfig, Run
from dsv4_jax.model import layers
from dsv4_jax.model.layers import Model
from dsv4_jax.model.paged_attention import Places, Stacks, locate, paged_attention
from dsv4_jax.model.params import Params
from pallas_kernels.formats.numbers import narrow, widen


class Rows(NamedTuple):
    """int32 [T] each. A request's rows are adjacent, at consecutive positions."""

    token: Array
    slot: Array  # negative for padding, whose token and position are ignored
    position: Array


class Choices(NamedTuple):
    """What one layer chose for each row."""

    experts: Array  # [T, k]
    picks: Array | None  # [T, top_k] entries, ascending and padded with -1


class Forward(NamedTuple):
    streams: Array  # [T, n, D]: the last layer's
    pools: Pools
    choices: list[Choices]  # each layer's; those that go unused cost nothing under jit
    taps: Array  # [layers that a draft head reads, T, D]: the means of their streams
    hidden_states: list[Array]  # each layer's streams, likewise free


Carry = tuple[Array, Pools]


def forward(
    model: Model,
    params: Params,
    pools: Pools,
    tables: PageTables,
    rows: Rows,
    forced: list[Choices] | None = None,  # by layer; a row of -1 is left to the layer
) -> Forward:
    """The tables must hold a page for every position up to each row's own.

    That is, of entries from the start, and of the window as far back as it reaches.
    """
    real, config = rows.slot >= 0, model.config
    tokens, position = jnp.where(real, rows.token, -1), jnp.where(real, rows.position, -1)
    slot = jnp.maximum(rows.slot, 0)

    def repeat(run: Run, carry: Carry, taps: Array) -> tuple[Carry, Array, list[Any]]:
        places = [locate(model.layout, spec, slot, position) for spec in run.pattern]

        def pattern(both: tuple[Carry, Array], inputs: Any) -> tuple[Any, list[Any]]:
            (carry, taps), (count, given), seen = both, inputs, []
            for offset, spec in enumerate(run.pattern):
                at = _stacks(config, run, offset, count)
                carry, chosen = run_layer(
                    model, spec, params, at, tokens, places[offset], tables, carry, given[offset]
                )
                taps = _tap(config, taps, at.layer, carry[0])
                seen.append((chosen, carry[0]))
            return (carry, taps), seen

        inputs = jnp.arange(run.repeats), _by_repeat(run, forced)
        (carry, taps), stacked = lax.scan(pattern, (carry, taps), inputs)
        repeats = (jax.tree.map(itemgetter(count), stacked) for count in range(run.repeats))
        return carry, taps, [layer for each in repeats for layer in each]

    carry, seen = (layers.embed(model, params, tokens), pools), []
    taps = jnp.zeros((len(config.tapped), len(tokens), config.hidden_size), model.dtype)
    for run in config.runs():
        carry, taps, own = repeat(run, carry, taps)
        seen += own
    choices, hidden_states = map(list, zip(*seen, strict=True))
    return Forward(*carry, choices, taps, hidden_states)


def run_layer(
    model: Model,
    spec: Layer,
    params: Params,
    at: Stacks,
    tokens: Array,  # [T]; negative for padding
    places: Places,
    tables: PageTables,
    carry: Carry,
    forced: Choices | None = None,
) -> tuple[Carry, Choices]:
    (streams, pools), (experts, picks) = carry, forced or (None, None)
    read = partial(layers.read_streams, model, spec.residual)
    x, mixing = read(params.attention_connection, at.layer, streams)
    y, pools, picks = paged_attention(model, spec, params, at, x, places, tables, pools, picks)
    streams = model.ops.write_streams(streams, y, mixing)
    x, mixing = read(params.ffn_connection, at.layer, streams)
    y, experts = layers.mixture(model, spec.ffn, params.moe, at.layer, x, tokens, experts)
    return (model.ops.write_streams(streams, y, mixing), pools), Choices(experts, picks)


def _by_repeat(run: Run, by_layer: list[Choices] | None) -> list[Choices | None]:
    """For each layer of the pattern, its choices stacked over the repeats."""
    period = len(run.pattern)
    if by_layer is None:
        return [None] * period
    own = by_layer[run.first : run.first + period * run.repeats]
    return [jax.tree.map(lambda *x: jnp.stack(x), *own[i::period]) for i in range(period)]


def _tap(config: ModelConfig, taps: Array, layer: Array, streams: Array) -> Array:
    """Each layer writes the place of the next tapped one, so that one's mean is what stays."""
    if not config.tapped:
        return taps
    mean = reduce(jnp.add, widen(streams).swapaxes(0, 1)) / streams.shape[1]
    place = (layer > jnp.array(config.tapped)).sum()
    return taps.at[place].set(narrow(mean, taps.dtype), mode="drop")


def _stacks(config: ModelConfig, run: Run, offset: int, count: Array) -> Stacks:
    """Where layer `offset` of the pattern finds its weights and pools in repeat `count`."""
    first, compression = run.first + offset, run.pattern[offset].compression
    before = sum(layer.compression == compression for layer in config.layers[:first])
    each = sum(layer.compression == compression for layer in run.pattern)
    return Stacks(first + count * len(run.pattern), before + count * each)
