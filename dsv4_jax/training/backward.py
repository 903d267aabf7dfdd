"""Differentiates the plain model at the engine's own streams, weights, experts and picks.

Each layer is the engine's layer function on the ops of `plain_ops.py`. It starts from the streams
that the engine recorded, so the only layers that are computed are those of the backward pass.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from dsv4_jax.backends.hopper import Hopper
from dsv4_jax.cache.pools import PageTables, Pools, entries_pool
from dsv4_jax.config.layers import Layer, Makes, Mixture, cut_into_runs
from dsv4_jax.model import embedding, streams
from dsv4_jax.model.attention.metadata import attention_metadata
from dsv4_jax.model.attention.paged import paged_attention
from dsv4_jax.model.attention.selection import Listed, Selected
from dsv4_jax.model.layer import BoundLayer, Carry, LayerIndices, Rows, layer_indices, run_layer
from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Adapters, Params, without_routed_experts
from dsv4_jax.model.streams import Streams
from dsv4_jax.training.experts import ExpertMasters, experts
from dsv4_jax.training.gradients import lend_layer, straight_through, trainable
from dsv4_jax.training.packing import Pack, Record, Weights, storable
from dsv4_jax.training.plain_ops import plain_model
from dsv4_jax.training.products import bfloat16_product, float32_product
from pallas_kernels.formats.numbers import widen
from pallas_kernels.formats.weights import Index
from pallas_kernels.tiling import from_tiles, to_tiles

# A layer takes its rows in chunks of this size, which bounds its scratch. Each chunk reads all the
# weights, so a GPU's are larger. Each also keeps the layer's cached rows, so they are few.
CHUNK_ROWS, GPU_CHUNK_ROWS, MOST_CHUNKS = 1024, 8192, 8
HEAD_ROWS, GPU_HEAD_ROWS = 1024, 4096  # the most rows that have logits at once


class Method(NamedTuple):
    """Says how the backward pass runs a layer."""

    model: Model  # on differentiable ops
    experts: Callable[..., tuple[Array, ExpertMasters]]  # `experts`, from `masters` on
    chunk: int  # the most rows that the layer takes at once


class Between(NamedTuple):
    """Holds what passes from one layer to the next."""

    masters: Params  # carried, so that each layer adds to their gradient in place
    routed: ExpertMasters  # apart from the others, since each tile of rows adds to theirs
    streams: Streams
    entries: Pools  # those that some layer borrows


class Recorded(NamedTuple):
    """Holds one layer's share of a `Record`."""

    entering: Array  # [T, streams, D]
    experts: Array | None
    picks: Array | None  # its own, or those that it borrows


