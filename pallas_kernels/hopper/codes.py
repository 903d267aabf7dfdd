"""Converts between float32, bfloat16, FP8 and FP4 in registers.

Hopper converts FP8 slowly and FP4 not at all. But a code whose bits are moved to the low end of a
bfloat16's exponent is the same number times a fixed power of two, subnormals included, and one
packed multiply by the scale corrects for that.
"""

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.formats import numbers
from pallas_kernels.hopper import thread
from pallas_kernels.hopper.collectives import across_lanes, fold
from pallas_kernels.hopper.thread import Ref, Scalar, Vector

FP8_SHORTFALL, FP4_SHORTFALL = 120, 126  # the powers of two that moved bits fall short by
RUN = 8  # values that a thread handles at once: 16 bytes of bfloat16


def load_floats(ref: Ref, *indices: Scalar, when: Array | bool = True) -> Vector:
    """Loads `RUN` consecutive values as float32."""
    return thread.load(ref, *indices, n=RUN, when=when).astype(jnp.float32)


def to_bf16(x: Array) -> Array:
    return x.astype(jnp.bfloat16)


def round_bf16(x: Array) -> Array:
    """Rounds x to bfloat16, and returns it as float32."""
    return to_bf16(x).astype(jnp.float32)


def byte_of(word: Array, byte: Scalar) -> Array:
    return jnp.int32((word >> jnp.uint32(8 * byte)) & 255)


def bf16_power_pair(exponent: Array) -> Array:
    """Returns a word of two bfloat16 powers of two with this exponent field."""
    return exponent * 0x00800080


def widen_fp8(word: Array, *scale_pairs: Array) -> list[Array]:
    """Widens four e4m3 codes to two words of bfloat16 pairs: the values * scale * 2 ** -120.

    A scale that bfloat16 cannot hold comes as two terms, the larger first.
    """
    # Sign-extend each byte to 16 bits, then keep one sign and the seven other bits.
    moved = """{ .reg .b32 a, b;
        prmt.b32 a, $2, 0, 0x9180;  prmt.b32 b, $2, 0, 0xB3A2;
        shl.b32 a, a, 4;            shl.b32 b, b, 4;
        and.b32 a, a, 0x87F087F0;   and.b32 b, b, 0x87F087F0;"""
    by_one = "mul.rn.bf16x2 $0, a, $3;  mul.rn.bf16x2 $1, b, $3; }"
    by_two = """.reg .b32 c, d;
        mul.rn.bf16x2 c, a, $4;      mul.rn.bf16x2 d, b, $4;
        fma.rn.bf16x2 $0, a, $3, c;  fma.rn.bf16x2 $1, b, $3, d; }"""
    code = moved + (by_one if len(scale_pairs) == 1 else by_two)
    return thread.ptx(code, word, *scale_pairs, returns=[jnp.uint32] * 2, pure=True)


def _duplicate_halves(pair: Array) -> list[Array]:
    """Duplicates each half of a word into a word of its own. A packed multiply does it for free."""
    code = """{ .reg .b16 low, high;  mov.b32 {low, high}, $2;
        mov.b32 $0, {low, low};  mov.b32 $1, {high, high}; }"""
    return thread.ptx(code, pair, returns=[jnp.uint32] * 2, pure=True)


def fp8_scale_pairs(word: Array, power: int) -> list[Array]:
    """Returns, for each of four e4m3 scales, a bfloat16 pair of scale * 2 ** `power`."""
    code = "mul.rn.bf16x2 $0, $1, $2;"
    restore, lift = (bf16_power_pair(jnp.int32(127 + n)) for n in (FP8_SHORTFALL, power))
    twos = widen_fp8(word, restore)
    lifted = (thread.ptx(code, two, lift, returns=[jnp.uint32], pure=True)[0] for two in twos)
    return [pair for two in lifted for pair in _duplicate_halves(two)]


def power_scale_pairs(word: Array, half: int, power: int) -> list[Array]:
    """Returns a bfloat16 pair of scale * 2 ** `power` for both E8M0 scales in half of a word."""
    code = f"prmt.b32 $0, $1, 0, {(0x4140, 0x4342)[half]};"
    (exponents,) = thread.ptx(code, word, returns=[jnp.int32], pure=True)
    return _duplicate_halves(exponents * 128 + bf16_power_pair(jnp.int32(power)))


def widen_fp4(word: Array, *scale_pairs: Array) -> list[Array]:
    """Widens eight codes at `FP4_BIT_POSITIONS` to four bfloat16 pairs: values * scale * 2 ** -126.

    If there is a second scale, it applies to the last two pairs.
    """
    last = f"${4 + len(scale_pairs)}"
    # The fourth code's bits are scattered. Times 66, three of them move by 1 and by 6 at once.
    code = f"""{{ .reg .b32 a, b, c, d, e, f;
        and.b32 a, $4, 0x81C081C0;
        shl.b32 b, $4, 3;  and.b32 b, b, 0x81C081C0;
        shl.b32 c, $4, 6;  and.b32 c, c, 0x81C081C0;
        shr.u32 d, $4, 5;  and.b32 e, d, 0x02600260;  and.b32 f, d, 0x01000100;
        mad.lo.u32 d, e, 66, f;  and.b32 d, d, 0x81C081C0;
        mul.rn.bf16x2 $0, a, $5;  mul.rn.bf16x2 $1, b, $5;
        mul.rn.bf16x2 $2, c, {last};  mul.rn.bf16x2 $3, d, {last}; }}"""
    return thread.ptx(code, word, *scale_pairs, returns=[jnp.uint32] * 4, pure=True)


