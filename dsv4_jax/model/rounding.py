"""Simulates in float32 each kind of rounding that `dtype="auto"` does, with a switch for each.

Gradients pass straight through the rounding.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.formats import numbers
from pallas_kernels.formats.rows import Fp4Rows, RowFormat
from pallas_kernels.formats.weights import Dense, Grouped
from pallas_kernels.store.reference import hadamard

Switch = bool | Array  # an array lets one compiled program serve every combination


class Rounding(NamedTuple):
    """Says which kinds of rounding to simulate."""

    activations: Switch = False  # the streams and each op's output, to bfloat16
    linear_inputs: Switch = False  # the input of an FP8 or FP4 matrix, to FP8
    cache: Switch = False  # window rows and entries, to their stored formats
    indexer: Switch = False  # index queries and keys, to the keys' stored format

    def of_activation(self, x: Array) -> Array:
        return _straight_through(self.activations, x, lambda x: numbers.rounded(x, jnp.bfloat16))

    def of_op(self, op: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps `op` so that its first result is rounded as an activation."""

        def rounded_op(*arrays: Any, **options: Any) -> Any:
            out = op(*arrays, **options)
            if isinstance(out, tuple):
                return self.of_activation(out[0]), *out[1:]
            return self.of_activation(out)

        return rounded_op

    def of_input(self, x: Array, weight: Dense | Grouped) -> Array:
        """Rounds x through FP8, if `weight` takes quantised inputs."""
        if not (group := weight.input_group):
            return x
        return _straight_through(self.linear_inputs, x, partial(numbers.through_fp8, group=group))

    def of_rows(self, rows: Array, stored: RowFormat) -> Array:
        """Rounds window rows or entries to their stored format."""
        return _straight_through(self.cache, rows, partial(_as_stored, stored))

    def of_index(self, x: Array, stored: RowFormat) -> Array:
        """Rounds index queries or keys to the keys' stored format."""
        return _straight_through(self.indexer, x, partial(_as_stored, stored))


EXACT = Rounding()


def _as_stored(stored: RowFormat, x: Array) -> Array:
    if isinstance(stored, Fp4Rows) and stored.hadamard:  # that transform is its own inverse
        return hadamard(stored.unpack(stored.pack(hadamard(x))))
    return stored.unpack(stored.pack(x))


def _straight_through(switch: Switch, x: Array, round_off: Callable[[Array], Array]) -> Array:
    """Applies `round_off` where `switch` is on, with a straight-through gradient."""
    if switch is False:
        return x
    detached = lax.stop_gradient(x)
    return jnp.where(switch, round_off(detached) + (x - detached), x)
