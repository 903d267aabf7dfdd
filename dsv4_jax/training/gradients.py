"""Steers gradients: straight through rounding, and into large arrays without copying them.

JAX transposes `table[index]` into an array as large as the table, so a loop that reads a table
would add up one of those in each iteration. The functions here add to the rows that were read.
"""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pallas_kernels.formats.weights import Index, Plain


@jax.custom_jvp
def straight_through(source: Array, value: Array) -> Array:
    """Returns `value`, whose gradient goes to `source`. The values of `source` are never read."""
    return value


straight_through.defjvp(lambda primals, tangents: (primals[1], tangents[0]))


class Trainable(struct.PyTreeNode):
    """Presents a packed matrix to an op, and sends its gradient to the master weights."""

    packed: Any  # any type of `pallas_kernels.formats.weights`
    master: Plain

    @property
    def shape(self) -> tuple[int, ...]:
        return self.master.shape

    @property
    def input_group(self) -> None:
        return None

    def expand(self, *index: Index) -> Array:
        return straight_through(self.master.expand(*index), self.packed.expand(*index))


def trainable(masters: Any, packed: Any) -> Any:
    """Joins two trees of parameters. One whose master is None is frozen, and stays as it is."""

    def join(master: Any, param: Any) -> Any:
        if isinstance(master, Plain):
            return Trainable(param, master)
        return param if master is None else straight_through(master, param)

    return jax.tree.map(join, masters, packed, is_leaf=lambda x: x is None or isinstance(x, Plain))


@jax.custom_vjp
def lend_layer(stacks: Any, layer: Array) -> tuple[Any, Any]:
    """Returns a tree of stacks, and for each a `source` [1, ...] that stands for one layer of it.

    A loop that carries the stacks then gathers their gradient in place.
    """
    return stacks, jax.tree.map(lambda stack: jnp.zeros_like(stack[:1]), stacks)


def _return_layer(layer: Array, gradients: tuple[Any, Any]) -> tuple[Any, None]:
    return jax.tree.map(lambda stack, own: _add_at(layer, stack, own[0]), *gradients), None


lend_layer.defvjp(lambda stacks, layer: (lend_layer(stacks, layer), layer), _return_layer)


class Lent(NamedTuple):
    """Holds stacks that `sum_tiles` passes through unread, to gather their gradient in place."""

    stacks: Any = None
    indices: tuple[Array, ...] = ()  # [most tiles] for each leading axis of the stacks

    def sources(self) -> Any:
        """Returns for each stack a `source` that stands for one tile's part of it."""
        axes = len(self.indices)
        return jax.tree.map(lambda x: jnp.zeros(x.shape[axes:], x.dtype), self.stacks)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def sum_tiles(
    function: Callable[..., Array],  # it may close over no array
    lent: Lent,
    tables: list[Any],  # each is a tree of arrays that share their first axis
    indices: list[Array],  # for each table, [most tiles, ...] rows, or [most tiles] single ones
    tiles: Array,
) -> tuple[Array, Any]:
    """Adds up `function(sources, *rows)` over tiles of the tables. Also returns the lent stacks.

    A result is added at its tile's rows of the first table, of which any past the end are padding.
    Nothing is kept for the backward pass, which computes each tile again.
    """

    def result(tile: Index) -> Array:
        return function(lent.sources(), *_rows(tables, indices, tile))

    def add(tile: Array, total: Array) -> Array:
        return _add_at(indices[0][tile], total, result(tile))

    like = jax.eval_shape(result, 0)
    zeros = jnp.zeros((len(tables[0]), *like.shape[indices[0].ndim - 1 :]), like.dtype)
    return lax.fori_loop(0, tiles, add, zeros), lent.stacks


def _sum_tiles_forward(function: Callable[..., Array], lent: Lent, *rest: Any) -> Any:
    return sum_tiles(function, lent, *rest), (lent.indices, *rest)


def _sum_tiles_backward(function: Callable[..., Array], kept: Any, gradients: Any) -> Any:
    (places, tables, indices, tiles), (by_sum, by_stacks) = kept, gradients

    def add_at(index: Any, total: Array | None, part: Array) -> Array | None:
        return None if total is None else _add_at(index, total, part)

    def add(tile: Array, totals: list[Any]) -> list[Any]:
        sources = Lent(by_stacks, places).sources()
        _, pull_back = jax.vjp(function, sources, *_rows(tables, indices, tile))
        rows = indices[0][tile]
        slopes = by_sum.at[rows].get(mode="fill", fill_value=0) if rows.ndim else by_sum[rows]
        parts = pull_back(slopes)
        targets = jax.tree.map(itemgetter(tile), [places, *indices])
        return [
            jax.tree.map(partial(add_at, target), total, part, is_leaf=lambda x: x is None)
            for target, total, part in zip(targets, totals, parts, strict=True)
        ]

    zeros = jax.tree.map(lambda x: jnp.zeros_like(x) if x.dtype == jnp.float32 else None, tables)
    by_stacks, *by_tables = lax.fori_loop(0, tiles, add, [by_stacks, *zeros])
    return Lent(by_stacks, (None,) * len(places)), by_tables, None, None  # type: ignore[arg-type]


sum_tiles.defvjp(_sum_tiles_forward, _sum_tiles_backward)


def _add_at(index: Array | tuple[Array, ...], total: Array, part: Array) -> Array:
    """Adds `part` to some rows of `total`, or to the one slice that scalars name."""
    scalars = jax.tree.leaves(index)
    if scalars[0].ndim:
        return total.at[index].add(part, mode="drop")
    # XLA would copy the slice out for a scatter, to keep it if the index were out of bounds.
    start, part = (*scalars, *[0] * part.ndim), part[(None,) * len(scalars)]
    old = lax.dynamic_slice(total, start, part.shape)
    return lax.dynamic_update_slice(total, old + part, start)


def _rows(tables: list[Any], indices: list[Array], tile: Index) -> list[Any]:
    def take(index: Array, array: Array) -> Array:
        return array.at[index].get(mode="clip") if index.ndim else array[index]

    pairs = zip(tables, indices, strict=True)
    return [jax.tree.map(partial(take, index[tile]), table) for table, index in pairs]
