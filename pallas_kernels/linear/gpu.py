"""FP8 and BF16 linears on `hopper.matmul`. An FP8 one first quantises a plain input.

Blocks 128 wide go to the FP8 tensor cores. Those 32 wide would stop them for a scale at every
instruction, so they are widened to bfloat16 instead.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.formats.activations import Operand, Quantized, plain
from pallas_kernels.formats.weights import TILE_IN, TILE_OUT, Dense, Fp8, Index
from pallas_kernels.hopper import codes, thread
from pallas_kernels.hopper.fallback import warn_of_fallback
from pallas_kernels.hopper.launch import launch, like
from pallas_kernels.hopper.matmul_formats import Bf16Weights, Fp8Weights
from pallas_kernels.hopper.matmul_tiling import dense_matmul
from pallas_kernels.hopper.matmul_widening import FINE_BLOCK, FineFp8Weights
from pallas_kernels.hopper.quantized import codes_and_scales, store_quantized
from pallas_kernels.hopper.rowwise import run_blocks, run_place
from pallas_kernels.hopper.thread import Ref
from pallas_kernels.linear import reference

FINE = FINE_BLOCK, FINE_BLOCK
BLOCKS = (2 * TILE_OUT, TILE_IN), (TILE_OUT, TILE_IN), FINE


@jax.jit
def quantize(x: Array) -> tuple[Array, Array]:
    """[T, in] -> e4m3 [T, in] and float32 scales [in / 128, T rounded up]."""

    def kernel(block: Array, x: Ref, *out: Ref) -> None:
        place = run_place(block, *x.shape)
        store_quantized(out, place, codes.load_floats(x, place.row, place.column))

    return launch("quantize", kernel, x, grid=run_blocks(*x.shape), out=codes_and_scales(*x.shape))


def as_fp8(x: Operand) -> tuple[Array, Array]:
    """Returns what `quantize` would, and spares its kernel if that is known."""
    return (x.codes, x.scales) if isinstance(x, Quantized) else quantize(x)


def through_fp8(x: Array, group: int, *, dealt: bool = False) -> Array:
    """[T, in] rounded through FP8 and back; if `dealt`, in the order of `FineFp8Weights`."""

    def kernel(block: Array, x: Ref, out: Ref) -> None:
        row, column, real = run_place(block, *x.shape)
        run = codes.to_bf16(codes.through_fp8(codes.load_floats(x, row, column), group))
        if dealt:
            for i, pair in enumerate(thread.split(run, jnp.uint32)):
                place = FineFp8Weights.dealt_column(column + 2 * i)
                thread.store(out, row, place, value=pair, when=real)
        else:
            thread.store(out, row, column, value=run, when=real)

    grid, out = run_blocks(*x.shape), [like(x.shape, x.dtype)]
    return launch("through_fp8", kernel, x, grid=grid, out=out)[0]


def quantized_linear(x: Array, scales: Array, weight: Fp8, layer: Index, dtype: DTypeLike) -> Array:
    """On the results of `quantize`."""
    weights = Fp8Weights(weight, scales)
    return dense_matmul("linear_fp8", x, weights, layer, dtype)[:, : weights.rows]


def takes(weight: Dense) -> bool:
    rows, columns = weight.shape[-2:]
    known = weight.block in BLOCKS if isinstance(weight, Fp8) else weight.values.dtype == jnp.uint16
    return known and rows % 8 == 0 and columns % TILE_IN == 0


@partial(jax.jit, static_argnames="dtype")
def linear(given: Operand, weight: Dense, layer: Index, *, dtype: DTypeLike | None = None) -> Array:
    x = plain(given)
    rows, dtype = weight.shape[1], dtype or x.dtype
    if not takes(weight):
        warn_of_fallback("linear", weight)
        return reference.linear(x, weight, layer, dtype=dtype)
    if not isinstance(weight, Fp8):
        return dense_matmul("linear_bf16", x, Bf16Weights(weight.values), layer, dtype)[:, :rows]
    if weight.block == FINE:
        x = through_fp8(x, FINE_BLOCK, dealt=True)
        return dense_matmul("linear_fp8_fine", x, FineFp8Weights(weight), layer, dtype)[:, :rows]
    return quantized_linear(*as_fp8(given), weight, layer, dtype)
