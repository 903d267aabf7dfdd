"""Defines the one rule by which float32 weights are quantised, for training, serving and saving.

A checkpoint's own values come back unchanged, and a small step moves few of them. No result
depends on the order of a sum or on a fused multiply-add, so every program finds the same codes.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dsv4_jax.families.tensors.spec import Form, ParamSpec, Storage
from pallas_kernels.formats import numbers
from pallas_kernels.formats.weights import FP4_GROUP, NVFP4_GROUP, Block, Fp8, Tiled

# A block saturates until it peaks halfway to the code that would follow the largest, and only then
# doubles its scale. Many released blocks peak at exactly 448 or 6, where a nudge would double it.
FP8_LIMIT, FP4_LIMIT = 464.0, 7.0
SMALLEST_SCALE = 2.0**-80  # kernels widen tiles to the weight times 2 ** -32, in bfloat16
EMPTY_SCALE = 2.0**-22  # of a block of zeros: one far from its neighbours' slows the FP4 kernel


def quantize(
    spec: ParamSpec,
    storage: Storage,
    values: Array,  # float32, with the last axes of `spec.shape`
    base: Array | None = None,  # from `base_scales`: the scales' fixed factors, and their inverses
) -> list[Array]:
    """Returns the values in `storage` and then any scales, as `pieces.pack` takes them."""
    match storage:
        case Storage.BF16:
            return [numbers.bf16_bits(values)]
        case Storage.FP8:
            return _to_fp8(spec, values, base)
        case Storage.FP4:
            return _to_fp4(values)
        case Storage.NVFP4:
            assert base is not None
            return [*_to_nvfp4(values * base[..., 1, None]), base[..., 0]]
    return [values]


def base_scales(spec: ParamSpec, loaded: Any) -> np.ndarray | None:
    """Returns the factors of a loaded parameter's scales that its values do not reveal.

    They are the mantissas of FP8 scales, and NVFP4's scale for a whole matrix, and training leaves
    them as they are. The last axis holds each and its inverse, since a GPU divides inexactly.
    """
    match loaded:
        case Tiled(row_scales=scales) if scales is not None:
            factors = np.asarray(scales)
        case Fp8() | Tiled(bits=8):
            factors = 2 * np.frexp(_fp8_scales(spec, loaded))[0]
            if np.isin(factors, (0, 1)).all():
                return None
        case _:
            return None
    factors = np.where(factors == 0, 1, factors)
    return np.stack([factors, 1 / factors], axis=-1)


def stored_blocks(spec: ParamSpec) -> np.ndarray:
    """Numbers each row of FP8 scales on the device by the files' block of rows that it lies in."""
    blocks: list[int] = []
    for rows, *_ in spec.parts.values():
        first = blocks[-1] + 1 if blocks else 0
        blocks += [first + row // spec.scaling.block[0] for row in range(0, rows, spec.block[0])]
    return np.array(blocks)[spec.row_order(len(blocks))] if spec.interleaved else np.array(blocks)


def _to_fp8(spec: ParamSpec, values: Array, base: Array | None) -> list[Array]:
    factor, inverse = (1.0, 1.0) if base is None else (base[..., 0], base[..., 1])
    peaks = _block_peaks(values, spec.block)
    if spec.block != spec.scaling.block:  # a file has one scale for several of the device's blocks
        blocks = stored_blocks(spec)
        rows = lax.collapse(peaks, -3, -1) if spec.form is Form.GROUPS else peaks
        shared = jnp.zeros_like(rows).at[..., blocks, :].max(rows)
        peaks = shared[..., blocks, :].reshape(peaks.shape)
    exponents = _exponents(peaks * inverse, FP8_LIMIT)
    scaled = _scaled(values, inverse * numbers.power_of_two(254 - exponents), spec.block)
    return [numbers.encode_fp8(scaled), factor * numbers.power_of_two(exponents)]


def _to_fp4(values: Array) -> list[Array]:
    groups = _in_blocks(values, (1, FP4_GROUP)).squeeze(-3)
    exponents = _exponents(jnp.abs(groups).max(-1), FP4_LIMIT)
    codes = numbers.encode_fp4(groups * numbers.power_of_two(254 - exponents)[..., None])
    # XLA would move the reshape up, and then store each of the comparisons that make a code.
    codes = lax.collapse(lax.optimization_barrier(codes), -2)[..., : values.shape[-1]]
    return [numbers.join_nibbles(codes), exponents.astype(jnp.uint8)]


def _to_nvfp4(values: Array) -> list[Array]:
    """Scales each group to peak at 6 or at 4, whichever is nearer. One fits any released group."""
    values = lax.reduce_precision(values, 8, 20)  # so that no product is fused with a difference
    block, candidates = (1, NVFP4_GROUP), []
    for peak in (6, 4):
        wanted = jnp.maximum(_block_peaks(values, block) * (1 / peak), numbers.FP8_LEAST)
        scales = numbers.encode_fp8(wanted)
        each = numbers.spread(numbers.decode_fp8(scales), NVFP4_GROUP, values.shape[-1])
        codes = numbers.encode_fp4(values, each)
        errors = _block_peaks(values - numbers.decode_fp4(codes) * each, block)
        candidates.append((errors, scales))
    (errors, scales), (other_errors, other_scales) = candidates
    scales = jnp.where(other_errors < errors, other_scales, scales)
    each = numbers.spread(numbers.decode_fp8(scales), NVFP4_GROUP, values.shape[-1])
    return [numbers.join_nibbles(numbers.encode_fp4(values, each)), scales]


def _exponents(peaks: Array, limit: float) -> Array:
    """Returns the least power-of-two scales that bring `peaks` within `limit`, as int32 E8M0."""
    peaks = jnp.where(peaks == 0, 0.75 * limit * EMPTY_SCALE, peaks)
    return numbers.scale_exponent(peaks, limit * SMALLEST_SCALE, limit)


def _in_blocks(values: Array, block: Block) -> Array:
    """Cuts [..., out, in] into zero-padded [..., blocks down, rows, blocks across, columns]."""
    (*stack, rows, columns), (down, across) = values.shape, block
    padded = jnp.pad(values, [(0, 0)] * len(stack) + [(0, -rows % down), (0, -columns % across)])
    return padded.reshape(*stack, -(-rows // down), down, -(-columns // across), across)


def _block_peaks(values: Array, block: Block) -> Array:
    return jnp.abs(_in_blocks(values, block)).max((-3, -1))


def _scaled(values: Array, factors: Array, block: Block) -> Array:
    """Multiplies each block of `values` [..., out, in] by its factor."""
    blocks = _in_blocks(values, block) * factors[..., None, :, None]
    whole = lax.collapse(lax.collapse(blocks, -2), -3, -1)
    return whole[..., : values.shape[-2], : values.shape[-1]]


def _fp8_scales(spec: ParamSpec, loaded: Fp8 | Tiled) -> np.ndarray:
    """Returns a loaded parameter's scale for each `spec.block`."""
    if isinstance(loaded, Fp8):
        return np.asarray(loaded.scales)
    (rows, columns), (down, across) = loaded.matrix_shape, spec.block
    parts, step = -(-columns // loaded.block[1]), across // loaded.block[1]
    return np.asarray(jax.jit(lambda x: x.unpack()[1][..., :rows:down, :parts:step])(loaded))
