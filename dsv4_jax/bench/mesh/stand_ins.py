"""Stands in for a mesh's collectives, so that its first device can run a step alone."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax import Array, lax

from dsv4_jax.parallel import collectives
from dsv4_jax.parallel.collectives import Axes
from dsv4_jax.parallel.layout import Layout
from pallas_kernels.send_rows.gpu import take_rows


@dataclass(frozen=True)
class _Alone:
    """Has the functions of `jax.lax` that a step's collectives call. Barriers keep their shapes."""

    layout: Layout

    def axis_size(self, axes: Axes) -> int:
        return self.layout.size(*axes)

    def axis_index(self, axes: Axes) -> Array:
        return lax.optimization_barrier(jnp.int32(0))

    def all_gather(self, arrays: Any, axes: Axes, axis: int, tiled: bool) -> Any:
        copies = jax.tree.map(lambda x: jnp.concatenate([x] * self.axis_size(axes), axis), arrays)
        return lax.optimization_barrier(copies)

    def all_to_all(self, blocks: Array, *_: Any) -> Array:
        return lax.optimization_barrier(blocks)


def alone(layout: Layout) -> AbstractContextManager[Any]:
    """Makes the collectives that are traced meanwhile return copies of the device's own data."""
    return mock.patch.object(collectives, "lax", _Alone(layout))


def keep_rows(source: Any, leaving: Array, _: Array, *, axes: Axes, usual: float) -> Array:
    """Does all the work of the GPU's `send_rows` but the exchange."""
    return take_rows(source, leaving, (leaving >= 0).sum(1), usual)
