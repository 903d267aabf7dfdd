"""Steers gradients: straight through rounding, and into large arrays without copying them.

JAX transposes `table[index]` into an array as large as the table, so a loop that reads a table
would add up one of those in each iteration. The functions here add to the rows that were read.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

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
    return jax.tree.map(lambda stack, own: stack.at[layer].add(own[0]), *gradients), None


lend_layer.defvjp(lambda stacks, layer: (lend_layer(stacks, layer), layer), _return_layer)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def sum_tiles(
    function: Callable[..., Array],  # it may close over no array
    tables: list[Any],  # each is a tree of arrays that share their first axis
    indices: list[Array],  # [most tiles, ...] for each table
    tiles: Array,
) -> Array:
    """Applies `function` to each tile's rows of the tables, and adds up the results.

    A result is added at its tile's rows of the first table, of which any past the end are padding.
    Nothing is kept for the backward pass, which computes each tile again.
    """

    def add(tile: Array, total: Array) -> Array:
        result = function(*_rows(tables, indices, tile))
        return total.at[indices[0][tile]].add(result, mode="drop")

    like = jax.eval_shape(lambda: function(*_rows(tables, indices, 0)))
    return lax.fori_loop(0, tiles, add, jnp.zeros((len(tables[0]), *like.shape[1:]), like.dtype))


def _sum_tiles_backward(function: Callable[..., Array], arguments: Any, gradient: Array) -> Any:
    tables, indices, tiles = arguments

    def add_rows(index: Array, total: Array | None, rows: Array) -> Array | None:
        return None if total is None else total.at[index].add(rows, mode="drop")

    def add(tile: Array, totals: list[Any]) -> list[Any]:
        _, pull_back = jax.vjp(function, *_rows(tables, indices, tile))
        parts = pull_back(gradient.at[indices[0][tile]].get(mode="fill", fill_value=0))
        return [
            jax.tree.map(partial(add_rows, index[tile]), total, part, is_leaf=lambda x: x is None)
            for index, total, part in zip(indices, totals, parts, strict=True)
        ]

    zeros = jax.tree.map(lambda x: jnp.zeros_like(x) if x.dtype == jnp.float32 else None, tables)
    return lax.fori_loop(0, tiles, add, zeros), None, None


sum_tiles.defvjp(lambda function, *args: (sum_tiles(function, *args), args), _sum_tiles_backward)


def _rows(tables: list[Any], indices: list[Array], tile: Index) -> list[Any]:
    def take(index: Array, array: Array) -> Array:
        return array.at[index].get(mode="clip")

    pairs = zip(tables, indices, strict=True)
    return [jax.tree.map(partial(take, index[tile]), table) for table, index in pairs]
