"""Takes a parameter apart into the shards that this process holds, and puts it together."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding

from dsv4_jax.families.tensors.spec import ParamSpec
from dsv4_jax.model.params import Params
from dsv4_jax.parallel.layout import AnyMesh, Layout
from dsv4_jax.parallel.sharding import REPLICATED, mesh_part, on_mesh


def weight_specs(description: Params, layout: Layout) -> Params:
    """Returns a `PartitionSpec` for each parameter that lies on the layout's mesh."""
    return jax.tree.map(
        lambda leaf: leaf.partition(layout) if isinstance(leaf, ParamSpec) else REPLICATED,
        mesh_part(description, layout),
    )


def weight_shardings(
    description: Params, layout: Layout, mesh: AnyMesh, ffn_mesh: AnyMesh | None = None
) -> Params:
    """Returns a sharding for each parameter, on `ffn_mesh` for FFNs that have their own devices."""
    shardings = on_mesh(weight_specs(description, layout), mesh)
    if not layout.ffn:
        return shardings
    assert ffn_mesh
    apart = weight_shardings(description, layout.ffn_side, ffn_mesh)
    return shardings.replace(moe=apart.moe, mlp=apart.mlp)


def local_shards(spec: ParamSpec, sharding: NamedSharding) -> dict[ParamSpec, list[jax.Device]]:
    """Returns each distinct local shard as a spec, with the devices that hold a copy of it."""
    holders: dict[range, list[jax.Device]] = {}
    for device, index in sharding.addressable_devices_indices_map(spec.shape).items():
        assert index
        holders.setdefault(range(spec.shape[1])[index[1]], []).append(device)
    return {spec.shard(span): devices for span, devices in holders.items()}


def by_device(param: Any) -> dict[jax.Device, Any]:
    """Returns this process's shards of a parameter or a whole tree, by device, without copying.

    A leaf that a device does not hold is None.
    """
    leaves, tree = jax.tree.flatten(param)
    shards = [{shard.device: shard.data for shard in x.addressable_shards} for x in leaves]
    devices = dict.fromkeys(device for held in shards for device in held)
    return {d: jax.tree.unflatten(tree, [held.get(d) for held in shards]) for d in devices}


def join(shards: Mapping[jax.Device, Any], sharding: NamedSharding) -> Any:
    """Assembles each device's shards into sharded arrays, which undoes `by_device`."""
    size = sharding.mesh.size
    count = size // sharding.shard_shape((1, size))[1]

    def whole(*arrays: Array) -> Array:
        shape = tuple(n * count if axis == 1 else n for axis, n in enumerate(arrays[0].shape))
        return jax.make_array_from_single_device_arrays(shape, sharding, list(arrays))

    return jax.tree.map(whole, *shards.values())


def elsewhere(abstract: Any, sharding: NamedSharding) -> Any:
    """Returns a parameter with no local shards, because only other processes hold it."""
    assemble = partial(jax.make_array_from_single_device_arrays, sharding=sharding, arrays=[])
    return jax.tree.map(lambda x: assemble(x.shape, dtype=x.dtype), abstract)


def abstract_on(sharding: NamedSharding, arrays: Any) -> Any:
    """Returns abstract arrays with the shapes and dtypes of `arrays`, and with `sharding`."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arrays)


def from_host(values: np.ndarray, sharding: NamedSharding) -> Array:
    """Shards a host array. Unlike `jax.device_put`, it does not compare the array between hosts."""
    return jax.make_array_from_callback(values.shape, sharding, values.__getitem__, values.dtype)
