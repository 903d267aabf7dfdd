"""The sharding table. What it does not name is whole on every device."""

from typing import Any

import jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.parallel.layout import CONTEXT, DATA, TENSOR, AnyMesh, Layout

WHOLE = P()
BY_REPLICA = P(DATA)  # [slots, ...] or [rows, ...]
REPLICA_POOL = P(None, DATA)  # [layers, units, ...]: windows and tails
STRIPED_POOL = P(None, (DATA, CONTEXT))  # entries and index keys
STRIPED_TABLE = P(DATA, CONTEXT)  # [slots, places]: each shard lists its own pages


def weight_specs(params: Any, config: ModelConfig, layout: Layout) -> Any:
    """A spec for each leaf of `params`.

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

    return jax.tree.map_with_path(spec, params)


def on_mesh(specs: Any, mesh: AnyMesh) -> Any:
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
