"""Runs the block-diagonal projection on `hopper.matmul`, widening the weight in registers."""

import jax
from jax import Array

from pallas_kernels.formats.weights import Index, Tiled
from pallas_kernels.grouped_linear import reference
from pallas_kernels.hopper.matmul import Tiles, matmul
from pallas_kernels.hopper.matmul_tiling import dense_matmul, warn_of_fallback
from pallas_kernels.hopper.matmul_widening import TiledWeights
from pallas_kernels.hopper.thread import MULTIPROCESSORS
from pallas_kernels.linear.gpu import through_fp8

WIDE = Tiles(256, consumers=2)  # widens FP8 half as often as the usual tile of its area


def _suits_wide_tiles(tokens: int, weight: Tiled) -> bool:
    """Says whether the weight needs widening, and whole `WIDE` tiles would fill the GPU."""
    _, groups, rows, _ = weight.shape
    whole = tokens % WIDE.tokens == 0 and rows % WIDE.rows == 0
    tiles = tokens // WIDE.tokens * groups * rows // WIDE.rows
    return weight.bits == 8 and whole and tiles >= 2 * MULTIPROCESSORS


@jax.jit(static_argnames="quantize")
def grouped_linear(x: Array, weight: Tiled, layer: Index, *, quantize: bool = False) -> Array:
    """Multiplies each of the G slices of x [T, G * in] by its matrix. Returns [T, G * out]."""
    if not TiledWeights.takes(weight):
        warn_of_fallback("grouped_linear", weight)
        return reference.grouped_linear(x, weight, layer, quantize=quantize)
    if quantize and weight.input_group:
        x = through_fp8(x, weight.input_group)
    if _suits_wide_tiles(len(x), weight):
        return matmul("grouped_linear", x, TiledWeights(weight), layer, WIDE, x.dtype)
    return dense_matmul("grouped_linear", x, TiledWeights(weight), layer, x.dtype)
