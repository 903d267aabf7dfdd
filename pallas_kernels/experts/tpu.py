"""Computes routed experts: XLA groups rows into tiles of one expert each, for `tpu.matmul`.

Only the experts that some token chose are read. There is room for every choice to fall on this
device, but the tiles go through in rounds, and only as many rounds run as are filled.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.formats.numbers import narrow, widen
from pallas_kernels.formats.tpu import Lanewise, round_up
from pallas_kernels.formats.weights import Index
from pallas_kernels.swiglu.reference import activate
from pallas_kernels.tpu.matmul import matmul, row_tile
from pallas_kernels.tpu.quantize import as_operand

ROUND_ROWS = 2048
TOKENS_PER_EXPERT_ROW = 32  # about one token in so many chooses a given expert of a released model


def experts(
    x: Array, chosen: Array, weights: Array, shared: Array | None, *rest: Any, limit: float
) -> Array:
    return add_expert_outputs(*expert_outputs(x, chosen, weights, *rest, limit=limit), shared)


def add_expert_outputs(outputs: Array, row_of: Array, shared: Array | None) -> Array:
    def add(total: Array, row: Array) -> tuple[Array, None]:
        return total + jnp.where(row[:, None] < 0, 0, widen(outputs[row])), None

    routed, _ = lax.scan(add, jnp.zeros((len(row_of), outputs.shape[1]), jnp.float32), row_of.T)
    return narrow(routed if shared is None else routed + widen(shared), outputs.dtype)


def expert_outputs(
    x: Array,
    chosen: Array,
    weights: Array,
    gate_up: Lanewise,
    down: Lanewise,
    layer: Index,
    *,
    limit: float,
    devices: int = 1,
) -> tuple[Array, Array]:
    (tokens, k), local_experts, dtype = chosen.shape, gate_up.shape[1], x.dtype
    chosen, weights = chosen.T.ravel(), weights.T.ravel()  # tokens stay along the lanes
    tile = row_tile(-(-tokens // TOKENS_PER_EXPERT_ROW))
    most_tiles = min(chosen.size, (chosen.size + local_experts * (tile - 1)) // tile)
    at_once = min(most_tiles, ROUND_ROWS // tile)
    room = round_up(most_tiles, at_once) * tile

    # Each expert's rows start a tile. They are counted, since a sort takes long to compile.
    is_expert = chosen == jnp.arange(local_experts)[:, None]
    tiles = -(-is_expert.sum(1) // tile)
    ends = tiles.cumsum()
    by_expert = (ends - tiles)[:, None] * tile + is_expert.cumsum(1) - 1
    tiled_rows = jnp.where(is_expert, by_expert, 0).sum(0)
    # A tile's unused rows repeat the first choice, and nothing reads their outputs.
    targets = jnp.where(chosen < 0, room, tiled_rows)
    choices = jnp.zeros(room, jnp.int32).at[targets].set(jnp.arange(chosen.size), mode="drop")
    x = as_operand(x, gate_up.input_group)

    def run(round_index: Array, outputs: Array) -> Array:
        first = round_index * at_once
        tile_index = first + jnp.arange(at_once)
        matrices = (tile_index[:, None] >= ends[:-1]).sum(1)
        schedule = matrices, jnp.minimum(ends[-1] - first, at_once)
        choice = choices.reshape(-1, at_once * tile)[round_index]
        both = matmul(x[choice % tokens], gate_up, layer, dtype, schedule)
        gate, up = jnp.split(widen(both), 2, axis=-1)
        hidden = narrow(weights[choice, None] * activate(gate, up, limit), dtype)
        out = matmul(as_operand(hidden, down.input_group), down, layer, dtype, schedule)
        return lax.dynamic_update_slice_in_dim(outputs, out, first * tile, 0)

    outputs = lax.empty((room, x.shape[1]), dtype)
    outputs = lax.fori_loop(0, -(-ends[-1] // at_once), run, outputs)
    return outputs, jnp.where(chosen < 0, -1, tiled_rows).reshape(k, tokens).T
