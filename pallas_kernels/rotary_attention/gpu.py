"""Has the attention kernels rotate their queries and results, which spares two passes over them."""

from typing import Any

from jax import Array

from pallas_kernels.attention.gpu import attention
from pallas_kernels.hopper.rowwise import HEAD_SIZES
from pallas_kernels.ops import Ops, supports
from pallas_kernels.rotary_attention.reference import Rope


@supports(**HEAD_SIZES)
def rotary_attention(ops: Ops, rope: Rope, *operands: Any, **options: Any) -> Array:
    """Returns the bits that the kernels of `rotate_heads` and `attention` give in turn."""
    return attention(*operands, rope=rope, **options)
