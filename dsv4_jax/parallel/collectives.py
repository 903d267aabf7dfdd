"""Moves arrays between shards, inside `shard_map`. With no axes, nothing is sent.

No collective here adds floats: the order of its sum may vary with the size of its message.
"""

from collections.abc import Callable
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


def all_to_all_rows(x: Array, axes: Axes) -> Array:
    """Returns every shard's values for this shard's share of the rows, by an all-to-all.

    The shape goes from [T, ...] to [shards, T / shards, ...].
    """
    return lax.all_to_all(_shares(x, axes), axes, 0, 0)


def own_rows(x: Array, axes: Axes) -> Array:
    """Returns this shard's share of the rows of `x` [T, ...], which is replicated over `axes`."""
    return _shares(x, axes)[rank(axes)] if axes else x


def pad_rows(x: Array, multiple: int, fill: int = 0) -> Array:
    padding = [(0, -len(x) % multiple)] + [(0, 0)] * (x.ndim - 1)
    return jnp.pad(x, padding, constant_values=fill)


def combine(function: Callable[..., Array], parts: tuple[Array, ...], axes: Axes) -> Array:
    """Applies a row-wise `function` to all shards' `parts` [T, ...], and replicates the result.

    `function` sees each part as [shards, rows, ...]. Each shard takes a share of the rows, so its
    traffic does not grow with the number of shards.
    """
    dealt = jax.tree.map(lambda x: all_to_all_rows(x, axes), parts)
    return gather(function(*dealt), axes)[: len(parts[0])]


def _shares(x: Array, axes: Axes) -> Array:
    shards = lax.axis_size(axes)
    return pad_rows(x, shards).reshape(shards, -1, *x.shape[1:])
