"""Dispatches rows to routed experts on several devices. No routing can overflow a buffer."""

import functools

import jax.numpy as jnp
from jax import Array

from dsv4_jax.parallel.collectives import all_to_all_rows, gather, own_rows, pad_rows, rank
from dsv4_jax.parallel.layout import DATA, Layout
from pallas_kernels.formats.numbers import narrow, widen


def dispatch(
    layout: Layout,
    experts_per_device: int,
    x: Array,  # [T, D]
    expert_ids: Array,  # [T, k] int32
    routing_weights: Array,  # [T, k] float32
) -> tuple[Array, Array, Array]:
    """Gives every device every row, with its expert ids and routing weights.

    The ids become local: a device numbers its own experts from 0, and all others are -1.
    """
    replicas = tuple(axis for axis in layout.expert_axes if axis == DATA)
    pad = functools.partial(pad_rows, multiple=layout.size(*_peers(layout)))
    padded = pad(x), pad(expert_ids, fill=-1), pad(routing_weights)
    x, expert_ids, routing_weights = gather(padded, replicas)
    local = expert_ids - rank(layout.expert_axes) * experts_per_device
    return x, jnp.where((local >= 0) & (local < experts_per_device), local, -1), routing_weights


def combine(layout: Layout, part: Array, shared: Array) -> Array:
    """Adds the devices' float32 parts of each row in rank order, and then `shared` [T, D]."""
    peers = _peers(layout)
    parts = all_to_all_rows(part, layout.expert_axes)
    total = functools.reduce(jnp.add, parts) + widen(own_rows(shared, peers))
    return gather(narrow(total, shared.dtype), peers)[: len(shared)]


def _peers(layout: Layout) -> tuple[str, ...]:
    """Returns the expert axes along which devices hold the same rows."""
    return tuple(axis for axis in layout.expert_axes if axis != DATA)
