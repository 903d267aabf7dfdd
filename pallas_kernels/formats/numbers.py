"""Rounds explicitly to bfloat16, FP8 (e4m3) and FP4 (e2m1), with a scale for each group."""

from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

FP8_MAX, FP8_SMALLEST_AMAX = 448.0, 1e-4
FP4_MAX, FP4_SMALLEST_AMAX = 6.0, 6 * 2.0**-126
FP8_LEAST = 2.0**-9  # the smallest positive e4m3 value
ACTIVATION_GROUP = 128  # channels that share a scale at the input of a quantised linear


def rounded(x: Array, dtype: DTypeLike) -> Array:
    """Rounds float32 to the precision of `dtype` and keeps it in float32.

    XLA may delete a cast down and up again, but never a `reduce_precision`.
    """
    return lax.reduce_precision(x, 8, 7) if dtype == jnp.bfloat16 else x


def narrow(x: Array, dtype: DTypeLike) -> Array:
    """Casts float32 to `dtype`, with a rounding that XLA cannot delete."""
    return rounded(x, dtype).astype(dtype)


def widen(x: Array) -> Array:
    """Casts to float32. uint16 stands for bfloat16's bits, which XLA indexes without a copy."""
    if x.dtype == jnp.uint16:
        return lax.bitcast_convert_type(x.astype(jnp.uint32) << 16, jnp.float32)
    return x.astype(jnp.float32)


def bf16_bits(x: Array) -> Array:
    """Rounds to bfloat16, and returns the bits as uint16."""
    return lax.bitcast_convert_type(narrow(widen(x), jnp.bfloat16), jnp.uint16)


def power_of_two(exponents: Array) -> Array:
    """Returns 2 ** (exponents - 127) for E8M0 bytes, built from bits since `exp2` is inexact."""
    bits = jnp.where(exponents == 0, 1 << 22, exponents.astype(jnp.int32) << 23)
    return jnp.where(exponents == 255, jnp.nan, lax.bitcast_convert_type(bits, jnp.float32))


def decode_fp8(codes: Array) -> Array:
    return lax.bitcast_convert_type(codes, jnp.float8_e4m3fn).astype(jnp.float32)


def decode_fp4(codes: Array) -> Array:
    """Decodes one code an element: bit 3 is the sign, the rest index 0, 0.5, 1, 1.5, 2, 3, 4, 6."""
    index = codes.astype(jnp.int32) & 7
    normal = lax.bitcast_convert_type((index + 252) << 22, jnp.float32)
    magnitude = jnp.where(index < 2, index * 0.5, normal)
    return jnp.where(codes & 8 != 0, -magnitude, magnitude)


def encode_fp8(x: Array) -> Array:
    """Returns the e4m3 codes of x as uint8, saturating at the largest value.

    It rounds before the cast: on a GPU, XLA deletes the cast when the codes are decoded again.
    """
    x = jnp.clip(x, -FP8_MAX, FP8_MAX)  # the cast turns what lies beyond into NaN
    subnormal = lax.round(x * 2.0**9, lax.RoundingMethod.TO_NEAREST_EVEN) * 2.0**-9
    x = jnp.where(jnp.abs(x) < 2.0**-6, subnormal, lax.reduce_precision(x, 8, 3))
    return lax.bitcast_convert_type(x.astype(jnp.float8_e4m3fn), jnp.uint8)


def encode_fp4(x: Array, scale: Array | float = 1.0) -> Array:
    """Returns the e2m1 code of x / scale. A tie goes to the even code.

    It counts the midpoints below |x|, since a GPU's division can miss a tie.
    """
    magnitude = jnp.abs(x)
    passed = [magnitude > midpoint * scale for midpoint in (0.25, 1.25, 2.5, 5)]
    passed += [magnitude >= midpoint * scale for midpoint in (0.75, 1.75, 3.5)]
    index = sum(p.astype(jnp.int32) for p in passed)
    return jnp.where(x < 0, index + 8, index).astype(jnp.uint8)


def scale_exponent(amax: Array, smallest: float, largest: float) -> Array:
    """Returns the least power-of-two scale that brings `amax` within `largest`, as int32 E8M0."""
    bits = lax.bitcast_convert_type(jnp.maximum(amax, smallest) * (1 / largest), jnp.int32)
    return (((bits >> 23) & 255) + (bits & 0x7FFFFF != 0).astype(jnp.int32)).clip(1, 255)


