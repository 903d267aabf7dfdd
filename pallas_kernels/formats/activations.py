"""Defines the forms in which activations reach a linear."""

from flax import struct
from jax import Array


class Quantized(struct.PyTreeNode):
    """Holds activations with their FP8 form, from a kernel that had them in registers anyway."""

    values: Array  # [T, in]
    codes: Array  # [T, in] e4m3
    scales: Array  # [in / 128, T rounded up] float32


class Rounded(struct.PyTreeNode):
    """Does the same for linears with FP8 blocks of 32 columns, which multiply in bfloat16."""

    values: Array  # [T, in]
    permuted: Array  # [T, in]: rounded to FP8 and back, with columns in the order of those linears


# `Ops.linear` and the experts accept whichever form the ops of the same table produce.
# Other ops need `plain(x)`.
Operand = Array | Quantized | Rounded


def plain(x: Operand) -> Array:
    """Returns the activations without any FP8 form."""
    return x.values if isinstance(x, Quantized | Rounded) else x
