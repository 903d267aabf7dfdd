"""Moves rows between the attention devices and the FFN devices, without waiting for them."""

from functools import partial
from typing import Any

import jax
from jax import Array
from jax.sharding import Mesh, NamedSharding

from dsv4_jax.parallel.sharding import BY_DEVICE


class Bridge:
    """Transfers arrays in lanes: groups of attention devices, each as large as the FFN mesh.

    Between meshes of unequal size `device_put` would block the host, and between hosts it fails.
    """

    def __init__(self, mesh: Mesh, ffn_mesh: Mesh) -> None:
        self._attention = NamedSharding(mesh, BY_DEVICE)
        self._ffn = NamedSharding(ffn_mesh, BY_DEVICE)
        self._lanes = [
            NamedSharding(Mesh(devices, mesh.axis_names, mesh.axis_types), BY_DEVICE)
            for devices in mesh.devices.reshape(-1, *ffn_mesh.devices.shape)
        ]

    def send(self, arrays: Any) -> list[Any]:
        """Sends each attention device's rows to the FFN devices, as one tree for each lane."""
        by_lane = [jax.tree.map(partial(_view, lane), arrays) for lane in self._lanes]
        return jax.device_put(by_lane, self._ffn)

    def receive(self, by_lane: list[Any]) -> Any:
        """Brings each lane's tree back from the FFN devices, and joins them into one."""
        return jax.tree.map(partial(_view, self._attention), *jax.device_put(by_lane, self._lanes))


def _view(sharding: NamedSharding, *arrays: Array) -> Array:
    """Joins the shards of `arrays` that lie on the sharding's devices, without copying them."""
    first, devices = arrays[0], sharding.device_set
    shards = [part.data for x in arrays for part in x.addressable_shards if part.device in devices]
    shape = len(first) // first.sharding.num_devices * len(devices), *first.shape[1:]
    return jax.make_array_from_single_device_arrays(shape, sharding, shards, dtype=first.dtype)
