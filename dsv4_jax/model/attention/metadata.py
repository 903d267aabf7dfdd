"""Computes where a step's rows lie in a layer's pools."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from dsv4_jax.cache.pages import PAGE_TOKENS
from dsv4_jax.cache.pools import PageTables, is_replicated
from dsv4_jax.config.layers import Layer
from dsv4_jax.model.attention.rope import reverse, rope_cos_sin
from dsv4_jax.parallel.collectives import Axes, all_rows, own_rows, rank
from dsv4_jax.parallel.layout import CONTEXT, Layout
from dsv4_jax.parallel.stripes import Stripe, stripe_table


class AttentionMetadata(NamedTuple):
    """Holds the positions that one kind of layer reads and writes, with a row for each token.

    It covers all of a step's T rows. Each context shard stores all of them that belong in its
    pools, but computes only its own share of them.
    """

    shards: Axes  # the context axis, if the mesh has one
    tables: PageTables
    stripe_table: Array  # lists the units of this shard's pages of entries
    slot: Array
    position: Array  # -1 for padding
    cos_sin: Array
    inverse_cos_sin: Array
    window_start: Array
    window_count: Array
    window_limit: int  # an upper bound on `window_count`
    stripe: Stripe
    entry_count: Array
    new_entry: Array  # the entry that the token completes, by its index in the stripe, or -1
    entry_cos_sin: Array  # for the first position of the group that `new_entry` pools
    overlap_row: Array  # the row in the overlaps pool for a token of a page's last group, or -1
    skips_first_entry: bool = False  # entry 0 is never written
    plan: Any = None  # of dense attention, from `Ops.plan_attention`

    def own_rows(self, arrays: Any, fill: int = 0) -> Any:
        """Returns this context shard's share of `arrays` [T, ...]."""
        return own_rows(arrays, self.shards, fill)

    def all_rows(self, arrays: Any) -> Any:
        """Returns all T rows of `arrays`, of which each context shard has its share."""
        return all_rows(arrays, self.shards, len(self.slot))


def attention_metadata(
    layout: Layout,
    spec: Layer,
    tables: PageTables,
    slot: Array,  # [T]
    position: Array,  # [T]
    floor: Array | None = None,  # [T]
) -> AttentionMetadata:
    """Builds the attention metadata for a step's rows.

    `floor` is the first position that ran the upper layers. No window reaches back beyond it.
    """
    ratio = spec.compression.ratio if spec.compression else 1
    shards, units = layout.split(CONTEXT), tables.entries
    stripe = Stripe(0, 1, PAGE_TOKENS // ratio)
    if shards and spec.compression and not is_replicated(spec.compression):
        first, units = stripe_table(tables.entries, rank(shards), layout.context)
        stripe = Stripe(first[slot], layout.context, stripe.page_rows)
    length = position + 1
    window_count = jnp.minimum(length, spec.window)  # none for padding, whatever its floor
    if floor is not None:
        window_count = jnp.clip(length - floor, 0, window_count)
    cos_sin = rope_cos_sin(spec.rotary, position)
    page, offset = jnp.divmod(position, PAGE_TOKENS)
    ends_page = (position >= 0) & (offset >= PAGE_TOKENS - ratio)
    return AttentionMetadata(
        shards=shards,
        tables=tables,
        stripe_table=units,
        slot=slot,
        position=position,
        cos_sin=cos_sin,
        inverse_cos_sin=reverse(cos_sin),
        window_start=length - window_count,
        window_count=window_count,
        window_limit=spec.window,
        stripe=stripe,
        entry_count=length // ratio,
        new_entry=stripe.local(jnp.where(length % ratio == 0, length // ratio - 1, -1)),
        entry_cos_sin=cos_sin if ratio == 1 else rope_cos_sin(spec.rotary, length - ratio),
        overlap_row=jnp.where(ends_page, page * ratio + position % ratio, -1),
    )
