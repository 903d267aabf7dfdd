"""Widens packed words [words, n] to float32 [channels, n], exactly.

Each row of a pool, or output of a matrix, has a lane. A word's codes then unfold down the
sublanes in their own order, and a scale is one line that multiplies the lines of its group.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.formats.numbers import power_of_two
from pallas_kernels.formats.rows import Fp8Rows, Nvfp4Rows, RowFormat

_TYPES = {8: jnp.float8_e4m3fn, 16: jnp.bfloat16, 32: jnp.float32}


def floats(words: Array, bits: int) -> Array:
    if bits > 4:
        return pltpu.bitcast(words, _TYPES[bits]).astype(jnp.float32)
    # A v6e has no FP4 type. Read as normal numbers, the codes of 0 and 0.5 give 0.5 and 0.75.
    codes = pltpu.bitcast(words, jnp.int4).astype(jnp.int32)
    normal = lax.bitcast_convert_type((codes & 7) + 252 << 22, jnp.float32)
    size = jnp.minimum(normal, 2 * normal - 1)
    return jnp.where(codes < 0, -size, size)


def powers(words: Array) -> Array:
    """Of E8M0 bytes."""
    return power_of_two(pltpu.bitcast(words, jnp.uint8).astype(jnp.int32))


def scaled(values: Array, scales: Array, group: int) -> Array:
    firsts = enumerate(range(0, len(values), group))
    return jnp.concatenate([values[at : at + group] * scales[i : i + 1] for i, at in firsts])


def unpack_rows(words: Array, row_format: RowFormat) -> Array:
    """`row_format.unpack`, transposed."""
    stored: Fp8Rows = row_format  # type: ignore[assignment]
    scales, group = words[stored.scale_word : stored.words], stored.group
    if not isinstance(row_format, Fp8Rows):
        scales = floats(scales, 8) if isinstance(row_format, Nvfp4Rows) else powers(scales)
        return scaled(floats(words[: stored.scale_word], 4), scales, group)
    head = scaled(floats(words[: stored.tail_word], 8), powers(scales), group)
    if not stored.tail:
        return head
    return jnp.concatenate([head, floats(words[stored.tail_word : stored.scale_word], 16)])
