"""Runs the backbone on an attention device, which sends every FFN's input to the other side.

Shapes are per device. A step of T rows becomes one or two microbatches.
"""

from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from dsv4_jax.cache.pools import PageTables, Pools
from dsv4_jax.config.layers import Layer, Mixture
from dsv4_jax.model import step, streams
from dsv4_jax.model.attention.metadata import attention_metadata
from dsv4_jax.model.attention.paged import paged_attention
from dsv4_jax.model.layer import (
    BoundLayer,
    Carry,
    Choices,
    Rows,
    add_output,
    up_to_ffn,
    with_adapters,
)
from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Params
from dsv4_jax.parallel.collectives import all_rows, own_rows
from dsv4_jax.parallel.layout import CONTEXT, TENSOR
from dsv4_jax.runtime.ffn_split import link
from dsv4_jax.runtime.ffn_split.link import Message, Receipt, Way
from dsv4_jax.step.plan import UNUSED
from pallas_kernels.formats.activations import plain


class Microbatch(NamedTuple):
    """Holds some of a step's rows as they pass through the layers."""

    rows: Rows
    carry: Carry  # without the pools, which microbatches take turns with


class Progress(NamedTuple):
    """Holds what passes between layers."""

    pools: Pools
    batches: list[Microbatch]
    receipt: Receipt


class Output(NamedTuple):
    """Holds what one layer chose for one microbatch, and made of it."""

    listed: Array  # `Message.experts` of the reply
    picks: Array | None
    streams: Array | None = None  # only for a step's sole microbatch


def forward(
    model: Model,
    params: Params,
    pools: Pools,
    tables: PageTables,
    rows: Rows,
    forced: list[Choices] | None,
    *_: None,  # there is no smaller bucket for the upper layers, and no bank on this side
) -> step.Forward:
    """Computes what `dsv4_jax.model.step.forward` does, with the other side's help."""
    config, count, first = model.config, len(rows.slot), model.config.first_upper_layer
    sizes = link.microbatch_rows(count, traced=forced is not None)
    origins = _divide(rows, sizes)
    batches = [Microbatch(*step.start(model, params, {}, _take(rows, at))) for at in origins]
    run = partial(_run_layers, model, params, tables, forced)
    progress, outputs = run(config.layers[:first], 0, Progress(pools, batches, link.FIRST_RECEIPT))
    if first is not None:
        entered = _enter_upper_layers(model, params, tables, progress)
        progress, upper_outputs = run(step.upper_layers(config), first, entered)
        outputs += upper_outputs

    def in_order(*parts: Array) -> Array:
        blank = jnp.zeros((count, *parts[0].shape[1:]), parts[0].dtype)
        return blank.at[jnp.concatenate(origins)].set(jnp.concatenate(parts), mode="drop")

    def of_layer(spec: Layer, by_batch: list[Output]) -> tuple[Choices, Any]:
        shards, by_batch = (
            model.layout.split(CONTEXT),
            [_gathered(model, sizes[0], x) for x in by_batch],
        )
        listed, picks, values = own_rows(jax.tree.map(in_order, *by_batch), shards)
        experts = listed[:, : spec.ffn.experts_per_token] if isinstance(spec.ffn, Mixture) else None
        return Choices(experts, picks), values

    ends = [step.end(model, batch.carry, sizes[0]) for batch in progress.batches]
    last, taps = jax.tree.map(in_order, *ends)
    choices, hidden_states = map(list, zip(*map(of_layer, config.layers, outputs), strict=True))
    return step.Forward(last, progress.pools, choices, taps, hidden_states, None)


