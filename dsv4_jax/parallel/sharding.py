"""Says how the state is sharded over the mesh. A weight's sharding is in its `ParamSpec`."""

from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from dsv4_jax.parallel.layout import AXES, CONTEXT, DATA, TENSOR, AnyMesh, Layout

REPLICATED = P()
BY_REPLICA = P(DATA)  # [slots, ...] or [rows, ...]
BANKS = P(None, AXES)  # each array of an `ExpertBank`, which differs on every device
REPLICA_POOL = P(None, DATA)  # [layers, units, ...] that every context shard holds
STRIPED_POOL = P(None, (DATA, CONTEXT))  # entries and index keys
POOL_BY_HEADS = P(None, (DATA, CONTEXT), None, TENSOR)  # entries that hold several KV heads


class Ffns(NamedTuple):
    """Holds the part of `Params` that lies on the FFN devices."""

    moe: Any
    mlp: Any


def mesh_part(params: Any, layout: Layout) -> Any:
    """Returns `params` without the FFNs that have devices of their own. A draft head's stay."""
    return params.replace(moe=None, mlp=None) if layout.ffn else params


def on_mesh(specs: Any, mesh: AnyMesh) -> Any:
    """Turns a tree of partition specs into shardings on `mesh`."""
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
