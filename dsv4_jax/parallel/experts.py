"""Takes rows to the devices that hold their experts, and brings each expert's output back.

Outputs return one by one, rounded as on one device, and the row's owner adds them in the order in
which they were chosen. There is room for every row to choose one device, so none is ever dropped.
Of N devices, each has T rows of its own.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from dsv4_jax.parallel.collectives import Axes, all_to_all
from pallas_kernels.ops import Ops


class Dispatched(NamedTuple):
    """Holds the rows that chose this device's experts: room for T from each device, in turn."""

    x: Array  # [N * T, D], undefined in unused rows
    chosen: Array  # [N * T, k]: the device numbers its own experts from 0, and all others are -1
    weights: Array  # [N * T, k]


class Exchange:
    """Moves one layer's rows and outputs between the devices of `axes`."""

    def __init__(self, ops: Ops, axes: Axes, chosen: Array, experts: int, held: int) -> None:
        """`chosen` [T, k] are ids among all the `experts`, of which each device has `held`."""
        self.ops, self.axes, self.chosen, self.held = ops, axes, chosen, held
        self.devices, (self.rows, self.k) = experts // held, chosen.shape
        self.is_on = chosen // held == jnp.arange(self.devices)[:, None, None]  # [N, T, k]
        self.visiting = 1 - math.comb(experts - held, self.k) / math.comb(experts, self.k)

    def dispatch(self, x: Array, weights: Array) -> Dispatched:
        """Sends each row of x [T, D] once to each device that has any of its experts."""
        visits, shape = self.is_on.any(2), self.is_on.shape
        ids = jnp.where(self.is_on, self.chosen % self.held, -1)
        weight_bits = jnp.broadcast_to(lax.bitcast_convert_type(weights, jnp.int32), shape)
        routes = _compact(jnp.concatenate([ids, weight_bits], axis=2), visits)
        ids, weight_bits = jnp.split(all_to_all(routes, self.axes), 2, axis=2)
        leaving = _compact(jnp.broadcast_to(jnp.arange(self.rows), visits.shape), visits)
        arriving, usual = (ids >= 0).any(2).sum(1), self.rows * self.visiting
        x = self.ops.send_rows(x, leaving, arriving, axes=self.axes, usual=usual)
        weights = jnp.where(ids < 0, 0, lax.bitcast_convert_type(weight_bits, jnp.float32))
        return Dispatched(*(lax.collapse(each, 0, 2) for each in (x, ids, weights)))

    def collect(self, outputs: Array, row_of: Array) -> tuple[Array, Array]:
        """Turns `Ops.expert_outputs` of the dispatched rows into that of this device's own rows."""
        pairs = self.rows * self.k
        row_of, is_on = row_of.reshape(-1, pairs), self.is_on.reshape(-1, pairs)
        leaving, usual = _compact(row_of, row_of >= 0), pairs / self.devices
        outputs = self.ops.send_rows(outputs, leaving, is_on.sum(1), axes=self.axes, usual=usual)
        # Both directions keep the order, so a device's n-th output is for the n-th choice of it.
        ends = pairs * jnp.arange(self.devices)[:, None] + is_on.cumsum(1)
        row_of = jnp.where(is_on, ends, 0).sum(0) - 1
        return lax.collapse(outputs, 0, 2), row_of.reshape(self.chosen.shape)


def _compact(values: Array, keep: Array) -> Array:
    """Moves the `values` [N, M, ...] to `keep` [N, M] to the front of their block, before -1s."""
    place = jnp.arange(len(keep))[:, None], jnp.where(keep, keep.cumsum(1) - 1, keep.shape[1])
    return jnp.full_like(values, -1).at[place].set(values, mode="drop")
