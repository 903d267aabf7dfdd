"""Says how the state lies on the mesh. Each weight says so itself, in its `ParamSpec`."""

from typing import Any

import jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from dsv4_jax.parallel.layout import AXES, CONTEXT, DATA, AnyMesh, Layout

WHOLE = P()
BY_REPLICA = P(DATA)  # [slots, ...] or [rows, ...]
BY_DEVICE = P(AXES)  # [rows, ...] that pass between programs, and may differ on every device
BANKS = P(None, AXES)  # each array of an `ExpertBank`, which differs on every device
REPLICA_POOL = P(None, DATA)  # [layers, units, ...]: windows and tails
STRIPED_POOL = P(None, (DATA, CONTEXT))  # entries and index keys
STRIPED_TABLE = P(DATA, CONTEXT)  # [slots, places]: each shard lists its own pages


def mesh_part(params: Any, layout: Layout) -> Any:
    """Without the FFNs, if they have devices of their own. A draft head keeps its own."""
    return params.replace(moe=None, mlp=None) if layout.ffn else params


def on_mesh(specs: Any, mesh: AnyMesh) -> Any:
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
