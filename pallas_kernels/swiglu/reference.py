import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.formats.numbers import narrow, widen
from pallas_kernels.tiling import RowMap, in_fixed_tiles


def activate(gate: Array, up: Array, limit: float) -> Array:
    """Returns silu(gate) * up in float32, with `up` clamped on both sides and `gate` from above."""
    return jax.nn.silu(jnp.minimum(gate, limit)) * jnp.clip(up, -limit, limit)


@jax.jit(static_argnames=("limit", "group", "over"))
def swiglu(
    gate_up: Array,  # [T, 2F], whose first half is the gate
    *,
    limit: float,
    group: int | None = None,  # the `input_group` of the linear that reads the result
    over: RowMap = in_fixed_tiles,
) -> Array:
    """Applies the activation, and returns [T, F]. A kernel may also return its FP8 form."""

    def rows(gate_up: Array) -> Array:
        gate, up = jnp.split(widen(gate_up), 2, axis=-1)
        return narrow(activate(gate, up, limit), gate_up.dtype)

    return over(rows, gate_up)
