"""Shows the same memory as arrays on one side's mesh, and as arrays on the joint mesh.

The step takes the second form, and all else in the engine takes the first. Nothing is copied.
"""

from typing import Any

import jax
from jax import Array
from jax.sharding import Mesh, NamedSharding

from dsv4_jax.runtime.ffn_split.joint import EACH_DEVICE
from dsv4_jax.runtime.ffn_split.placeholders import Placeholders
from dsv4_jax.runtime.ffn_split.programs import joint_types

Shards = dict[jax.Device, Array]


class TwoForms:
    """Holds a tree of arrays, each of which belongs to one side.

    Assign to either form, and the other is made when it is next read. So a run of steps converts
    nothing.
    """

    def __init__(self, joint_mesh: Mesh) -> None:
        self._sharding = NamedSharding(joint_mesh, EACH_DEVICE)
        self._own: Any = None
        self._joint: Any = None  # None if `_own` is newer
        self._joint_is_newer = False
        self._placeholders: list[Shards] = []  # of each leaf, while they are known to be usable
        self._their_memory: list[Placeholders] = []

    @property
    def own(self) -> Any:
        """Returns the arrays on their own sides. After a step that failed, they are deleted."""
        if self._joint_is_newer and not any(x.is_deleted() for x in jax.tree.leaves(self._joint)):
            leaves, shardings = jax.tree.leaves(self._joint), _shardings(self._own)
            pairs = list(zip(leaves, shardings, strict=True))
            views = [side_view(*pair) for pair in pairs]
            self._own = jax.tree.unflatten(jax.tree.structure(self._own), views)
            self._placeholders = [_shards_outside(*pair) for pair in pairs]
            self._joint_is_newer = False
        return self._own

    @own.setter
    def own(self, arrays: Any) -> None:
        if arrays is not self._own or self._joint_is_newer:
            self._joint_is_newer, self._own, self._joint = False, arrays, None

    @property
    def joint(self) -> Any:
        """Returns the arrays on the joint mesh, with placeholders on the other side's devices."""
        if self._joint is None:
            leaves, tree = jax.tree.flatten(self._own)
            self._placeholders = self._placeholders or self._make_placeholders(leaves)
            self._joint = jax.tree.unflatten(tree, map(self._join, leaves, self._placeholders))
        return self._joint

    @joint.setter
    def joint(self, arrays: Any) -> None:
        self._joint, self._joint_is_newer, self._placeholders = arrays, True, []

    def renew_placeholders(self) -> None:
        """Drops the placeholders, which a step that failed may have taken with it."""
        self._own, self._joint_is_newer, self._joint, self._placeholders = self.own, False, None, []

    def _make_placeholders(self, leaves: list[Array]) -> list[Shards]:
        by_leaf: list[Shards] = [{} for _ in leaves]
        self._their_memory = []
        for device in self._sharding.mesh.local_devices:
            lacks = [i for i, x in enumerate(leaves) if device not in x.sharding.device_set]
            if lacks:
                made = Placeholders(device, [_shard_type(leaves[i]) for i in lacks])
                self._their_memory.append(made)
                for i, placeholder in zip(lacks, made.arrays, strict=True):
                    by_leaf[i][device] = placeholder
        return by_leaf

    def _join(self, x: Array, placeholders: Shards) -> Array:
        mesh, shards = self._sharding.mesh, _shards(x) | placeholders
        arrays, shape = [shards[each] for each in mesh.local_devices], joint_types(x, mesh).shape
        return jax.make_array_from_single_device_arrays(shape, self._sharding, arrays)


def side_view(joint: Array, sharding: NamedSharding) -> Array:
    """Returns the array that the shards of `joint` make on the devices of `sharding`."""
    size, shards = sharding.mesh.size, _shards(joint)
    ways = (size // n for n in sharding.shard_shape((size,) * joint.ndim))
    shape = tuple(n * count for n, count in zip(_shard_type(joint).shape, ways, strict=True))
    arrays = [shards[device] for device in sharding.mesh.local_devices]
    return jax.make_array_from_single_device_arrays(shape, sharding, arrays, dtype=joint.dtype)


def _shardings(arrays: Any) -> list[Any]:
    return [x.sharding for x in jax.tree.leaves(arrays)]


def _shard_type(x: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.sharding.shard_shape(x.shape), x.dtype)


def _shards(x: Array) -> Shards:
    return {shard.device: shard.data for shard in x.addressable_shards}


def _shards_outside(x: Array, sharding: NamedSharding) -> Shards:
    return {
        device: data for device, data in _shards(x).items() if device not in sharding.device_set
    }
