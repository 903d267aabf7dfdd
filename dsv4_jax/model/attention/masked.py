"""Computes the attention sublayer over one whole sequence by masks, like `paged_attention`."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from dsv4_jax.config.layers import Candidates, Compression, Keys, Makes
from dsv4_jax.model.attention import attention_of, dense_attention_of
from dsv4_jax.model.attention.indexer import gate_bias, index_keys, index_queries
from dsv4_jax.model.attention.kind import Softmax
from dsv4_jax.model.attention.rope import reverse, rope_cos_sin
from dsv4_jax.model.layer import BoundLayer, Carry
from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Compressor
from pallas_kernels.compress.reference import pool
from pallas_kernels.formats.activations import Operand, plain
from pallas_kernels.formats.weights import Index
from pallas_kernels.index_scores.reference import scale_head_weights
from pallas_kernels.rotary.reference import rotate
from pallas_kernels.top_k.reference import ABSENT, rank


class Indexing(NamedTuple):
    """Holds an indexer's results and its training target. Each array is [T, entries]."""

    visible: Array  # causally visible and, if the layer is confined, among the candidates
    picked: Array
    scores: Array  # their gradient reaches the indexer's own weights and no others
    attention: Array  # each entry's mean probability over heads, if all `visible` were attended


class Made(NamedTuple):
    """Holds the latest entries, keys, picks and candidates, for later layers that borrow them."""

    entries: Array | None = None  # [N, d]
    keys: Array | None = None  # [N, index head dim]
    picked: Array | None = None  # [T, N] bool
    candidates: Array | None = None  # [T, N] bool


def masked_attention(
    forced: Array | None,  # [T, any width] picks; a row of -1 is left to the indexer
    layer: BoundLayer,
    x: Operand,  # [T, D]
    carry: Carry,
) -> tuple[Array, Carry, Indexing | None]:
    """Attends over the whole sequence by masks. With `forced` bound, it is an `Attend`."""
    if layer.spec.attends_densely:
        return _attend_densely(layer, plain(x)), carry, None
    (model, spec, _, indices), kind = layer, attention_of(layer)
    x, softmax = plain(x), kind.softmax()
    made: Any = carry.borrowed  # a `Made`, with every field that the layer table says is there
    position = jnp.arange(len(x))
    cos_sin = rope_cos_sin(spec.rotary, position)
    latent, kv = kind.inputs(x)
    rope = kind.rope(cos_sin, reverse(cos_sin))
    queries = rope.rotate_queries(model.ops, kind.queries(latent))
    rows = _normalised(model, kv, kind.weights.kv_gain, indices.layer)
    if softmax.sinks is None:
        attend = partial(_attend_to_entries, queries, softmax)
    else:
        window = model.rounding.of_rows(rotate(rows, cos_sin), model.config.formats.window)
        sinks = softmax.sinks[indices.layer]
        attend = partial(_attend_with_window, queries, sinks, window, spec.window)

    entries, picked, indexing = rows[:0], jnp.zeros((len(x), 0), bool), None
    if compression := spec.compression:
        made = _make_entries(layer, x, rows, made) if Makes.ENTRIES in spec.makes else made
        entries, entry_count = made.entries, (position[:, None] + 1) // compression.ratio
        picked = visible = jnp.arange(len(entries)) < entry_count
        if (selection := compression.selection) and Makes.PICKS in spec.makes:
            index_inputs = index_queries(layer, *lax.stop_gradient((x, latent)))
            scores = _index_scores(model, *index_inputs, cos_sin, made.keys)
            if selection.candidates and Makes.CANDIDATES in spec.makes:
                made = made._replace(candidates=_candidates(scores, visible, selection.candidates))
            eligible = visible & made.candidates if spec.confined else visible
            picked = _top_k_mask(scores, eligible, selection.top_k)
            if forced is not None:
                is_forced = (forced >= 0).any(1)[:, None]
                picked = jnp.where(is_forced, _picks_to_mask(forced, visible), picked)
            _, probs = attend(entries, eligible)
            indexing = Indexing(eligible, picked, scores, lax.stop_gradient(probs.mean(1)))
            made = made._replace(picked=picked)
        elif selection:
            picked = made.picked
    heads = rope.rotate_results(model.ops, attend(entries, picked)[0])
    return kind.output(heads), carry._replace(borrowed=made), indexing


