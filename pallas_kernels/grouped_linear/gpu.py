"""Runs the block-diagonal projection on `hopper.matmul`, widening the weight in registers."""

import jax
from jax import Array

from pallas_kernels.formats.weights import Index, Tiled
from pallas_kernels.grouped_linear import reference
from pallas_kernels.hopper.matmul_tiling import dense_matmul, warn_of_fallback
from pallas_kernels.hopper.matmul_widening import TiledWeights
from pallas_kernels.linear.gpu import through_fp8


@jax.jit(static_argnames="quantize")
def grouped_linear(x: Array, weight: Tiled, layer: Index, *, quantize: bool = False) -> Array:
    """Multiplies each of the G slices of x [T, G * in] by its matrix. Returns [T, G * out]."""
    if not TiledWeights.takes(weight):
        warn_of_fallback("grouped_linear", weight)
        return reference.grouped_linear(x, weight, layer, quantize=quantize)
    if quantize and weight.input_group:
        x = through_fp8(x, weight.input_group)
    return dense_matmul("grouped_linear", x, TiledWeights(weight), layer, x.dtype)
