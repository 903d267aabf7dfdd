"""Moves arrays between shards, inside `shard_map`. With no axes, nothing is sent.

No collective here adds floats. Rows travel as they are, so every sum is the one that a single
device computes.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from dsv4_jax.parallel.layout import TENSOR

Axes = tuple[str, ...]


def rank(axes: Axes) -> Array | int:
    """Returns this shard's index along `axes`, or 0 if there are none."""
    return lax.axis_index(axes) if axes else 0


def has_rank(wanted: Array, axes: Axes) -> Array | bool:
    return rank(axes) == wanted if axes else True


def from_holder(words: Array, holder: Array, axes: Axes) -> Array:
    """Broadcasts the unsigned `words` of the shard whose rank is `holder` to every shard."""
    return lax.psum(jnp.where(has_rank(holder, axes), words, 0), axes) if axes else words


def gather(x: Any, axes: Axes, axis: int = 0) -> Any:
    """Returns every shard's `x`, joined along `axis` in rank order."""
    return lax.all_gather(x, axes, axis=axis, tiled=True) if axes else x


def gather_outputs(y: Array, width: int) -> Array:
    """Returns a projection's whole output [T, width], gathering it if tensor parallelism cut it."""
    return y if y.shape[1] == width else gather(y, (TENSOR,), axis=1)


def all_to_all(blocks: Array, axes: Axes) -> Array:
    """Sends block i of `blocks` [shards, ...] to shard i, and returns the blocks that arrive."""
    return lax.all_to_all(blocks, axes, 0, 0)


def shares(x: Array, axes: Axes, fill: int = 0) -> Array:
    """Cuts the rows of `x` [T, ...] into [shards, T / shards, ...], padding with `fill`."""
    shards = lax.axis_size(axes)
    padding = [(0, -len(x) % shards)] + [(0, 0)] * (x.ndim - 1)
    padded = jnp.pad(x, padding, constant_values=fill)
    return padded.reshape(shards, len(padded) // shards, *x.shape[1:])  # rows may be empty


def own_rows(arrays: Any, axes: Axes, fill: int = 0) -> Any:
    """Returns this shard's share of the rows of `arrays`, which are the same on every shard."""
    return jax.tree.map(lambda x: shares(x, axes, fill)[rank(axes)], arrays) if axes else arrays


def all_rows(arrays: Any, axes: Axes, count: int) -> Any:
    """Undoes `own_rows`: gathers every shard's share of `count` rows."""
    return jax.tree.map(lambda x: x[:count], gather(arrays, axes)) if axes else arrays
