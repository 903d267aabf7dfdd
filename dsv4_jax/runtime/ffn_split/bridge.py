"""Moves rows between the two sides, without waiting for them."""

from functools import partial
from typing import Any

import jax
from jax import Array
from jax.sharding import Mesh, NamedSharding

from dsv4_jax.parallel.sharding import BY_DEVICE


class Bridge:
    """The attention devices form lanes, each with one device for each FFN device.

    Between meshes of unequal size `device_put` would block the host, and between hosts it fails.
    """

    def __init__(self, mesh: Mesh, ffn_mesh: Mesh) -> None:
        self._near, self._far = NamedSharding(mesh, BY_DEVICE), NamedSharding(ffn_mesh, BY_DEVICE)
        self._lanes = [
            NamedSharding(Mesh(devices, mesh.axis_names, mesh.axis_types), BY_DEVICE)
            for devices in mesh.devices.reshape(-1, *ffn_mesh.devices.shape)
        ]

    def send(self, arrays: Any) -> list[Any]:
        """From each attention device's own rows, to a tree on the FFN devices for each lane."""
        by_lane = [jax.tree.map(partial(_view, lane), arrays) for lane in self._lanes]
        return jax.device_put(by_lane, self._far)

    def receive(self, by_lane: list[Any]) -> Any:
        """The inverse."""
        return jax.tree.map(partial(_view, self._near), *jax.device_put(by_lane, self._lanes))


def _view(sharding: NamedSharding, *arrays: Array) -> Array:
    """One array of those shards that lie on the sharding's devices. It shares their memory."""
    first, devices = arrays[0], sharding.device_set
    shards = [each.data for x in arrays for each in x.addressable_shards if each.device in devices]
    shape = len(first) // first.sharding.num_devices * len(devices), *first.shape[1:]
    return jax.make_array_from_single_device_arrays(shape, sharding, shards, dtype=first.dtype)
