from jax import Array

from pallas_kernels.formats.tpu import Lanewise
from pallas_kernels.formats.weights import Index
from pallas_kernels.tpu.matmul import matmul
from pallas_kernels.tpu.quantize import as_operand


def grouped_linear(x: Array, weight: Lanewise, layer: Index, *, quantize: bool = False) -> Array:
    runs = x.reshape(len(x), weight.shape[1], -1)
    runs = as_operand(runs, weight.input_group if quantize else None)
    return matmul(runs.reshape(x.shape), weight, layer, x.dtype)