def _divide(rows: Rows, sizes: tuple[int, ...]) -> list[Array]:
    """Returns the index in the step of each microbatch's rows, or T where it has padding.

    The rows stay in order, so to the pools a cut through a chunk is like one between two chunks.
    """
    count = len(rows.slot)
    used = jnp.where(rows.slot == UNUSED, 0, 1 + jnp.arange(count)).max()
    share = -(-used // len(sizes))
    offsets = [jnp.arange(size) for size in sizes]
    return [jnp.where(at < share, i * share + at, count) for i, at in enumerate(offsets)]


def _take(rows: Rows, origins: Array) -> Rows:
    taken = jax.tree.map(itemgetter(origins), rows)
    return taken._replace(slot=jnp.where(origins < len(rows.slot), taken.slot, UNUSED))


def _gathered(model: Model, rows: int, output: Output) -> Output:
    """Gathers the output of a microbatch of `rows` from all the devices that have a share of it."""
    layout = model.layout
    listed = all_rows(output.listed, layout.split(TENSOR), layout.own_row_count(rows))
    return all_rows(output._replace(listed=listed), layout.split(CONTEXT), rows)


def _enter_upper_layers(
    model: Model, params: Params, tables: PageTables, progress: Progress
) -> Progress:
    pools, batches = progress.pools, []
    for rows, carry in progress.batches:
        rows, carry = step.enter_upper_layers(
            model, params, tables, rows, carry._replace(pools=pools)
        )
        pools = carry.pools
        batches.append(Microbatch(rows, carry._replace(pools={})))
    return Progress(pools, batches, progress.receipt)


def _run_layers(
    model: Model,
    params: Params,
    tables: PageTables,
    forced: list[Choices] | None,
    specs: tuple[Layer, ...],
    first: int,
    progress: Progress,
) -> tuple[Progress, list[list[Output]]]:
    """Runs `specs`, the layers from `first` on, and returns their outputs by microbatch."""
    scan = partial(step.scan_layers, model, params, specs, first, forced)
    attend = partial(_attend, tables, is_upper=first > 0)
    if len(progress.batches) == 1:
        return scan(partial(_run_whole, attend), progress)

    # Each turn brings the output that the other microbatch awaits. The first brings zeros.
    ahead, behind = progress.batches
    idle = behind.carry._replace(streams=streams.awaiting_zeros(model, behind.carry.streams))
    progress = progress._replace(batches=[ahead, behind._replace(carry=idle)])
    (pools, (ahead, behind), receipt), turns = scan(partial(_run_in_turns, attend), progress)
    blank = link.blank_message(model, len(behind.rows.slot))
    reply, receipt = link.cross_from_attention(model.layout, Way.TO_ATTENTION, blank, receipt)
    # So the experts that a turn brings are those of the turn before it.
    outputs = [jax.tree.map(itemgetter(i), of_layer) for of_layer in turns for i in range(2)]
    brought = [output.listed for output in outputs[1:]] + [reply.experts]
    outputs = [x._replace(listed=listed) for x, listed in zip(outputs, brought, strict=True)]
    by_layer = [outputs[i : i + 2] for i in range(0, len(outputs), 2)]
    return Progress(pools, [ahead, _absorb(model, behind, reply)], receipt), by_layer


def _run_whole(
    attend: Any, layer: BoundLayer, progress: Progress, forced: Choices
) -> tuple[Progress, list[Output]]:
    """Runs a layer on a step's sole microbatch, which waits for its FFN."""
    model, (pools, (batch,), receipt) = layer.model, progress
    pools, batch, question, picks = attend(layer, pools, batch, forced)
    _, receipt = link.cross_from_attention(model.layout, Way.TO_FFN, question, receipt)
    reply, receipt = link.cross_from_attention(model.layout, Way.TO_ATTENTION, question, receipt)
    batch = _absorb(model, batch, reply)
    values = streams.settle(model, batch.carry.streams).values
    return Progress(pools, [batch], receipt), [Output(reply.experts, picks, values)]


def _run_in_turns(
    attend: Any, layer: BoundLayer, progress: Progress, forced: Choices
) -> tuple[Progress, Output]:
    """Runs a layer's attention on each microbatch, while the other one is on the FFN side."""
    model = layer.model

    def turn(progress: Progress, _: None) -> tuple[Progress, Output]:
        pools, (here, away), receipt = progress
        pools, here, question, picks = attend(layer, pools, here, forced)
        reply, receipt = link.cross_from_attention(model.layout, Way.BOTH, question, receipt)
        swapped = [_absorb(model, away, reply), here]
        return Progress(pools, swapped, receipt), Output(reply.experts, picks)

    return lax.scan(turn, progress, length=2)


def _attend(
    tables: PageTables,
    layer: BoundLayer,
    pools: Pools,
    batch: Microbatch,
    forced: Choices,
    *,
    is_upper: bool,  # an upper layer's windows reach back only to the floor
) -> tuple[Pools, Microbatch, Message, Any]:
    """Runs a layer up to its FFN. Also returns this device's share of its input, and any picks."""
    layout, rows, layer = layer.model.layout, batch.rows, with_adapters(layer, batch.rows)
    floor = rows.floor if is_upper else None
    metadata = attention_metadata(layout, layer.spec, tables, rows.slot, rows.position, floor)
    attention = partial(paged_attention, metadata, forced.picks)
    carry, x, picks = up_to_ffn(layer, rows, batch.carry._replace(pools=pools), attention)
    routing = own_rows((rows.token, forced.experts, rows.adapter), layout.split(CONTEXT), fill=-1)
    question = own_rows(
        link.message(layer.model, plain(x), *routing), layout.split(TENSOR), fill=-1
    )
    return carry.pools, Microbatch(rows, carry._replace(pools={})), question, picks


def _absorb(model: Model, batch: Microbatch, reply: Message) -> Microbatch:
    """Finishes a layer from this device's share of its FFN's output."""
    y = all_rows(reply.values, model.layout.split(TENSOR), len(batch.carry.streams.values))
    return batch._replace(carry=add_output(model, batch.carry, y))
