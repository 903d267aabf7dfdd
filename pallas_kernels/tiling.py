"""Makes row-wise XLA code give a row the same bits whatever shares its batch.

XLA picks the order of a sum from the shapes it sees, so it is only ever shown one shape.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

TILE_ROWS = 8

# Applies a row-wise function to arrays that share their first axis.
RowMap = Callable[..., Any]


def to_tiles(x: Array, rows: int = TILE_ROWS, fill: int = 0) -> Array:
    """Splits [T, ...] into [tiles, rows, ...], padding with `fill`.

    There are at least two tiles: XLA inlines a loop of one and fuses it with its neighbours.
    """
    tiles = max(2, -(-len(x) // rows))
    padding = [(0, tiles * rows - len(x))] + [(0, 0)] * (x.ndim - 1)
    return jnp.pad(x, padding, constant_values=fill).reshape(tiles, rows, *x.shape[1:])


def from_tiles(x: Array, count: int) -> Array:
    """Joins [tiles, rows, ...] into [count, ...], dropping the padding."""
    return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])[:count]


def in_fixed_tiles(function: Callable[..., Any], *arrays: Any, rows: int = TILE_ROWS) -> Any:
    """Maps `function` over zero-padded tiles of rows. This is the batch-invariant `RowMap`."""
    count = len(jax.tree.leaves(arrays)[0])
    # bfloat16 crosses the loop as its bits: on a CPU, XLA would convert it whole for every tile.
    as_bits = partial(_bitcast, old=jnp.bfloat16, new=jnp.uint16)
    as_floats = partial(_bitcast, old=jnp.uint16, new=jnp.bfloat16)
    tiles = jax.tree.map(lambda x: to_tiles(x, rows), as_bits(arrays))
    results = lax.map(lambda tile: as_bits(function(*as_floats(tile))), tiles)
    return as_floats(jax.tree.map(lambda x: from_tiles(x, count), results))


def _bitcast(tree: Any, old: DTypeLike, new: DTypeLike) -> Any:
    return jax.tree.map(lambda x: lax.bitcast_convert_type(x, new) if x.dtype == old else x, tree)


def all_at_once(function: Callable[..., Any], *arrays: Any) -> Any:
    """Applies `function` to all rows. This is the `RowMap` for training: fast, not invariant."""
    return function(*arrays)
