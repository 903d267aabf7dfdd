"""Lets a kernel store its result in the form that the next linear multiplies, too.

That spares the linear a kernel. The form follows the linear's `input_group`.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from pallas_kernels.formats.activations import Quantized, Rounded, plain
from pallas_kernels.formats.numbers import ACTIVATION_GROUP
from pallas_kernels.hopper import codes, thread
from pallas_kernels.hopper.launch import like
from pallas_kernels.hopper.matmul_widening import FINE_BLOCK, FineFp8Weights
from pallas_kernels.hopper.rowwise import Place, codes_and_scales, store_quantized
from pallas_kernels.hopper.thread import Ref, Vector


def operand_like(tokens: int, width: int, group: int | None) -> Any:
    """Describes a kernel's output [T, width] as the `Operand` for linears with that input group."""
    values: Any = like((tokens, width), jnp.bfloat16)
    if width % ACTIVATION_GROUP or group not in (ACTIVATION_GROUP, FINE_BLOCK):
        return values
    fp8: Any = codes_and_scales(tokens, width)
    return Rounded(values, values) if group == FINE_BLOCK else Quantized(values, *fp8)


def store_operand(out: Any, place: Place, run: Vector) -> None:
    """Stores a bfloat16 run in every form that `operand_like` has described."""
    thread.store(plain(out), place.row, place.column, value=run, when=place.real)
    if isinstance(out, Quantized):
        store_quantized((out.codes, out.scales), place, run.astype(jnp.float32))
    elif isinstance(out, Rounded):
        store_rounded(out.permuted, place, run.astype(jnp.float32))


def store_rounded(out: Ref, place: Place, run: Array) -> None:
    """Rounds a run to FP8 and back, and stores it where `FineFp8Weights` expects its columns."""
    rounded = codes.to_bf16(codes.through_fp8(run, FINE_BLOCK))
    for i, pair in enumerate(thread.split(rounded, jnp.uint32)):
        column = FineFp8Weights.permuted_column(place.column + 2 * i)
        thread.store(out, place.row, column, value=pair, when=place.real)
