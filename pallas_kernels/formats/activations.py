"""Activations on their way to a linear."""

from flax import struct
from jax import Array


class Quantized(struct.PyTreeNode):
    """With their FP8 form, from a kernel that had them in registers anyway."""

    values: Array  # [T, in]
    codes: Array  # [T, in] e4m3
    scales: Array  # [in / 128, T rounded up] float32


# `Ops.linear` and the experts take either from their own table. Others need it `plain`.
Operand = Array | Quantized


def plain(x: Operand) -> Array:
    return x.values if isinstance(x, Quantized) else x