def gradients(
    model: Model,
    inverse_temperature: float,
    masters: Params,
    weights: Weights,
    pack: Pack,
    record: Record,
    slopes: Array,  # [T]: of the loss, by each row's log-probability
) -> Params:
    """Returns the loss's gradient by the master weights."""
    on_gpu = isinstance(model.backend, Hopper)
    # Beside kernels, which multiply in FP8 and bfloat16, products in float32 would be a waste.
    product = bfloat16_product if on_gpu else float32_product
    plain = plain_model(model, pack.longest, product)
    kernel = model.ops.kernels.get("experts") if on_gpu else None
    routed = partial(experts, product, kernel, model.layout.expert_axes)
    chunk = max(GPU_CHUNK_ROWS if on_gpu else CHUNK_ROWS, -(-len(slopes) // MOST_CHUNKS))

    def logprobs(masters: Params) -> Array:
        params = trainable(masters, weights.params)
        embedded = embedding.embed(plain, params, pack.token)
        layers = list(_by_layer(model, record, lax.stop_gradient(embedded)))
        last = _backbone(Method(plain, routed, chunk), masters, weights, pack, embedded, layers)
        rows = streams.end(plain, _as_recorded(last, record.hidden_states[-1])), pack.following
        head = partial(_head, plain, inverse_temperature, params)
        return _in_chunks(head, None, rows, GPU_HEAD_ROWS if on_gpu else HEAD_ROWS)[1]

    return jax.vjp(logprobs, masters)[1](slopes)[0]


def _by_layer(model: Model, record: Record, embedded: Array) -> Iterator[Recorded]:
    entering, picks = storable(embedded, model.dtype), None
    for number, spec in enumerate(model.config.layers):
        picks = record.picks.get(number, picks)
        used = picks if spec.compression and spec.compression.selection else None
        yield Recorded(entering, record.experts.get(number), used)
        entering = record.hidden_states[number]


def _backbone(
    method: Method,
    masters: Params,
    weights: Weights,
    pack: Pack,
    embedded: Array,
    layers: list[Recorded],
) -> Streams:
    """Runs all the layers, with one scan for each repeating pattern."""
    model, config, count = method.model, method.model.config, len(pack.token)
    slot, blank = jnp.arange(count) - pack.position, _blank_pools(model, count)
    rows = Rows(pack.token, slot, pack.position, engram_rows=pack.engram_rows)
    borrowed = {name: blank[name] for name in map(_borrowed_pool, config.layers) if name}
    routed = (masters.moe.gate_up, masters.moe.down) if masters.moe else None
    others = without_routed_experts(masters)
    between = Between(others, routed, streams.start(model, embedded), borrowed)

    def pattern(specs: tuple[Layer, ...], between: Between, inputs: list[Any]) -> Any:
        for spec, own in zip(specs, inputs, strict=True):
            layer = jax.checkpoint(partial(_layer, method, spec))
            between = layer(weights, rows, between, *own)
        return between, None

    by_layer = [(layer_indices(config, number), each) for number, each in enumerate(layers)]
    for run in cut_into_runs(config.layers):
        period = len(run.pattern)
        in_run = by_layer[run.first : run.first + period * run.repeats]
        stacked = [jax.tree.map(lambda *x: jnp.stack(x), *in_run[i::period]) for i in range(period)]
        between, _ = lax.scan(partial(pattern, run.pattern), between, stacked)
    return between.streams


def _layer(
    method: Method,
    spec: Layer,
    weights: Weights,
    rows: Rows,
    between: Between,
    indices: LayerIndices,
    recorded: Recorded,
) -> Between:
    """Runs a layer on stacks that hold it alone. It borrows its picks, so it needs no indexer."""
    (packed, bank), model, masters, own = weights, method.model, between.masters, {}
    for name, index in _stacks(spec, indices).items():
        stacks, sources = lend_layer(getattr(masters, name), index)
        masters = masters.replace(**{name: stacks})
        one = partial(lax.dynamic_index_in_dim, index=index)
        own[name] = trainable(sources, jax.tree.map(one, getattr(packed, name)))
    if masters.adapters and packed.adapters:
        factors, lent = dict(masters.adapters.factors), {}
        for name in sorted(factors.keys() & own.keys()):
            index = _stacks(spec, indices)[name]
            factors[name], sources = lend_layer(factors[name], index)
            one = partial(lax.dynamic_index_in_dim, index=index)
            lent[name] = trainable(sources, jax.tree.map(one, packed.adapters.factors[name]))
        masters, own["adapters"] = masters.replace(adapters=Adapters(factors)), Adapters(lent)
    spec = replace(spec, makes=spec.makes & Makes.ENTRIES)
    if isinstance(spec.ffn, Mixture):
        if bank:
            gate_up, down = bank.copy_layer(indices.ffn)
            own["moe"] = own["moe"].replace(gate_up=gate_up, down=down)
        # The plain op itself reaches other devices' experts.
        spec = replace(spec, ffn=replace(spec.ffn, experts=own["moe"].down.shape[1]))
    layer = BoundLayer(model, spec, packed.replace(**own), LayerIndices._make(0 for _ in indices))

    pools = _blank_pools(model, len(rows.token)) | (between.entries if _borrowed_pool(spec) else {})
    by_row = rows, jnp.ones_like(rows.slot, bool), between.streams, recorded
    run = partial(_chunk, method, layer, indices.ffn)
    (pools, routed), leaving = _in_chunks(run, (pools, between.routed), by_row, method.chunk)
    entries = dict(between.entries)
    if spec.compression and (name := entries_pool(spec.compression)) in entries:
        entries[name] = pools[name]
    return Between(masters, routed, leaving, entries)


def _chunk(
    method: Method,
    layer: BoundLayer,
    ffn: Index,  # the layer's index into the routed experts' masters
    carried: tuple[Pools, ExpertMasters],
    by_row: tuple[Rows, Array, Streams, Recorded],
) -> tuple[tuple[Pools, ExpertMasters], Streams]:
    (pools, routed), (rows, real, computed, (entering, chosen, picks)) = carried, by_row

    def run_experts(*operands: Any, limit: float) -> Array:
        nonlocal routed  # an op returns only its output, and the masters must pass through this one
        y, routed = method.experts(routed, ffn, *operands, limit=limit)
        return y

    model = replace(layer.model, ops=replace(layer.model.ops, experts=run_experts))
    layer = layer._replace(model=model)
    rows = rows._replace(position=jnp.where(real, rows.position, -1))  # padding stores nothing
    listed = None if picks is None else Listed(picks, (picks >= 0).sum(1))
    carry = Carry(pools, _as_recorded(computed, entering), Selected(listed))
    tables = PageTables(rows.slot, rows.slot)  # `PackedRows` reads none
    metadata = attention_metadata(model.layout, layer.spec, tables, rows.slot, rows.position)
    carry, _ = run_layer(layer, rows, carry, partial(paged_attention, metadata, None), chosen)
    return (carry.pools, routed), streams.settle(model, carry.streams)


def _head(
    model: Model, inverse_temperature: float, params: Params, _: None, rows: tuple[Array, Array]
) -> tuple[None, Array]:
    logits = embedding.logits(model, params, rows[0]) * inverse_temperature
    # The gradient of a gather would be a scatter into a second array of this size.
    own = jnp.where(jnp.arange(logits.shape[1]) == rows[1][:, None], logits, 0).sum(1)
    return None, own - jax.nn.logsumexp(logits, axis=1)


def _in_chunks(function: Callable[[Any, Any], Any], carry: Any, by_row: Any, most: int) -> Any:
    """Scans `function` over zero-padded chunks of rows, and keeps only each chunk's inputs."""
    count = len(jax.tree.leaves(by_row)[0])
    if count <= most:
        return function(carry, by_row)
    rows = -(-count // -(-count // most))
    chunks = jax.tree.map(partial(to_tiles, rows=rows), by_row)
    carry, results = lax.scan(jax.checkpoint(function, prevent_cse=False), carry, chunks)
    return carry, jax.tree.map(partial(from_tiles, count=count), results)


def _stacks(spec: Layer, indices: LayerIndices) -> dict[str, Any]:
    """Returns a layer's index into each field of `Params` that it reads."""
    stacks = dict.fromkeys(["attention_connection", "attention", "ffn_connection"], indices.layer)
    stacks["moe" if isinstance(spec.ffn, Mixture) else "mlp"] = indices.ffn
    if Makes.ENTRIES in spec.makes:
        stacks["compressors"] = indices.entries
    if spec.engram:
        stacks["recall"] = indices.engram
    return stacks


def _borrowed_pool(spec: Layer) -> str | None:
    """Names the pool of entries that the layer reads, if a lower layer makes them."""
    borrows = Makes.ENTRIES not in spec.makes
    return entries_pool(spec.compression) if spec.compression and borrows else None


def _as_recorded(computed: Streams, recorded: Array) -> Streams:
    return computed._replace(values=straight_through(computed.values, widen(recorded)))


def _blank_pools(model: Model, tokens: int) -> Pools:
    specs: dict[str, Any] = model.pools
    return {name: spec.blank(tokens) for name, spec in specs.items()}
