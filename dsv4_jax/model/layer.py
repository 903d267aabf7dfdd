"""Defines one transformer layer, for the engine, the draft heads and the functional model.

They differ only in where attention finds earlier tokens, so the layer takes it as an argument.
Each context shard takes its own share of the rows through the layers: `Rows` and forced choices
cover them all, but activations, the `Carry` and returned `Choices` have only that share.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from dsv4_jax.cache.pools import Pools
from dsv4_jax.config.layers import Layer, Makes, ModelConfig
from dsv4_jax.model import streams
from dsv4_jax.model.adapters import for_rows
from dsv4_jax.model.ffn import feed_forward
from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Params
from dsv4_jax.model.streams import Streams
from dsv4_jax.parallel.collectives import own_rows
from dsv4_jax.parallel.layout import CONTEXT
from pallas_kernels.expert_bank.reference import ExpertBank
from pallas_kernels.formats import numbers
from pallas_kernels.formats.activations import Operand
from pallas_kernels.formats.weights import Index


class LayerIndices(NamedTuple):
    """Holds a layer's index into each kind of stacked weights or pools.

    A layer that is not in a stack gets the index of the nearest layer below it that is.
    """

    layer: Index
    entries: Index
    keys: Index
    picks: Index
    ffn: Index
    engram: Index


class BoundLayer(NamedTuple):
    """Holds a row of the layer table, with all that is needed to find and run its weights."""

    model: Model
    spec: Layer
    params: Params
    indices: LayerIndices


class Rows(NamedTuple):
    """Holds a step's rows, as int32 [T]. A sequence's rows are adjacent and in position order."""

    token: Array
    slot: Array  # negative for padding, whose token and position are ignored
    position: Array
    floor: Array | None = None  # the sequence's first position that runs the upper layers
    engram_rows: Array | None = None  # uint32 [T, Engram layers, columns, words]
    adapter: Array | None = None  # the slot of the row's LoRA adapter, or -1


class Choices(NamedTuple):
    """Holds the experts and picks that one layer chose for each row."""

    experts: Array | None  # [T, k]
    picks: Any  # [T, top_k] entries, ascending and padded with -1; or a masked `Indexing`


class Carry(NamedTuple):
    """Holds what passes between layers. All but the pools and the bank have a row per token."""

    pools: Pools
    streams: Streams
    borrowed: Any  # what attention leaves for the layers above: a `Selected`, or a masked `Made`
    taps: Array | None = None  # [T, layers that a draft head reads, D]
    bank: ExpertBank | None = None  # the routed experts, if they are offloaded


# Maps a normalised input [T, D] to attention's output [T, D], the new carry and any picks.
Attend = Callable[[BoundLayer, Operand, Carry], tuple[Array, Carry, Any]]


def layer_indices(config: ModelConfig, number: int) -> LayerIndices:
    """Returns the indices of the layer with this number into the stacks."""
    spec = config.layers[number]

    def stack_index(in_stack: Callable[[Layer], bool]) -> int:
        return sum(map(in_stack, config.layers[: number + 1])) - 1

    def maker_index(made: Makes) -> int:
        return stack_index(lambda x: x.compression == spec.compression and made in x.makes)

    return LayerIndices(
        layer=number,
        entries=maker_index(Makes.ENTRIES),
        keys=maker_index(Makes.KEYS),
        picks=maker_index(Makes.PICKS),
        ffn=stack_index(lambda other: type(other.ffn) is type(spec.ffn)),
        engram=stack_index(lambda other: other.engram),
    )


def bind(model: Model, params: Params, number: int) -> BoundLayer:
    """Returns the backbone's layer with this number."""
    config = model.config
    return BoundLayer(model, config.layers[number], params, layer_indices(config, number))


def run_layer(
    layer: BoundLayer,
    rows: Rows,  # a negative token is padding
    carry: Carry,
    attend: Attend,
    forced_experts: Array | None = None,  # [T, k]; a row of -1 is left to the router
) -> tuple[Carry, Choices]:
    """Runs a layer's attention and FFN, and returns the new carry and the layer's choices."""
    model, spec, params, indices = layer = with_adapters(layer, rows)
    carry, x, picks = up_to_ffn(layer, rows, carry, attend)
    tokens, forced = own_rows((rows.token, forced_experts), model.layout.split(CONTEXT), fill=-1)
    y, experts, bank = feed_forward(
        model, spec.ffn, params, indices.ffn, x, tokens, forced, carry.bank
    )
    return add_output(model, carry._replace(bank=bank), y), Choices(experts, picks)


def with_adapters(layer: BoundLayer, rows: Rows) -> BoundLayer:
    """Tells a layer which adapter each of this context shard's rows has."""
    slot = own_rows(rows.adapter, layer.model.layout.split(CONTEXT), fill=-1)
    return layer._replace(params=for_rows(layer.params, slot))


def up_to_ffn(
    layer: BoundLayer, rows: Rows, carry: Carry, attend: Attend
) -> tuple[Carry, Operand, Any]:
    """Runs a layer up to its FFN. Returns the carry, the FFN's input [T, D] and any picks."""
    model, _, params, indices = layer
    carry = with_engram(layer, rows, carry)
    x, waiting = streams.read(model, params.attention_connection, indices.layer, carry.streams)
    carry = carry._replace(streams=waiting, taps=_tap(layer, carry.taps, waiting.values))
    y, carry, picks = attend(layer, x, carry)
    attended = add_output(model, carry, y).streams
    x, waiting = streams.read(model, params.ffn_connection, indices.layer, attended)
    return carry._replace(streams=waiting), x, picks


def add_output(model: Model, carry: Carry, y: Array) -> Carry:
    """Adds to the streams the output [T, D] of the sublayer that last read them."""
    return carry._replace(streams=streams.defer(model, carry.streams, y))


def settled(model: Model, carry: Carry) -> Carry:
    """Returns the carry with any deferred write to its streams applied."""
    return carry._replace(streams=streams.settle(model, carry.streams))


def with_engram(layer: BoundLayer, rows: Rows, carry: Carry) -> Carry:
    """Adds to the streams what Engram has looked up for the rows, if the layer has a table."""
    if not layer.spec.engram:
        return carry
    model, weights, index = layer.model, layer.params.recall, layer.indices.engram
    ops, engram, eps = model.ops, model.config.engram, model.config.norm_eps
    assert engram
    assert weights
    assert rows.engram_rows is not None
    words = own_rows(rows.engram_rows[:, index], model.layout.split(CONTEXT))
    stored = numbers.from_words(words, jnp.uint8)
    codes, exponents = jnp.split(stored[..., : engram.row_bytes], [engram.head_dim], axis=-1)
    embeddings = numbers.narrow(numbers.dequantize_fp8(codes, exponents, engram.group), model.dtype)
    keys_value = ops.linear(embeddings.reshape(len(embeddings), -1), weights.keys_value, index)
    old = streams.settle(model, carry.streams)
    values = ops.add_engram(old.values, keys_value, weights.gains, index, eps=eps)
    return carry._replace(streams=old._replace(values=values))


def _tap(layer: BoundLayer, taps: Array | None, entering: Array) -> Array | None:
    """Records the mean of the streams that enter a tapped layer.

    Every layer writes the column of the next tapped layer at or above it, so that a scan needs no
    branch. The tapped layer writes its column last, so its mean is the one that remains.
    """
    if taps is None or not (tapped := layer.model.config.tapped):
        return taps
    column = jnp.sum(layer.indices.layer > jnp.array(tapped))
    return taps.at[:, column].set(streams.mean(entering), mode="drop")
