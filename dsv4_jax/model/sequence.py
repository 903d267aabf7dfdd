"""The backbone over one whole sequence, with no cache, in a form that can be differentiated.

It is for small models: attention is by masks and every expert sees every token. All is float32,
with matrix products at JAX's default precision, and only `Plain` float32 weights get a gradient.
`dsv4_jax.functional` is its public face.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from dsv4_jax.config.layers import Compression, Layer, ModelConfig
from dsv4_jax.model import layers
from dsv4_jax.model.layers import Model
from dsv4_jax.model.params import Compressor, Params
from dsv4_jax.model.positions import reverse, turns
from dsv4_jax.model.rounding import EXACT, Rounding
from pallas_kernels.compress.reference import pool
from pallas_kernels.formats.weights import Dense, Grouped, Index
from pallas_kernels.index_scores.reference import scale_head_weights
from pallas_kernels.ops import Ops
from pallas_kernels.rotary.reference import rotate
from pallas_kernels.swiglu.reference import activate
from pallas_kernels.tiling import all_at_once
from pallas_kernels.top_k.reference import ABSENT, rank


class Indexing(NamedTuple):
    """What an indexer did and what it should learn from. Each is [T, entries]."""

    visible: Array
    picked: Array
    scores: Array  # their gradient reaches the indexer's own weights and no others
    attention: Array  # each entry's share had all been attended, as a mean over the heads


class Trace(NamedTuple):
    """What one layer chose, and what it left."""

    experts: Array  # [T, k]
    indexing: Indexing | None
    streams: Array  # [T, n, D]


def sequence_model(config: ModelConfig, rounding: Rounding = EXACT) -> Model:
    """The model for `forward`, and for the functions of `layers` around it."""
    reference = Ops()
    untiled = ("read_streams", "rms_norm", "rotate_heads", "route", "swiglu", "write_streams")
    rowwise: dict[str, Any] = {
        op: partial(getattr(reference, op), over=all_at_once) for op in untiled
    }
    rowwise |= {"grouped_linear": _grouped_linear, "experts": partial(_experts, rounding)}
    ops = {name: op if name == "route" else rounding.of_op(op) for name, op in rowwise.items()}
    return Model(config, jnp.float32, Ops(linear=partial(_linear, rounding), **ops))


def forward(
    model: Model,
    params: Params,
    streams: Array,
    tokens: Array,
    *,
    experts: Mapping[int, Array] | None = None,  # by layer, [T, k]; a row of -1 is not forced
    picks: Mapping[int, Array] | None = None,  # by layer, [T, any width]; likewise
    rounding: Rounding = EXACT,  # as the model's
) -> tuple[Array, list[Trace]]:
    """Takes the streams [T, n, D] of `tokens` [T], from position 0, through every layer."""
    traces, experts, picks = [], experts or {}, picks or {}
    for layer, spec in enumerate(model.config.layers):
        read = partial(layers.read_connection, model)
        x, mixing = read(params.attention_connection, layer, streams)
        y, indexing = _attention(model, params, layer, x, picks.get(layer), rounding)
        streams = model.ops.write_streams(streams, y, mixing)
        x, mixing = read(params.ffn_connection, layer, streams)
        y, chosen = layers.ffn(model, spec.ffn, params, layer, x, tokens, experts.get(layer))
        streams = model.ops.write_streams(streams, y, mixing)
        traces.append(Trace(chosen, indexing, streams))
    return streams, traces


def _attention(
    model: Model, params: Params, layer: int, x: Array, forced: Array | None, rounding: Rounding
) -> tuple[Array, Indexing | None]:
    config, weights, spec = model.config, params.attention, model.config.layers[layer]
    position = jnp.arange(len(x))
    turn = turns(spec.rotary, position)
    latent, kv = layers.attention_inputs(model, weights, layer, x)
    queries = layers.attention_queries(model, weights, layer, latent, turn)
    rows = rotate(model.ops.rms_norm(kv, weights.kv_gain, layer, eps=config.norm_eps), turn)
    stored = partial(rounding.of_rows, rotated=spec.rotary.channels)
    attend = partial(_attend, queries, weights.sinks[layer], stored(rows), spec.window)
    entries, picked, indexing = rows[:0], jnp.zeros((len(x), 0), bool), None
    if compression := spec.compression:
        stack = config.compressions[compression].index(layer)
        compressor = params.compressors[compression.name]
        entries = stored(_compress(model, spec, compression, compressor, stack, x))
        picked = visible = jnp.arange(len(entries)) < (position[:, None] + 1) // compression.ratio
        if selection := compression.selection:
            indexer = params.indexers[compression.name]
            x, latent = lax.stop_gradient((x, latent))
            keys = _compress(model, spec, compression, indexer.compressor, stack, x)
            asked = layers.indexer_inputs(model, selection, indexer, stack, x, latent)
            scores = _index_scores(model, *asked, turn, keys, rounding)
            picked = _best(scores, visible, selection.top_k)
            if forced is not None:
                picked = jnp.where((forced >= 0).any(1)[:, None], _marked(forced, visible), picked)
            _, shares = attend(entries, visible)
            indexing = Indexing(visible, picked, scores, lax.stop_gradient(shares.mean(1)))
    heads, _ = attend(entries, picked)
    return layers.attention_output(model, weights, layer, heads, reverse(turn)), indexing


def _attend(
    queries: Array,  # [T, H, d]
    sinks: Array,  # [H]
    rows: Array,  # [T, d]
    window: int,
    entries: Array,  # [N, d]
    picked: Array,  # [T, N] bool
) -> tuple[Array, Array]:
    """The heads' outputs [T, H, d], and the entries' shares [T, H, N] of the softmax."""
    length, _, width = queries.shape
    queries, picked = _groups(queries * width**-0.5, window), _groups(picked, window)
    # A block of `window` queries reaches only its own rows and those of the block before.
    rows = _with_previous(_groups(rows, window))
    exists = _with_previous(jnp.ones((len(rows), window), bool))
    age = window + jnp.arange(window)[:, None] - jnp.arange(2 * window)
    in_window = exists[:, None] & (age >= 0) & (age < window)

    rows = jnp.concatenate([rows, jnp.broadcast_to(entries, (len(rows), *entries.shape))], axis=1)
    attended = jnp.concatenate([in_window, picked], axis=-1)[:, :, None]
    logits = jnp.where(attended, jnp.einsum("bthd,bnd->bthn", queries, rows), -jnp.inf)
    peak = lax.stop_gradient(jnp.maximum(logits.max(-1), sinks))
    shares = jnp.exp(logits - peak[..., None])
    total = (shares.sum(-1) + jnp.exp(sinks - peak))[..., None]
    heads = jnp.einsum("bthn,bnd->bthd", shares, rows) / total
    entry_shares = shares[..., 2 * window :] / total
    return lax.collapse(heads, 0, 2)[:length], lax.collapse(entry_shares, 0, 2)[:length]


def _compress(
    model: Model, spec: Layer, compression: Compression, weights: Compressor, stack: int, x: Array
) -> Array:
    """Finished entries [N, e]. One that pools an unfinished group is visible to no query."""
    raw = _groups(model.ops.linear(x, weights.value_gate, stack), compression.ratio)
    exists = jnp.ones(raw.shape[:2], bool)
    if compression.overlap:
        raw, exists = _with_previous(raw), _with_previous(exists)
    pooled = pool(raw, weights.bias[stack], exists)
    normed = model.ops.rms_norm(pooled, weights.gain, stack, eps=model.config.norm_eps)
    return rotate(normed, turns(spec.rotary, jnp.arange(len(raw)) * compression.ratio))


def _index_scores(
    model: Model,
    queries: Array,  # [T, heads, index head dim]
    head_weights: Array,  # [T, heads]
    turn: Array,
    keys: Array,  # [N, index head dim]
    rounding: Rounding,
) -> Array:
    """[T, N]."""
    queries = model.ops.rotate_heads(queries, turn)
    dots = jnp.einsum("thc,nc->thn", rounding.of_index(queries), rounding.of_index(keys))
    head_weights = scale_head_weights(head_weights, keys.shape[1])
    return (head_weights[..., None] * jax.nn.relu(dots)).sum(1)


def _best(scores: Array, visible: Array, k: int) -> Array:
    """Marks the k best visible entries of each row. Of two equals, the earlier wins."""
    if k >= scores.shape[1]:
        return visible
    ranks = jnp.where(visible, rank(lax.stop_gradient(scores)), ABSENT)
    last_rank, last_entry = (best[:, -1:] for best in lax.top_k(ranks, k))
    wins_tie = (ranks == last_rank) & (jnp.arange(scores.shape[1]) <= last_entry)
    return visible & ((ranks > last_rank) | wins_tie)


def _marked(picks: Array, visible: Array) -> Array:
    """[T, entries]: the visible ones among `picks` [T, any width]."""
    places = jnp.arange(len(picks))[:, None], jnp.where(picks < 0, visible.shape[1], picks)
    return visible & jnp.zeros_like(visible).at[places].set(True, mode="drop")


def _groups(x: Array, size: int) -> Array:
    """[T, ...] -> [groups, size, ...], padded with zeros."""
    groups = -(-len(x) // size)
    padding = [(0, groups * size - len(x))] + [(0, 0)] * (x.ndim - 1)
    return jnp.pad(x, padding).reshape(groups, size, *x.shape[1:])


def _with_previous(groups: Array) -> Array:
    """[groups, size, ...] -> [groups, 2 * size, ...]: each after the one before it, or zeros."""
    previous = jnp.concatenate([jnp.zeros_like(groups[:1]), groups[:-1]])
    return jnp.concatenate([previous, groups], axis=1)


def _linear(
    rounding: Rounding, x: Array, weight: Dense, layer: Index, *, dtype: DTypeLike | None = None
) -> Array:
    x, matrix = rounding.of_input(x, weight), weight.expand(layer)
    y = jnp.einsum("ti,oi->to", x, matrix, preferred_element_type=dtype)
    return y if dtype == jnp.float32 else rounding.of_activation(y)


def _grouped_linear(x: Array, weight: Grouped, layer: Index, *, quantize: bool) -> Array:
    runs = x.reshape(len(x), weight.shape[1], -1)
    return jnp.einsum("tgi,goi->tgo", runs, weight.expand(layer)).reshape(len(x), -1)


def _experts(
    rounding: Rounding,
    x: Array,
    chosen: Array,
    weights: Array,
    shared: Array,
    gate_up: Grouped,
    down: Grouped,
    layer: Index,
    *,
    limit: float,
) -> Array:
    """Like the reference op, but an expert that is not chosen runs too, with a weight of zero."""
    shares = (jax.nn.one_hot(chosen, gate_up.shape[1]) * weights[..., None]).sum(1)
    x = rounding.of_input(x, gate_up)
    gate, up = (jnp.einsum("td,efd->tef", x, w) for w in jnp.split(gate_up.expand(layer), 2, 1))
    gate, up = map(rounding.of_activation, (gate, up))
    hidden = shares[..., None] * activate(gate, up, limit)
    hidden = rounding.of_input(rounding.of_activation(hidden), down)
    return jnp.einsum("tef,edf->td", hidden, down.expand(layer)) + shared