def fp4_scale(amax: Array) -> Array:
    """Returns the scale that takes `amax` to the largest FP4 value, not yet rounded to e4m3."""
    return jnp.maximum(amax * (1 / FP4_MAX), FP8_LEAST)


def _amax(x: Array, group: int) -> Array:
    groups = -(-x.shape[-1] // group)
    padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, groups * group - x.shape[-1])])
    return jnp.abs(padded).reshape(*x.shape[:-1], groups, group).max(-1)


def _scale_groups(x: Array, group: int, smallest: float, largest: float) -> tuple[Array, Array]:
    exponents, width = scale_exponent(_amax(x, group), smallest, largest), x.shape[-1]
    return x * spread(power_of_two(254 - exponents), group, width), exponents.astype(jnp.uint8)


def spread(scales: Array, group: int, width: int) -> Array:
    """Repeats each scale for the channels of its group, from [..., groups] to [..., width]."""
    return jnp.repeat(scales, group, axis=-1)[..., :width]


def quantize_fp8(x: Array, group: int) -> tuple[Array, Array]:
    """Quantises float32 [..., C] to e4m3 codes [..., C] and E8M0 scales [..., C / group]."""
    scaled, exponents = _scale_groups(x, group, FP8_SMALLEST_AMAX, FP8_MAX)
    return encode_fp8(scaled), exponents


def quantize_fp4(x: Array, group: int) -> tuple[Array, Array]:
    """Quantises float32 [..., C] to e2m1 codes, one a byte, and E8M0 scales [..., C / group]."""
    scaled, exponents = _scale_groups(x, group, FP4_SMALLEST_AMAX, FP4_MAX)
    return encode_fp4(scaled), exponents


def quantize_nvfp4(x: Array, group: int) -> tuple[Array, Array]:
    """Quantises float32 [..., C] to e2m1 codes, one a byte, and e4m3 scales [..., C / group]."""
    scales = encode_fp8(fp4_scale(_amax(x, group)))
    return encode_fp4(x, spread(decode_fp8(scales), group, x.shape[-1])), scales


def dequantize_fp8(codes: Array, exponents: Array, group: int) -> Array:
    return decode_fp8(codes) * spread(power_of_two(exponents), group, codes.shape[-1])


def through_fp8(x: Array, group: int) -> Array:
    return dequantize_fp8(*quantize_fp8(x, group), group)


def dequantize_fp4(codes: Array, exponents: Array, group: int) -> Array:
    return decode_fp4(codes) * spread(power_of_two(exponents), group, codes.shape[-1])


def dequantize_nvfp4(codes: Array, scales: Array, group: int) -> Array:
    return decode_fp4(codes) * spread(decode_fp8(scales), group, codes.shape[-1])


def split_nibbles(packed: Array) -> Array:
    """Splits uint8 [..., C / 2] into nibbles [..., C], low nibble first."""
    return jnp.stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:-1], -1)


def join_nibbles(codes: Array) -> Array:
    return codes[..., 0::2] | codes[..., 1::2] << 4


def _shifts(dtype: DTypeLike) -> np.ndarray:
    """Returns the bit offset of each `dtype` element within a 32-bit word.

    A bitcast between widths is no substitute: on a GPU, XLA can give its operand and its result
    different layouts, and then scrambles the words (JAX 0.11.2).
    """
    return np.arange(0, 32, 8 * jnp.dtype(dtype).itemsize, dtype=np.uint32)


def to_words(x: Array) -> Array:
    """Packs uint8 or uint16 [..., C] into little-endian uint32, padding with zeros."""
    per_word = len(shifts := _shifts(x.dtype))
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % per_word)])
    parts = x.reshape(*x.shape[:-1], x.shape[-1] // per_word, per_word).astype(jnp.uint32)
    return reduce(jnp.bitwise_or, (parts[..., i] << shift for i, shift in enumerate(shifts)))


def from_words(words: Array, dtype: DTypeLike) -> Array:
    """Unpacks little-endian uint32 words into uint8 or uint16 elements."""
    # A CPU unpacks FP8 rows up to twice as fast if the words are repeated before they are shifted.
    per_word = len(shifts := _shifts(dtype))
    return (jnp.repeat(words, per_word, axis=-1) >> np.tile(shifts, words.shape[-1])).astype(dtype)
