"""Makes random weights in the released formats on the device, either whole or by pieces.

Every array is a hash of its own indices, written straight in its packed form, so there is nothing
to repack and next to no scratch, and a piece has the same values as in the whole.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dsv4_jax.checkpoint.hashing import mix
from dsv4_jax.checkpoint.loading.host_memory import loading_jit
from dsv4_jax.checkpoint.loading.loader import Source
from dsv4_jax.checkpoint.loading.pieces import Piece, box_of, cut_stack, held_as, packed_type
from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.families.registry import describe_params
from dsv4_jax.families.tensors.spec import Form, ParamSpec, Placement, Shape, Storage, specs_of
from dsv4_jax.model.params import Params
from pallas_kernels.formats import numbers
from pallas_kernels.formats.weights import TILE_IN, TILE_OUT, Fp8, Plain, Split, Tiled

_EACH_BYTE = 0x01010101
# The random bits and the set bits of each FP8 code, which give magnitudes of 2 to 30 and no NaN.
_FP8_RANDOM, _FP8_SET = np.uint32(0x9F * _EACH_BYTE), np.uint32(0x40 * _EACH_BYTE)
_FP8_ONES = np.uint32(0x38 * _EACH_BYTE)
_FP8_RMS, _FP4_RMS = 13.5, 2.93  # of those codes, and of all sixteen FP4 codes

# A dummy piece costs only its launch, so the expert bank's are larger than those read from files.
_BANK_PIECE_BYTES = 256 << 20


class _Region(NamedTuple):
    """Selects the part of an array that is to be made, along its leading axes."""

    start: tuple[Array | int, ...]
    size: Shape

    def shape(self, whole: Shape) -> Shape:
        return self.size + whole[len(self.size) :]


class DummySource(Source):
    """Makes pieces of what `dummy_params` makes whole, with a program for each parameter."""

    def __init__(self, config: ModelConfig, seed: int) -> None:
        self._config, self._salt = config, _salt(seed)

    def cut(self, spec: ParamSpec, held: Storage) -> list[Piece]:
        if spec.placement is Placement.EXPERT_BANK:
            return cut_stack(spec, held, _BANK_PIECE_BYTES)
        return super().cut(spec, held)

    def read(self, spec: ParamSpec, held: Storage, piece: Piece) -> Any:
        box = box_of(spec, piece, (spec.whole or spec).shape)
        start, size = tuple(np.uint32(x.start) for x in box), tuple(x.stop - x.start for x in box)
        return _make_piece(self._config, spec.name, size, start, self._salt)


def dummy_params(config: ModelConfig, seed: int, shardings: Params) -> Params:
    """Makes each parameter whole. One whose sharding is None is not made, and stays None."""
    salt = _salt(seed)
    targets, tree = jax.tree.flatten(shardings)
    made: dict[int, Any] = {}
    for mesh in dict.fromkeys(target.mesh for target in targets):  # one program for each mesh
        on_mesh = {i: target for i, target in enumerate(targets) if target.mesh == mesh}
        make = jax.jit(partial(_make_some, config, tree, tuple(on_mesh)), out_shardings=on_mesh)
        made |= make(salt)
    return jax.block_until_ready(jax.tree.unflatten(tree, [made[i] for i in sorted(made)]))


def _make_some(config: ModelConfig, tree: Any, indices: Shape, salt: Array) -> dict[int, Any]:
    """Makes the parameters at `indices` among the leaves of `tree`."""
    wanted = jax.tree.unflatten(tree, range(tree.num_leaves))
    parts: dict[int | None, Any] = {}
    jax.tree.map(parts.__setitem__, wanted, make_params(config, salt), is_leaf=lambda x: x is None)
    return {index: parts[index] for index in indices}


@partial(loading_jit, static_argnames="config")
def make_params(config: ModelConfig, salt: Array) -> Params:
    """Makes every parameter whole, each from its own hash of `salt`."""
    description = describe_params(config)
    specs = specs_of(description)

    def make(leaf: ParamSpec | np.ndarray) -> Any:
        if not isinstance(leaf, ParamSpec):
            return leaf
        whole = _Region((0,), leaf.shape[:1])
        return _make(leaf, mix(salt + specs.index(leaf)), whole)

    return jax.tree.map(make, description)


@partial(loading_jit, static_argnames=("config", "name", "size"))
def _make_piece(
    config: ModelConfig, name: str, size: Shape, start: tuple[Array, ...], salt: Array
) -> Any:
    specs = specs_of(describe_params(config))
    number = [spec.name for spec in specs].index(name)
    return _make(specs[number], mix(salt + number), _Region(start, size))


def _salt(seed: int) -> np.uint32:
    return np.random.SeedSequence(seed % 2**64).generate_state(1)[0]


def _make(spec: ParamSpec, salt: Array, region: _Region) -> Any:
    shape = spec.shape
    spread = spec.spread * shape[-1] ** -0.5  # of a matrix's values
    held = held_as(spec, spec.released, jnp.bfloat16)
    match spec.form, held:
        case Form.FLOATS, _:
            return spec.mean + spec.spread * _noise(salt, shape, region)
        case Form.EXPERT_IDS, _:
            return _expert_table(salt, shape, region, spec.count)
        case Form.SPLIT, _:
            return Split.pack(spread * _noise(salt, shape, region))
        case Form.EMBEDDING, _:
            return Plain(numbers.bf16_bits(spec.spread * _noise(salt, shape, region)))
        case Form.DENSE, Storage.BF16:
            return Plain(numbers.bf16_bits(spread * _noise(salt, shape, region)))
        case Form.DENSE, _:
            codes = fp8_codes(_bits(salt, shape, region)).astype(jnp.uint8)
            blocks = held.scales_shape(codes.shape, spec.block)
            return Fp8(codes, jnp.full(blocks, 2.0 ** fp8_exponent(spread), "float32"), spec.block)
    return _tiled(salt, packed_type(spec, held), region, held, spread)


def _tiled(salt: Array, like: Tiled, region: _Region, storage: Storage, spread: float) -> Tiled:
    """Makes tiles directly. Random codes need no reordering, so only the scales must be placed."""
    layer_shape, in_layer = like.words.shape[1:], _Region(region.start[1:], region.size[1:])
    scale_word = {
        Storage.FP4: np.uint32((127 + fp4_exponent(spread)) * _EACH_BYTE),
        Storage.FP8: np.float32(2.0 ** fp8_exponent(spread)).view(np.uint32),
        Storage.NVFP4: _FP8_ONES,
    }

    def layer(index: Array) -> Array:
        bits = _bits(mix(salt + index), layer_shape, in_layer)
        if storage is Storage.BF16:
            high, low = (spread * _uniform(half) for half in (bits, bits << 16))
            pairs = numbers.bf16_bits(high).astype(jnp.uint32) << 16 | numbers.bf16_bits(low)
            return pairs & _unpadded(like)
        is_code = jnp.arange(layer_shape[-1]) < TILE_OUT * TILE_IN * like.bits // 32
        codes = (bits if like.bits == 4 else fp8_codes(bits)) & _unpadded(like)
        return jnp.where(is_code, codes, scale_word[storage])

    # A layer at a time, since a stack can have more words than 32 bits count.
    layers = region.start[0] + jnp.arange(region.size[0], dtype=jnp.uint32)
    tiled = like.replace(words=lax.map(layer, layers))
    if like.row_scales is None:
        return tiled
    rows = region.shape(like.row_scales.shape)
    return tiled.replace(row_scales=jnp.full(rows, spread / _FP4_RMS, jnp.float32))


def _unpadded(like: Tiled) -> Array:
    """Returns a mask of the codes that are not padding in a row of tiles.

    Kernels multiply the padding too, so it must be zero.
    """
    columns = like.shape[-1]
    if columns % TILE_IN == 0:
        return jnp.uint32(0xFFFFFFFF)
    ones = jnp.full((TILE_OUT, columns * like.bits // 8), 0xFF, jnp.uint8)
    if like.bits == 16:
        packed = Tiled.pack_bf16(jnp.full((TILE_OUT, columns), 0xFFFF, jnp.uint16))
    elif like.bits == 8:
        packed = Tiled.pack_fp8(ones, jnp.ones((1, -(-columns // TILE_IN))))
    else:
        packed = Tiled.pack_fp4(ones, ones[:, ::16], like.input_group)
    codes = packed.words[..., : TILE_OUT * TILE_IN * like.bits // 32]
    return jnp.pad(codes, [(0, 0), (0, 0), (0, like.words.shape[-1] - codes.shape[-1])])


def _expert_table(salt: Array, shape: Shape, region: _Region, experts: int) -> Array:
    """Returns k distinct experts [..., k] for each token: equal steps from a random start."""
    *rows, k = shape
    start = _bits(salt, (*rows, 1), region) % experts
    step = 1 + _bits(mix(salt), (*rows, 1), region) % (experts // k)
    return ((start + step * jnp.arange(k, dtype=jnp.uint32)) % experts).astype(jnp.int32)


def fp8_codes(bits: Any) -> Any:
    """Turns each random uint32 into four finite FP8 codes."""
    return bits & _FP8_RANDOM | _FP8_SET


def fp8_exponent(spread: float) -> int:
    """Returns the exponent of the power of two that scales `fp8_codes` to this spread."""
    return round(math.log2(spread / _FP8_RMS))


def fp4_exponent(spread: float) -> int:
    """Returns the exponent of the power of two that scales random FP4 codes to this spread."""
    return round(math.log2(spread / _FP4_RMS))


def _noise(salt: Array, shape: Shape, region: _Region) -> Array:
    return _uniform(_bits(salt, shape, region))


def _uniform(bits: Array) -> Array:
    """Turns random uint32 into uniform floats with mean 0 and variance 1."""
    return (bits.astype(jnp.float32) * 2.0**-31 - 1) * math.sqrt(3)


def _bits(salt: Array, shape: Shape, region: _Region) -> Array:
    """Returns a random uint32 for each element in `region` of an array of `shape`."""
    index, made = jnp.uint32(0), region.shape(shape)
    starts = region.start + (0,) * (len(shape) - len(region.start))
    for axis, size in enumerate(shape):  # axis by axis, so that a shard makes only its own
        index = index * size + (starts[axis] + lax.broadcasted_iota(jnp.uint32, made, axis))
    return mix(index * (salt | 1) + salt)
