"""Runs FP8 and BF16 linears on `hopper.matmul`. An FP8 linear first quantises a plain input.

Weights with scale blocks 128 wide use the FP8 tensor cores. Blocks 32 wide would stall those for a
scale after every instruction, so such weights are widened to bfloat16 instead.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.formats.activations import Operand, Quantized, Rounded, plain
from pallas_kernels.formats.weights import TILE_IN, TILE_OUT, Dense, Fp8, Index, Plain
from pallas_kernels.hopper import codes, thread
from pallas_kernels.hopper.launch import launch, like
from pallas_kernels.hopper.matmul_formats import Bf16Weights, Fp8Weights
from pallas_kernels.hopper.matmul_tiling import dense_matmul, warn_of_fallback
from pallas_kernels.hopper.matmul_widening import FINE_BLOCK, FineFp8Weights
from pallas_kernels.hopper.operands import store_rounded
from pallas_kernels.hopper.rowwise import codes_and_scales, run_blocks, run_index, store_quantized
from pallas_kernels.hopper.thread import Ref
from pallas_kernels.linear import reference

FINE = FINE_BLOCK, FINE_BLOCK
BLOCKS = (2 * TILE_OUT, TILE_IN), (TILE_OUT, TILE_IN), FINE


@jax.jit
def quantize(x: Array) -> tuple[Array, Array]:
    """Quantises [T, in] to e4m3 [T, in] and float32 scales [in / 128, T rounded up]."""

    def kernel(block: Array, x: Ref, *out: Ref) -> None:
        location = run_index(block, *x.shape)
        store_quantized(out, location, codes.load_floats(x, location.row, location.column))

    return launch("quantize", kernel, x, grid=run_blocks(*x.shape), out=codes_and_scales(*x.shape))


def as_fp8(x: Operand) -> tuple[Array, Array]:
    """Returns the FP8 codes and scales of x, and runs `quantize` only if x lacks them."""
    return (x.codes, x.scales) if isinstance(x, Quantized) else quantize(plain(x))


def through_fp8(x: Array, group: int) -> Array:
    """Rounds [T, in] to FP8 and back."""

    def kernel(block: Array, x: Ref, out: Ref) -> None:
        row, column, real = run_index(block, *x.shape)
        run = codes.to_bf16(codes.through_fp8(codes.load_floats(x, row, column), group))
        thread.store(out, row, column, value=run, when=real)

    grid, out = run_blocks(*x.shape), [like(x.shape, x.dtype)]
    return launch("through_fp8", kernel, x, grid=grid, out=out)[0]


def as_rounded(x: Operand) -> Array:
    """Returns `Rounded.permuted` of x, and runs a kernel only if x lacks it."""
    if isinstance(x, Rounded):
        return x.permuted

    def kernel(block: Array, x: Ref, out: Ref) -> None:
        location = run_index(block, *x.shape)
        store_rounded(out, location, codes.load_floats(x, location.row, location.column))

    x = plain(x)
    grid, out = run_blocks(*x.shape), [like(x.shape, x.dtype)]
    return launch("through_fp8", kernel, x, grid=grid, out=out)[0]


def quantized_linear(x: Array, scales: Array, weight: Fp8, layer: Index, dtype: DTypeLike) -> Array:
    """Multiplies the codes and scales that `quantize` returns by an FP8 weight."""
    weights = Fp8Weights(weight, scales)
    return dense_matmul("linear_fp8", x, weights, layer, dtype)[:, : weights.rows]


def takes(weight: Dense) -> bool:
    """Says whether the kernels support this weight's type, shape and scale blocks."""
    rows, columns = weight.shape[-2:]
    is_bf16 = isinstance(weight, Plain) and weight.values.dtype == jnp.uint16
    known = is_bf16 or (isinstance(weight, Fp8) and weight.block in BLOCKS)
    return known and rows % 8 == 0 and columns % (TILE_IN // 2) == 0 and columns >= TILE_IN


def _padded(x: Array, weight: Fp8, layer: Index) -> tuple[Array, Fp8]:
    """Pads x and a copy of one layer with zeros, since TMA moves FP8 only in whole steps."""

    def pad(x: Array, step: int) -> Array:
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % step)])

    scales = pad(weight.scales[layer], TILE_IN // weight.block[1])[None]
    return pad(x, TILE_IN), weight.replace(
        codes=pad(weight.codes[layer], TILE_IN)[None], scales=scales
    )


@jax.jit(static_argnames="dtype")
def linear(
    operand: Operand, weight: Dense, layer: Index, *, dtype: DTypeLike | None = None
) -> Array:
    """Multiplies [T, in] by one layer of `weight`, or runs the reference if no kernel takes it."""
    x = plain(operand)
    rows, dtype = weight.shape[1], dtype or x.dtype
    if not takes(weight):
        warn_of_fallback("linear", weight)
        return reference.linear(x, weight, layer, dtype=dtype)
    if not isinstance(weight, Fp8):
        return dense_matmul("linear_bf16", x, Bf16Weights(weight.values), layer, dtype)[:, :rows]
    if x.shape[1] % TILE_IN:
        return linear(*_padded(x, weight, layer), 0, dtype=dtype)
    if weight.block == FINE:
        x = as_rounded(operand)
        return dense_matmul("linear_fp8_fine", x, FineFp8Weights(weight), layer, dtype)[:, :rows]
    return quantized_linear(*as_fp8(operand), weight, layer, dtype)
