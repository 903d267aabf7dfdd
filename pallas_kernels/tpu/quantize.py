"""Rounds a product's input through FP8 in a kernel, as XLA takes seconds to compile each shape."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.formats.numbers import FP8_MAX, FP8_SMALLEST_AMAX, power_of_two, scale_exponent
from pallas_kernels.formats.tpu import LANES
from pallas_kernels.linear.reference import as_input
from pallas_kernels.tpu.launch import Ref, iota, launch

ROWS = 128
_LEAST_NORMAL, _FRACTION_BITS = 127 - 6, 3  # of e4m3, the first as float32's exponent


def as_operand(x: Array, group: int | None) -> Array:
    """Returns the result of `as_input` in bfloat16, which holds it exactly."""
    if not group or LANES % group or x.shape[-1] % LANES:
        return as_input(x, group).astype(jnp.bfloat16)
    rows = lax.collapse(x, 1)

    def kernel(_: Any, x: Ref, out: Ref, __: Any) -> None:
        @pl.loop(0, rows.shape[1] // LANES)
        def _line(line: Array) -> None:
            lanes = pl.ds(pl.multiple_of(line * LANES, LANES), LANES)
            out[:, lanes] = _through_fp8(x[:, lanes].astype(jnp.float32), group).astype(out.dtype)

    block = pl.BlockSpec((min(ROWS, len(x)), rows.shape[1]), lambda i, _: (i, 0))
    shape = jax.ShapeDtypeStruct(rows.shape, jnp.bfloat16)
    out = launch(kernel, "quantize", (pl.cdiv(len(x), ROWS),), (), (rows, block), (shape, block))
    return out.reshape(x.shape)


def _through_fp8(x: Array, group: int) -> Array:
    """Rounds float32 [rows, 128] through FP8, with a scale for each `group` lanes."""
    lane, amax = iota(x.shape, 1), jnp.zeros_like(x)
    for first in range(0, LANES, group):
        in_group = (lane >= first) & (lane < first + group)
        amax = jnp.where(in_group, jnp.where(in_group, jnp.abs(x), 0).max(1, keepdims=True), amax)
    scale = scale_exponent(amax, FP8_SMALLEST_AMAX, FP8_MAX)
    x *= power_of_two(254 - scale)
    exponent = lax.bitcast_convert_type(x, jnp.int32) >> 23 & 255
    step = jnp.maximum(exponent, _LEAST_NORMAL) - _FRACTION_BITS
    return jnp.round(x * power_of_two(254 - step)) * power_of_two(step) * power_of_two(scale)
