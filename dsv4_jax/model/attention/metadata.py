"""Where a layer finds its weights, and where a step's rows stand in its pools."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from dsv4_jax.cache.pages import PAGE_TOKENS
from dsv4_jax.config.layers import Layer, Makes, ModelConfig
from dsv4_jax.model.attention.rope import reverse, rope_cos_sin
from dsv4_jax.parallel.collectives import rank
from dsv4_jax.parallel.layout import CONTEXT, Layout
from dsv4_jax.parallel.stripes import Stripe
from pallas_kernels.formats.weights import Index


class LayerIndices(NamedTuple):
    """A layer's index in each kind of stack: its own, or that of the nearest layer below it."""

    layer: Index
    entries: Index
    keys: Index
    picks: Index
    ffn: Index
    engram: Index


def layer_indices(config: ModelConfig, layer: int) -> LayerIndices:
    own = config.layers[layer]

    def among(alike: Callable[[Layer], bool]) -> int:
        return sum(map(alike, config.layers[: layer + 1])) - 1

    def makers(made: Makes) -> int:
        return among(lambda each: each.compression == own.compression and made in each.makes)

    return LayerIndices(
        layer=layer,
        entries=makers(Makes.ENTRIES),
        keys=makers(Makes.KEYS),
        picks=makers(Makes.PICKS),
        ffn=among(lambda each: type(each.ffn) is type(own.ffn)),
        engram=among(lambda each: each.engram),
    )


class AttentionMetadata(NamedTuple):
    """For one kind of layer. Each array has a row for each token.

    Entries are this context shard's own, by its numbering.
    """

    slot: Array
    position: Array  # -1 for padding
    cos_sin: Array
    inverse_cos_sin: Array
    window_start: Array
    window_count: Array  # beside entries, only the first shard attends to the window
    window_limit: int  # of those counts
    stripe: Stripe
    entry_count: Array
    new_entry: Array  # the entry that the token completes, or -1
    entry_cos_sin: Array  # by the first position of that entry's group
    overlap_row: Array  # where a token of a page's last group is kept, or -1
    lacks_first: bool = False  # entry 0 is never written


def locate(
    layout: Layout, spec: Layer, slot: Array, position: Array, floor: Array | None = None
) -> AttentionMetadata:
    """No window reaches back beyond `floor`."""
    ratio = spec.compression.ratio if spec.compression else 1
    stripe = Stripe(rank(layout.split(CONTEXT)), layout.context, PAGE_TOKENS // ratio)
    seen = position + 1
    window_count = jnp.minimum(seen, spec.window)  # none for padding, whatever its floor
    if floor is not None:
        window_count = jnp.clip(seen - floor, 0, window_count)
    cos_sin = rope_cos_sin(spec.rotary, position)
    page, offset = jnp.divmod(position, PAGE_TOKENS)
    ends_page = (position >= 0) & (offset >= PAGE_TOKENS - ratio)
    return AttentionMetadata(
        slot=slot,
        position=position,
        cos_sin=cos_sin,
        inverse_cos_sin=reverse(cos_sin),
        window_start=seen - window_count,
        window_count=jnp.where(stripe.shard == 0 if spec.compression else True, window_count, 0),
        window_limit=spec.window,
        stripe=stripe,
        entry_count=stripe.count(seen // ratio),
        new_entry=stripe.local(jnp.where(seen % ratio == 0, seen // ratio - 1, -1)),
        entry_cos_sin=cos_sin if ratio == 1 else rope_cos_sin(spec.rotary, seen - ratio),
        overlap_row=jnp.where(ends_page, page * ratio + position % ratio, -1),
    )
