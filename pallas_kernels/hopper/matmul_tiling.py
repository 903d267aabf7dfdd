"""Chooses a product's `Tiles`, which decide only its speed, and warns if it has no kernel."""

import math
from typing import Any

import jax.numpy as jnp
from absl import logging
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.formats.weights import TILE_OUT, Fp8, Index, Tiled
from pallas_kernels.hopper import matmul
from pallas_kernels.hopper.matmul import FEWEST_TOKENS, Tiles, Weights, stage_count, step_count
from pallas_kernels.hopper.thread import MULTIPROCESSORS

SHORT_BYTES = 20 << 20  # half of the GPU reads a weight this small nearly as fast as all of it


def token_tile(tokens: int) -> int:
    """Rounds `tokens` up to a tile size: a power of two from 8 to 128."""
    return min(matmul.MOST_TOKENS, max(FEWEST_TOKENS, 1 << (tokens - 1).bit_length()))


def choose_tiles(
    tokens: int, products: int, weights: Weights, dtype: DTypeLike, room: int = MULTIPROCESSORS
) -> Tiles:
    """Returns the tallest tiles that fill the GPU with `products` products of `tokens` tokens.

    A slab is cut into shorter tiles only while that makes at most `room` blocks.
    """
    slabs = -(-weights.rows // TILE_OUT)
    if tokens >= 64:
        for tiles in (Tiles(tokens, consumers=2, slabs=2), Tiles(tokens, consumers=2)):
            tile_rows, left_over = divmod(slabs * TILE_OUT, tiles.rows)
            fits = not left_over or (weights.overhangs and tile_rows >= 8)
            fills = fits and products * tile_rows >= MULTIPROCESSORS * 3 // 4
            if fills and stage_count(tiles, weights, dtype) >= 2:
                return tiles
    steps, waves = step_count(weights), -(-products * slabs // MULTIPROCESSORS)
    if tokens <= 16 and waves > 2 and slabs % 2 == 0:
        for depth in (4, 2):
            tiles = Tiles(tokens, consumers=2, depth=math.gcd(depth, steps), blocks=2)
            if stage_count(tiles, weights, dtype) >= 2:
                return tiles
    blocks = min(waves, 2 if tokens <= 64 else 1)
    deep_limit = 32 // jnp.dtype(weights.input_dtype).itemsize  # most tokens for a depth of 4
    depth = 4 if blocks == 1 and tokens <= deep_limit else 2 if tokens * blocks <= 64 else 1
    # One multiprocessor's bandwidth is limited, so a weight with few rows is spread over more.
    height = TILE_OUT
    while height > max(weights.least_height, tokens // 2) and tokens <= matmul.UNSTAGED:
        if products * -(-2 * weights.rows // height) > room:
            break
        height //= 2
    return Tiles(tokens, depth=math.gcd(depth, steps), blocks=blocks, height=height)


def dense_matmul(name: str, x: Array, weights: Weights, layer: Index, dtype: DTypeLike) -> Array:
    """Chooses tiles, pads the tokens, and runs `matmul` of every token with every matrix."""
    tile, slabs = token_tile(len(x)), weights.matrices * -(-weights.rows // TILE_OUT)
    least, room = FEWEST_TOKENS, MULTIPROCESSORS
    weight_bytes = slabs * step_count(weights) * weights.stage_bytes(Tiles(tile))
    if tile in (32, 64) and weight_bytes <= SHORT_BYTES:
        # Such blocks cannot share a multiprocessor, and other branches' products would wait.
        least, room = 32, MULTIPROCESSORS // 2
    while tile > least and -(-2 * len(x) // tile) * slabs <= room:
        tile //= 2  # a short weight would leave most of the GPU idle
    padded = jnp.pad(x, ((0, -len(x) % tile), (0, 0)))
    tiles = choose_tiles(tile, len(padded) // tile * weights.matrices, weights, dtype, room)
    return matmul.matmul(name, padded, weights, layer, tiles, dtype)[: len(x)]


def warn_of_fallback(op: str, weight: Any) -> None:
    """Warns that `op` runs its reference, as no kernel takes the weight's type, size or blocks."""
    is_fp8 = isinstance(weight, Fp8) or (isinstance(weight, Tiled) and weight.bits == 8)
    block = f" in blocks of {weight.block}" if is_fp8 else ""
    kind = f"{type(weight).__name__} {weight.shape[1:]}{block}"
    logging.warning("%s runs its XLA reference for %s: no kernel takes that.", op, kind)
