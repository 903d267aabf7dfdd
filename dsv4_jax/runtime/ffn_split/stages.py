"""Defines the stages into which a split step is cut. Each is a program; shapes are per device.

A step of T rows becomes microbatches of M. A layer's index is a run-time argument, so layers of the
same kind share programs.
"""

from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dsv4_jax.cache.pools import PageTables, Pools
from dsv4_jax.config.layers import Layer, Mixture, Mlp
from dsv4_jax.model import layer, step
from dsv4_jax.model.attention.metadata import attention_metadata
from dsv4_jax.model.attention.paged import paged_attention
from dsv4_jax.model.ffn import feed_forward
from dsv4_jax.model.layer import BoundLayer, Carry, Choices, LayerIndices, Rows
from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Feedforward, Moe, Params
from dsv4_jax.parallel.collectives import all_rows, own_rows
from dsv4_jax.parallel.layout import TENSOR
from dsv4_jax.step.plan import UNUSED, Plan, StepInputs
from dsv4_jax.step.state import State
from dsv4_jax.step.step import StepResult, close_step, open_step
from pallas_kernels.expert_bank.reference import ExpertBank
from pallas_kernels.formats.activations import plain
from pallas_kernels.tiling import TILE_ROWS

# Small steps are not split: their time goes on reading weights, which each microbatch does again.
LARGEST_UNSPLIT = 32


class Ffns(NamedTuple):
    """Holds the part of `Params` that lies on the FFN devices."""

    moe: Moe | None
    mlp: Feedforward | None


class Microbatch(NamedTuple):
    """Holds some of a step's rows as they pass through the layers."""

    origins: Array  # [M] int32: each row's index in the step, or T for padding
    rows: Rows
    carry: Carry  # without the pools, which microbatches take turns with


class FfnInput(NamedTuple):
    """Holds an attention device's share of a microbatch, as it travels to the FFN."""

    x: Array  # [rows, D]
    tokens: Array  # [rows], for hash routing; negative for padding
    forced: Array | None  # [rows, k] experts, in a traced step


class FfnOutput(NamedTuple):
    """Holds the FFN's result for one `FfnInput`."""

    y: Array  # [rows, D]
    experts: Array | None  # [rows, k], in a traced step


def microbatch_rows(bucket: int) -> tuple[int, ...]:
    """Returns the sizes of a bucket's microbatches: the whole, or two halves of whole tiles."""
    half = -(-bucket // (2 * TILE_ROWS)) * TILE_ROWS
    return (bucket,) if bucket <= LARGEST_UNSPLIT else (half, half)


def begin(
    model: Model,
    params: Params,
    state: State,
    inputs: StepInputs,
    *,
    bucket: int,
    sizes: tuple[int, ...],
) -> tuple[State, tuple[Plan, Rows], list[Microbatch]]:
    """Opens the step, and divides its planned rows among microbatches of `sizes`.

    The rows stay in order, so to the pools a cut through a chunk is like one between two chunks.
    """
    state, plan, rows = open_step(model, state, inputs, bucket)
    planned = (plan.rows[:, 0] != UNUSED).sum()
    share = -(-planned // len(sizes))

    def microbatch(first: Array, size: int) -> Microbatch:
        origins = first + jnp.arange(size)
        real = origins < jnp.minimum(first + share, planned)
        batch_rows = jax.tree.map(itemgetter(origins), rows)
        batch_rows = batch_rows._replace(slot=jnp.where(real, batch_rows.slot, UNUSED))
        batch_rows, carry = step.start(model, params, {}, batch_rows)
        return Microbatch(jnp.where(real, origins, bucket), batch_rows, layer.settled(model, carry))

    return state, (plan, rows), [microbatch(i * share, size) for i, size in enumerate(sizes)]


def attend(
    model: Model,
    params: Params,
    pools: Pools,
    tables: PageTables,
    index: Array,  # int32: the layer's `LayerIndices`
    batch: Microbatch,
    forced: Choices | None,
    *,
    spec: Layer,
    is_upper: bool,  # an upper layer's windows reach back only to the floor
) -> tuple[Pools, Carry, FfnInput, Array | None]:
    """Runs a layer up to its FFN, and returns the FFN's input and, if traced, any picks."""
    rows, carry = batch.rows, batch.carry._replace(pools=pools)
    experts, picks = forced or (None, None)
    floor = rows.floor if is_upper else None
    metadata = attention_metadata(model.layout, spec, tables, rows.slot, rows.position, floor)
    bound = BoundLayer(model, spec, params, LayerIndices(*index))
    attention = partial(paged_attention, metadata, picks)
    carry, x, picks = layer.up_to_ffn(bound, rows, carry, attention)
    ffn_input = FfnInput(plain(x), *metadata.own_rows((rows.token, experts), -1))
    ffn_input = own_rows(ffn_input, model.layout.split(TENSOR), fill=-1)
    return carry.pools, carry._replace(pools={}), ffn_input, picks if forced else None


def answer(
    model: Model,
    ffns: Any,
    bank: ExpertBank | None,
    index: Array,
    ffn_inputs: list[FfnInput],
    *,
    spec: Mixture | Mlp,
) -> tuple[ExpertBank | None, list[FfnOutput]]:
    """Runs a layer's FFN on an FFN device, for each attention device that it serves.

    `ffns` is an `Ffns`.
    """
    x, tokens, forced = jax.tree.map(lambda *parts: jnp.concatenate(parts), *ffn_inputs)
    ffn_index = LayerIndices(*index).ffn
    y, experts, bank = feed_forward(model, spec, ffns, ffn_index, x, tokens, forced, bank)
    output, rows = FfnOutput(y, None if forced is None else experts), len(x) // len(ffn_inputs)
    starts = range(0, len(x), rows)
    return bank, [jax.tree.map(itemgetter(slice(i, i + rows)), output) for i in starts]


def absorb(model: Model, carry: Carry, share: FfnOutput) -> tuple[Carry, Array | None]:
    """Finishes a layer from its FFN's output. A traced step also gets any top-k experts."""
    y, experts = all_rows(share, model.layout.split(TENSOR), len(carry.streams.values))
    return layer.settled(model, layer.add_output(model, carry, y)), experts


def enter_upper_layers(
    model: Model, params: Params, pools: Pools, tables: PageTables, batch: Microbatch
) -> tuple[Pools, Microbatch]:
    """Stores the first upper layer's entries, and pads out the rows that skip the upper layers."""
    carry = batch.carry._replace(pools=pools)
    rows, carry = step.enter_upper_layers(model, params, tables, batch.rows, carry)
    return carry.pools, batch._replace(rows=rows, carry=carry._replace(pools={}))


def end(
    model: Model, params: Params, state: State, opened: tuple[Plan, Rows], batches: list[Microbatch]
) -> tuple[State, StepResult]:
    """Puts the microbatches' rows back in the step's order, and closes the step as usual."""
    plan, rows = opened
    origins = jnp.concatenate([batch.origins for batch in batches])

    def in_order(*parts: Array) -> Array:
        blank = jnp.zeros((len(rows.slot), *parts[0].shape[1:]), parts[0].dtype)
        return blank.at[origins].set(jnp.concatenate(parts), mode="drop")

    ends = [step.end(model, batch.carry, len(batch.origins)) for batch in batches]
    return close_step(model, params, state, plan, rows, *jax.tree.map(in_order, *ends))
