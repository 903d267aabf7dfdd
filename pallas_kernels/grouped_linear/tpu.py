from jax import Array

from pallas_kernels.formats.tpu import Lanewise
from pallas_kernels.formats.weights import Index
from pallas_kernels.tpu.matmul import matmul
from pallas_kernels.tpu.quantize import as_operand


def grouped_linear(x: Array, weight: Lanewise, layer: Index, *, quantize: bool = False) -> Array:
    by_group = x.reshape(len(x), weight.shape[1], -1)
    by_group = as_operand(by_group, weight.input_group if quantize else None)
    return matmul(by_group.reshape(x.shape), weight, layer, x.dtype)
