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
    """Decodes words of e2m1, e4m3, bfloat16 or float32 values, as `bits` says, to float32."""
    if bits > 4:
        return pltpu.bitcast(words, _TYPES[bits]).astype(jnp.float32)
    # A v6e has no FP4 type. Read as normal numbers, the codes of 0 and 0.5 give 0.5 and 0.75.
    codes = pltpu.bitcast(words, jnp.int4).astype(jnp.int32)
    normal = lax.bitcast_convert_type((codes & 7) + 252 << 22, jnp.float32)
    magnitude = jnp.minimum(normal, 2 * normal - 1)
    return jnp.where(codes < 0, -magnitude, magnitude)


def powers(words: Array) -> Array:
    """Decodes words of E8M0 bytes to float32 powers of two."""
    return power_of_two(pltpu.bitcast(words, jnp.uint8).astype(jnp.int32))


def scaled(values: Array, scales: Array, group: int) -> Array:
    """Multiplies each `group` lines of `values` by one line of `scales`."""
    firsts = enumerate(range(0, len(values), group))
    groups = [values[first : first + group] * scales[i : i + 1] for i, first in firsts]
    return jnp.concatenate(groups)


def has_whole_groups(rows: RowFormat) -> bool:
    """Says whether a row's codes fill their scale groups, as `unpack_rows` needs."""
    return (rows.width - getattr(rows, "tail", 0)) % getattr(rows, "group", 1) == 0


def unpack_rows(words: Array, row_format: RowFormat) -> Array:
    """Decodes cache rows like `row_format.unpack`, but from [words, n] to [channels, n]."""
    stored: Fp8Rows = row_format  # type: ignore[assignment]
    scales, group = words[stored.scale_word : stored.words], stored.group
    if not isinstance(row_format, Fp8Rows):
        scales = floats(scales, 8) if isinstance(row_format, Nvfp4Rows) else powers(scales)
        return scaled(floats(words[: stored.scale_word], 4), scales, group)
    head = scaled(floats(words[: stored.rotary_word], 8), powers(scales), group)
    if not stored.tail:
        return head
    return jnp.concatenate([head, floats(words[stored.rotary_word : stored.scale_word], 16)])
