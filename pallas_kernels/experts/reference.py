from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array, lax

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
    shared: Array,  # [T, D]
    gate_up: Grouped,  # [layers, E, 2F, D]
    down: Grouped,  # [layers, E, D, F]
    layer: Index,
    *,
    limit: float,
    slots: Array | None = None,  # [E] int32: where each expert is, if not at its own number
) -> Array:
    """Returns the chosen experts' weighted outputs, added in the order given, plus `shared`."""
    routed = experts_part(x, chosen, weights, gate_up, down, layer, limit=limit, slots=slots)
    return narrow(routed + widen(shared), plain(x).dtype)


@jax.jit(static_argnames="limit")
def experts_part(
    operand: Operand,
    chosen: Array,
    weights: Array,
    gate_up: Grouped,
    down: Grouped,
    layer: Index,
    *,
    limit: float,
    slots: Array | None = None,
) -> Array:
    """Returns the routed experts' weighted sum in float32, to add to other devices' parts."""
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
    _, outputs = lax.while_loop(lambda carry: carry[0] < tokens * k, run_expert, start)
    return reduce(jnp.add, outputs.reshape(tokens, k, -1).swapaxes(0, 1))