def _attend_densely(layer: BoundLayer, x: Array) -> Array:
    """Returns the output [T, D] of a layer in which each token attends to all tokens so far."""
    model, kind, length = layer.model, dense_attention_of(layer), len(x)
    queries, rows = kind.prepare(x, rope_cos_sin(layer.spec.rotary, jnp.arange(length)))
    heads, rows = model.heads, model.rounding.of_rows(rows, model.config.formats.entries)
    rows = rows.reshape(length, heads.kv, heads.cached_size)
    keys = rows[..., : heads.size]
    values = rows[..., : heads.rank] if heads.rank else rows[..., heads.size :]
    queries = queries.reshape(length, heads.kv, heads.group, heads.size)
    logits = jnp.einsum("tkgd,nkd->kgtn", queries * kind.scale, keys)
    probs = jax.nn.softmax(logits, where=jnp.tri(length, dtype=bool))
    mixed = jnp.einsum("kgtn,nkd->tkgd", probs, values).reshape(length, heads.count, -1)
    return kind.output(model.rounding.of_activation(mixed))


def _make_entries(layer: BoundLayer, x: Array, rows: Array, made: Made) -> Made:
    """Returns `made` with this layer's entries, and its index keys if it makes them.

    In a layer with no compressor, the entries are the normalised KV `rows` [T, d]. An entry that
    pools an unfinished group is visible to no query.
    """
    model, spec, params, indices = layer
    compression, formats, rounding = spec.compression, model.config.formats, model.rounding
    assert compression
    if compressor := params.compressors.get(compression.name):
        rows = _compress(model, compression, compressor, indices.entries, x)
    cos_sin = rope_cos_sin(spec.rotary, jnp.arange(len(rows)) * compression.ratio)
    made = made._replace(entries=rounding.of_rows(rotate(rows, cos_sin), formats.entries))
    if not (selection := compression.selection) or Makes.KEYS not in spec.makes:
        return made
    source = lax.stop_gradient(rows if selection.keys is Keys.ENTRIES else x)
    if compressor := params.indexers[compression.name].compressor:
        keys = _compress(model, compression, compressor, indices.keys, source)
    else:
        keys = index_keys(layer, source)
    return made._replace(keys=rounding.of_index(rotate(keys, cos_sin), formats.keys))


def _compress(
    model: Model, compression: Compression, weights: Compressor, layer: Index, x: Array
) -> Array:
    """Pools each group of tokens into one row, and returns the normalised rows [N, e]."""
    rows = model.ops.linear(x, weights.value_gate, layer)
    if compression.ratio > 1:
        raw = _groups(rows, compression.ratio)
        exists = jnp.ones(raw.shape[:2], bool)
        if compression.overlap:
            raw, exists = _with_previous(raw), _with_previous(exists)
        rows = pool(raw, gate_bias(compression, weights)[layer], exists)
    return _normalised(model, rows, weights.gain, layer)


def _normalised(model: Model, rows: Array, gains: Array, layer: Index) -> Array:
    """Applies an RMS norm to the channels that the gains cover, and leaves the rest unchanged."""
    covered, rest = jnp.split(rows, [gains.shape[1]], axis=1)
    normed = model.ops.rms_norm(covered, gains, layer, eps=model.config.norm_eps)
    return jnp.concatenate([normed, rest], axis=1)


