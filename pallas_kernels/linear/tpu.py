from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.formats.tpu import Lanewise
from pallas_kernels.formats.weights import Index, Plain
from pallas_kernels.tpu.matmul import matmul
from pallas_kernels.tpu.quantize import as_operand


def linear(
    x: Array, weight: Lanewise | Plain, layer: Index, *, dtype: DTypeLike | None = None
) -> Array:
    return matmul(as_operand(x, weight.input_group), weight, layer, dtype or x.dtype)
