from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.formats.activations import Operand, plain
from pallas_kernels.formats.numbers import narrow, rounded, widen
from pallas_kernels.formats.weights import Grouped, Index
from pallas_kernels.linear.reference import project
from pallas_kernels.swiglu.reference import activate
from pallas_kernels.tiling import TILE_ROWS


@jax.jit(static_argnames="limit")
def experts(
    x: Operand,  # [T, D]
    chosen: Array,  # [T, k] int32; -1 chooses nothing
    weights: Array,  # [T, k] float32
    shared: Array | None,  # [T, D]
    gate_up: Grouped,  # [layers, E, 2F, D]
    down: Grouped,  # [layers, E, D, F]
    layer: Index,
    *,
    limit: float,
    slots: Array | None = None,  # [E] int32: where each expert is, if not at its own number
) -> Array:
    """Returns the chosen experts' weighted outputs, added in the order given, plus `shared`."""
    outputs = _weighted_outputs(x, chosen, weights, gate_up, down, layer, limit, slots)
    return _add(outputs.reshape(*chosen.shape, -1), shared, plain(x).dtype)


@jax.jit(static_argnames=("limit", "devices"))
def expert_outputs(
    x: Operand,
    chosen: Array,
    weights: Array,
    gate_up: Grouped,
    down: Grouped,
    layer: Index,
    *,
    limit: float,
    slots: Array | None = None,
    devices: int = 1,  # about one choice in so many is not -1. It affects only speed
) -> tuple[Array, Array]:
    """Computes the first half of `experts`, for rows whose other experts are on other devices.

    Returns the weighted outputs [rows, D] in x's dtype, and each choice's row [T, k], or -1.
    """
    outputs = _weighted_outputs(x, chosen, weights, gate_up, down, layer, limit, slots)
    row_of = jnp.where(chosen < 0, -1, jnp.arange(chosen.size).reshape(chosen.shape))
    return narrow(outputs, plain(x).dtype), row_of


@jax.jit
def add_expert_outputs(outputs: Array, row_of: Array, shared: Array | None) -> Array:
    """Computes the second half of `experts`: adds each token's outputs in order, then `shared`."""
    return _add(jnp.where(row_of[..., None] < 0, 0, widen(outputs[row_of])), shared, outputs.dtype)


def _add(outputs: Array, shared: Array | None, dtype: DTypeLike) -> Array:
    routed = reduce(jnp.add, outputs.swapaxes(0, 1))
    return narrow(routed if shared is None else routed + widen(shared), dtype)


def _weighted_outputs(
    operand: Operand,
    chosen: Array,
    weights: Array,
    gate_up: Grouped,
    down: Grouped,
    layer: Index,
    limit: float,
    slots: Array | None,
) -> Array:
    """Returns each choice's rounded output in float32 [T * k, D], or zeros where it is -1."""
    if slots is not None:
        chosen = jnp.where(chosen < 0, -1, slots[chosen])
    x = plain(operand)
    (tokens, k), dtype = chosen.shape, x.dtype
    order = jnp.argsort(chosen.ravel())
    sorted_experts = jnp.append(chosen.ravel()[order], gate_up.shape[1])

    def run_expert(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        first, outputs = carry
        expert = sorted_experts[first]
        end = jnp.sum(sorted_experts <= expert)
        gate_up_matrix = rounded(gate_up.expand(layer, expert), dtype)
        down_matrix = rounded(down.expand(layer, expert), dtype)

        def run_tile(tile: Array, outputs: Array) -> Array:
            index = first + tile * TILE_ROWS + jnp.arange(TILE_ROWS)
            choice = order[index]
            both = rounded(project(x[choice // k], gate_up_matrix, gate_up.input_group), dtype)
            gate, up = jnp.split(both, 2, axis=-1)
            hidden = narrow(weights.ravel()[choice, None] * activate(gate, up, limit), dtype)
            out = rounded(project(hidden, down_matrix, down.input_group), dtype)
            return outputs.at[jnp.where(index < end, choice, tokens * k)].set(out, mode="drop")

        return end, lax.fori_loop(0, -(-(end - first) // TILE_ROWS), run_tile, outputs)

    start = jnp.sum(sorted_experts < 0), jnp.zeros((tokens * k, x.shape[1]), jnp.float32)
    return lax.while_loop(lambda carry: carry[0] < tokens * k, run_expert, start)[1]
