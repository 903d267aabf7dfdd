"""Routed experts that are dealt out to several devices. There is room for any routing at all."""

import functools

import jax.numpy as jnp
from jax import Array

from dsv4_jax.parallel.collectives import deal_rows, gather, own_rows, pad_rows, rank
from dsv4_jax.parallel.layout import DATA, Layout
from pallas_kernels.formats.numbers import narrow, widen


def dispatch(
    layout: Layout,
    held: int,  # experts on each device
    x: Array,  # [T, D]
    chosen: Array,  # [T, k] int32
    shares: Array,  # [T, k] float32
) -> tuple[Array, Array, Array]:
    """Gives every device every row. It numbers its own experts from 0, and the others are -1."""
    replicas = tuple(axis for axis in layout.expert_axes if axis == DATA)
    pad = functools.partial(pad_rows, multiple=layout.size(*_peers(layout)))
    x, chosen, shares = gather((pad(x), pad(chosen, fill=-1), pad(shares)), replicas)
    local = chosen - rank(layout.expert_axes) * held
    return x, jnp.where((local >= 0) & (local < held), local, -1), shares


def combine(layout: Layout, part: Array, shared: Array) -> Array:
    """Adds the devices' float32 parts of each row in rank order, and then `shared` [T, D]."""
    peers = _peers(layout)
    parts = deal_rows(part, layout.expert_axes)
    total = functools.reduce(jnp.add, parts) + widen(own_rows(shared, peers))
    return gather(narrow(total, shared.dtype), peers)[: len(shared)]


def _peers(layout: Layout) -> tuple[str, ...]:
    """Returns the axes of the experts along which devices have the same rows."""
    return tuple(axis for axis in layout.expert_axes if axis != DATA)
