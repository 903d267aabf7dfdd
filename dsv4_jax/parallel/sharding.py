"""The sharding table. What it does not name is whole on every device."""

from typing import Any

import jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.parallel.layout import AXES, CONTEXT, DATA, TENSOR, AnyMesh, Layout

WHOLE = P()
BY_REPLICA = P(DATA)  # [slots, ...] or [rows, ...]
BY_DEVICE = P(AXES)  # [rows, ...] that pass between programs, and may differ on every device
REPLICA_POOL = P(None, DATA)  # [layers, units, ...]: windows and tails
STRIPED_POOL = P(None, (DATA, CONTEXT))  # entries and index keys
STRIPED_TABLE = P(DATA, CONTEXT)  # [slots, places]: each shard lists its own pages


def weight_specs(params: Any, config: ModelConfig, layout: Layout) -> Any:
    """A spec for each leaf of `params` that lies on the layout's mesh.

    A stack [layers, n, ...] is cut only along n: by experts, heads or outputs. No product is cut
    along its sum, so tensor parallelism gathers and never adds.
    """
    tensor = layout.split(TENSOR)
    whole_blocks = config.hidden_size % (config.release.block[0] * layout.tensor) == 0
    table = {
        "attention.query_up": tensor,
        "attention.sinks": tensor,
        "attention.output_down": tensor,
        "attention.heads": tensor,
        "attention.output_up": tensor if whole_blocks else (),
        "head": tensor,
        "moe.gate_up": layout.expert_axes,
        "moe.down": layout.expert_axes,
    }

    def spec(path: Any, _: Any) -> P:
        name = jax.tree_util.keystr(path, simple=True, separator=".") + "."
        name = name.removeprefix("draft.blocks.")
        axes = next((axes for owner, axes in table.items() if name.startswith(owner + ".")), ())
        return P(None, axes) if axes else WHOLE

    return jax.tree.map_with_path(spec, mesh_part(params, layout))


def mesh_part(params: Any, layout: Layout) -> Any:
    """Without the FFNs, if they have devices of their own. A draft head keeps its own."""
    return params.replace(moe=None, mlp=None) if layout.ffn else params


def weight_shardings(
    params: Any, config: ModelConfig, layout: Layout, mesh: AnyMesh, ffn_mesh: AnyMesh | None = None
) -> Any:
    """A sharding for each leaf of `params`."""
    shardings = on_mesh(weight_specs(params, config, layout), mesh)
    if not layout.ffn:
        return shardings
    assert ffn_mesh
    apart = weight_shardings(params, config, layout.ffn_side, ffn_mesh)
    return shardings.replace(moe=apart.moe, mlp=apart.mlp)


def on_mesh(specs: Any, mesh: AnyMesh) -> Any:
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