def look_up_fp4(word: Array, low: Scalar, high: Scalar, *, signed: bool = True) -> list[Array]:
    """Maps eight codes, lowest nibble first, to a byte each, in two words.

    `low` and `high` hold the bytes of the eight magnitudes. The sign goes to a byte's top bit.
    """
    sign = 0x80808080 if signed else 0
    code = f"""{{ .reg .b32 low, high, moved, signs;
        and.b32 low, $2, 0x77777777;        shr.u32 high, low, 16;
        prmt.b32 low, $3, $4, low;          prmt.b32 high, $3, $4, high;
        shl.b32 moved, $2, 4;
        prmt.b32 signs, moved, $2, 0xD9C8;  and.b32 signs, signs, {sign};
        or.b32 low, low, signs;
        prmt.b32 signs, moved, $2, 0xFBEA;  and.b32 signs, signs, {sign};
        or.b32 $1, high, signs;             mov.b32 $0, low; }}"""
    return thread.ptx(code, word, low, high, returns=[jnp.uint32] * 2, pure=True)


def widen_nibbles(word: Array, scale_pair: Array) -> list[Array]:
    """Widens eight codes, lowest nibble first, to four bfloat16 pairs: the values * scale."""
    lower = look_up_fp4(word, jnp.uint32(0xC0800000), jnp.uint32(0xC0804000), signed=False)
    upper = look_up_fp4(word, jnp.uint32(0x3F3F3F00), jnp.uint32(0x40404040))
    code = """{ .reg .b32 a, b;
        prmt.b32 a, $2, $3, 0x5140;  prmt.b32 b, $2, $3, 0x7362;
        mul.rn.bf16x2 $0, a, $4;     mul.rn.bf16x2 $1, b, $4; }"""
    fours = zip(lower, upper, strict=True)
    twos = (thread.ptx(code, *x, scale_pair, returns=[jnp.uint32] * 2, pure=True) for x in fours)
    return [pair for two in twos for pair in two]


def bf16_pair_of_fp8(byte: Array) -> Array:
    """Returns a word of two bfloat16 values that equal this e4m3 code, NaN included."""
    code = """{ .reg .b16 code, half, unused; .reg .b32 halves; .reg .f32 value;
        cvt.u16.u32 code, $1;            cvt.rn.f16x2.e4m3x2 halves, code;
        mov.b32 {half, unused}, halves;  cvt.f32.f16 value, half;
        cvt.rn.bf16x2.f32 $0, value, value; }"""
    return thread.ptx(code, byte, returns=[jnp.int32], pure=True)[0]


def power_of_two(exponent: Array) -> Array:
    """Decodes an E8M0 byte from 1 to 254 to float32. 255 gives infinity."""
    return lax.bitcast_convert_type(exponent << 23, jnp.float32)


def _amax(x: Vector, group: int) -> Array:
    return across_lanes(fold(jnp.abs(x), jnp.maximum), group // RUN, jnp.maximum)


def _join_nibbles(codes: Vector) -> Array:
    nibbles = thread.split(codes.astype(jnp.uint32))
    return fold([nibble << 4 * i for i, nibble in enumerate(nibbles)], jnp.bitwise_or)


def _scale_group(x: Vector, group: int, smallest: float, largest: float) -> tuple[Vector, Array]:
    exponent = numbers.scale_exponent(_amax(x, group), smallest, largest)
    return x * power_of_two(254 - exponent), exponent


def quantize_fp8(x: Vector, group: int) -> tuple[Vector, Array]:
    """Returns a run's e4m3 codes and E8M0 scale. Neighbouring lanes hold the rest of its group."""
    scaled, exponent = _scale_group(x, group, numbers.FP8_SMALLEST_AMAX, numbers.FP8_MAX)
    return lax.bitcast_convert_type(scaled.astype(jnp.float8_e4m3fn), jnp.uint8), exponent


def quantize_fp4(x: Vector, group: int) -> tuple[Array, Array]:
    """Returns a run's FP4 codes in one word, lowest nibble first, and its group's E8M0 scale.

    The values must already be rounded to bfloat16.
    """
    scaled, exponent = _scale_group(x, group, numbers.FP4_SMALLEST_AMAX, numbers.FP4_MAX)
    # This moves the code to bits 22 to 24, subnormals too. A tie then goes to the even code.
    bits = lax.bitcast_convert_type(scaled * 2.0**-FP4_SHORTFALL, jnp.uint32)
    nearest = (bits + (2**21 - 1) + ((bits >> 22) & 1)) >> 22
    return _join_nibbles(nearest & 7 | (bits >> 28) & 8), exponent


def quantize_nvfp4(x: Vector, group: int) -> tuple[Array, Array]:
    """Returns a run's FP4 codes in one word, lowest nibble first, and its group's e4m3 scale."""
    scale = thread.join([numbers.fp4_scale(_amax(x, group))] * RUN).astype(jnp.float8_e4m3fn)
    word = _join_nibbles(numbers.encode_fp4(x, scale.astype(jnp.float32)))
    return word, thread.split(lax.bitcast_convert_type(scale, jnp.uint8))[0]


def through_fp8(x: Vector, group: int | None) -> Vector:
    """Rounds a run to FP8 and back, with a scale for each `group` values. None leaves it as is."""
    if group is None:
        return x
    codes, exponent = quantize_fp8(x, group)
    return numbers.decode_fp8(codes) * power_of_two(exponent)
