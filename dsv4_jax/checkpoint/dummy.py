"""Random weights in the released formats, made on the device by one small program.

Every array is a hash of its own indices, written straight in its packed form, so there is
nothing to repack and next to no scratch.
"""

import itertools
import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dsv4_jax.checkpoint.hashing import mix
from dsv4_jax.checkpoint.layout import Form, ParamSpec, Shape, Storage, describe_params
from dsv4_jax.checkpoint.pieces import held_as, packed_type
from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.model.params import Params
from pallas_kernels.formats import numbers
from pallas_kernels.formats.weights import TILE_IN, TILE_OUT, Fp8, Plain, Split, Tiled

_EACH_BYTE = 0x01010101
# Of each FP8 code, the bits that are random and the bits that are set: sizes of 2 to 30, no NaN.
_FP8_RANDOM, _FP8_SET = np.uint32(0x9F * _EACH_BYTE), np.uint32(0x40 * _EACH_BYTE)
_FP8_ONES = np.uint32(0x38 * _EACH_BYTE)
_FP8_RMS, _FP4_RMS = 13.5, 2.93  # of those codes, and of all sixteen FP4 codes


def dummy_params(config: ModelConfig, seed: int, shardings: Params) -> Params:
    salt = np.random.SeedSequence(seed % 2**64).generate_state(1)[0]
    targets, tree = jax.tree.flatten(shardings)
    made: dict[int, Any] = {}
    for mesh in dict.fromkeys(target.mesh for target in targets):  # a program has only one
        own = {place: target for place, target in enumerate(targets) if target.mesh == mesh}
        make = jax.jit(_make_some, static_argnums=(0, 1, 2), out_shardings=own)
        made |= make(config, tree, tuple(own), salt)
    return jax.block_until_ready(jax.tree.unflatten(tree, [made[place] for place in sorted(made)]))


def _make_some(config: ModelConfig, tree: Any, places: Shape, salt: Array) -> dict[int, Any]:
    parts = tree.flatten_up_to(make_params(config, salt))
    return {place: parts[place] for place in places}


@partial(jax.jit, static_argnames="config")
def make_params(config: ModelConfig, salt: Array) -> Params:
    number = itertools.count()

    def make(leaf: ParamSpec | np.ndarray) -> Any:
        return _make(leaf, mix(salt + next(number))) if isinstance(leaf, ParamSpec) else leaf

    return jax.tree.map(make, describe_params(config))


def _make(spec: ParamSpec, salt: Array) -> Any:
    shape = spec.shape
    spread = spec.spread * shape[-1] ** -0.5  # of a matrix's values
    held = held_as(spec, spec.released, jnp.bfloat16)
    match spec.form, held:
        case Form.FLOATS, _:
            return spec.mean + spec.spread * _noise(salt, shape)
        case Form.EXPERT_IDS, _:
            return _expert_table(salt, shape, spec.count)
        case Form.SPLIT, _:
            return Split.pack(spread * _noise(salt, shape))
        case Form.EMBEDDING, _:
            return Plain(numbers.bf16_bits(spec.spread * _noise(salt, shape)))
        case Form.DENSE, Storage.BF16:
            return Plain(numbers.bf16_bits(spread * _noise(salt, shape)))
        case Form.DENSE, _:
            codes = fp8_codes(_bits(salt, shape)).astype(jnp.uint8)
            blocks = held.scales_shape(shape, spec.block)
            return Fp8(codes, jnp.full(blocks, 2.0 ** fp8_exponent(spread), "float32"), spec.block)
    return _tiled(salt, packed_type(spec, held), held, spread)


def _tiled(salt: Array, like: Tiled, storage: Storage, spread: float) -> Tiled:
    """Random codes stay random in any order, so only the place of a tile's scales matters."""
    layers, *each = like.words.shape
    scale_word = {
        Storage.FP4: np.uint32((127 + round(math.log2(spread / _FP4_RMS))) * _EACH_BYTE),
        Storage.FP8: np.float32(2.0 ** fp8_exponent(spread)).view(np.uint32),
        Storage.NVFP4: _FP8_ONES,
    }

    def layer(index: Array) -> Array:
        bits = _bits(mix(salt + index), tuple(each))
        if storage is Storage.BF16:
            high, low = (spread * _uniform(half) for half in (bits, bits << 16))
            pairs = numbers.bf16_bits(high).astype(jnp.uint32) << 16 | numbers.bf16_bits(low)
            return pairs & _unpadded(like)
        is_code = jnp.arange(each[-1]) < TILE_OUT * TILE_IN * like.bits // 32
        codes = (bits if like.bits == 4 else fp8_codes(bits)) & _unpadded(like)
        return jnp.where(is_code, codes, scale_word[storage])

    # A layer at a time, since a stack can have more words than 32 bits count.
    tiled = like.replace(words=lax.map(layer, jnp.arange(layers, dtype=jnp.uint32)))
    if like.row_scales is None:
        return tiled
    return tiled.replace(row_scales=jnp.full_like(like.row_scales, spread / _FP4_RMS))


def _unpadded(like: Tiled) -> Array:
    """The bits of a row of tiles that lie within its columns. Kernels multiply the rest too."""
    columns = like.shape[-1]
    if columns % TILE_IN == 0:
        return jnp.uint32(0xFFFFFFFF)
    ones = jnp.full((TILE_OUT, columns * like.bits // 8), 0xFF, jnp.uint8)
    if like.bits == 16:
        packed = Tiled.pack_bf16(jnp.full((TILE_OUT, columns), 0xFFFF, jnp.uint16))
    elif like.bits == 8:
        packed = Tiled.pack_fp8(ones, jnp.ones((1, -(-columns // TILE_IN))))
    else:
        packed = Tiled.pack_fp4(ones, ones[:, ::16])
    codes = packed.words[..., : TILE_OUT * TILE_IN * like.bits // 32]
    return jnp.pad(codes, [(0, 0), (0, 0), (0, like.words.shape[-1] - codes.shape[-1])])


def _expert_table(salt: Array, shape: Shape, experts: int) -> Array:
    """[..., k]: equal steps from a random start, too short to come round to it."""
    *rows, k = shape
    start = _bits(salt, (*rows, 1)) % experts
    step = 1 + _bits(mix(salt), (*rows, 1)) % (experts // k)
    return ((start + step * jnp.arange(k, dtype=jnp.uint32)) % experts).astype(jnp.int32)


def fp8_codes(bits: Any) -> Any:
    """Four from each random uint32."""
    return bits & _FP8_RANDOM | _FP8_SET


def fp8_exponent(spread: float) -> int:
    """Of the power of two that gives those codes this spread."""
    return round(math.log2(spread / _FP8_RMS))


def _noise(salt: Array, shape: Shape) -> Array:
    return _uniform(_bits(salt, shape))


def _uniform(bits: Array) -> Array:
    """With mean 0 and variance 1."""
    return (bits.astype(jnp.float32) * 2.0**-31 - 1) * math.sqrt(3)


def _bits(salt: Array, shape: Shape) -> Array:
    index = jnp.uint32(0)
    for axis, size in enumerate(shape):  # axis by axis, so that a shard makes only its own
        index = index * size + lax.broadcasted_iota(jnp.uint32, shape, axis)
    return mix(index * (salt | 1) + salt)