def _attend_with_window(
    queries: Array,  # [T, H, d]
    sinks: Array,  # [H]
    rows: Array,  # [T, d]
    window: int,
    entries: Array,  # [N, d]
    picked: Array,  # [T, N] bool
) -> tuple[Array, Array]:
    """Returns the heads' outputs [T, H, d] and the entries' softmax probabilities [T, H, N]."""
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
    exps = jnp.exp(logits - peak[..., None])
    total = (exps.sum(-1) + jnp.exp(sinks - peak))[..., None]
    heads = jnp.einsum("bthn,bnd->bthd", exps, rows) / total
    entry_probs = exps[..., 2 * window :] / total
    return lax.collapse(heads, 0, 2)[:length], lax.collapse(entry_probs, 0, 2)[:length]


def _attend_to_entries(
    queries: Array, softmax: Softmax, entries: Array, picked: Array
) -> tuple[Array, Array]:
    """Attends to the picked entries alone, with no window and no sink.

    Returns the outputs [T, H, value channels] and the softmax probabilities [T, H, N].
    """
    scale = softmax.scale or queries.shape[-1] ** -0.5
    logits = jnp.einsum("thd,nd->thn", queries * scale, entries)
    probs = jax.nn.softmax(logits, where=picked[:, None])
    return jnp.einsum("thn,nd->thd", probs, entries[:, : softmax.values]), probs


def _index_scores(
    model: Model,
    queries: Array,  # [T, heads, index head dim]
    head_weights: Array,  # [T, heads]
    cos_sin: Array,
    keys: Array,  # [N, index head dim]
) -> Array:
    """Returns the indexer's score [T, N] of every entry for every token."""
    queries = model.ops.rotate_heads(queries, cos_sin)
    queries = model.rounding.of_index(queries, model.config.formats.keys)
    dots = jnp.einsum("thc,nc->thn", queries, keys)
    head_weights = scale_head_weights(head_weights, keys.shape[1])
    return (head_weights[..., None] * jax.nn.relu(dots)).sum(1)


def _candidates(scores: Array, visible: Array, candidates: Candidates) -> Array:
    """Marks the entries of each row's best blocks. The newest visible block is always one."""
    # Both become [T, size, blocks].
    scores, eligible = (_groups(x.T, candidates.size).T for x in (scores, visible))
    best, eligible = scores.max(1, where=eligible, initial=-jnp.inf), eligible.any(1)
    is_newest = jnp.arange(1, eligible.shape[1] + 1) == eligible.sum(1, keepdims=True)
    blocks = _top_k_mask(jnp.where(is_newest, jnp.inf, best), eligible, candidates.blocks)
    return jnp.repeat(blocks, candidates.size, axis=1)[:, : visible.shape[1]]


def _top_k_mask(scores: Array, visible: Array, k: int) -> Array:
    """Marks the k best visible entries of each row. The earlier entry wins a tie."""
    if k >= scores.shape[1]:
        return visible
    ranks = jnp.where(visible, rank(lax.stop_gradient(scores)), ABSENT)
    last_rank, last_entry = (best[:, -1:] for best in lax.top_k(ranks, k))
    wins_tie = (ranks == last_rank) & (jnp.arange(scores.shape[1]) <= last_entry)
    return visible & ((ranks > last_rank) | wins_tie)


def _picks_to_mask(picks: Array, visible: Array) -> Array:
    """Converts the visible ones among `picks` [T, any width] to a mask [T, entries]."""
    indices = jnp.arange(len(picks))[:, None], jnp.where(picks < 0, visible.shape[1], picks)
    return visible & jnp.zeros_like(visible).at[indices].set(True, mode="drop")


def _groups(x: Array, size: int) -> Array:
    """Splits [T, ...] into [groups, size, ...], padding with zeros."""
    groups = -(-len(x) // size)
    padding = [(0, groups * size - len(x))] + [(0, 0)] * (x.ndim - 1)
    return jnp.pad(x, padding).reshape(groups, size, *x.shape[1:])


def _with_previous(groups: Array) -> Array:
    """Prepends to each group the one before it, or zeros, giving [groups, 2 * size, ...]."""
    previous = jnp.concatenate([jnp.zeros_like(groups[:1]), groups[:-1]])
    return jnp.concatenate([previous, groups], axis=1)
