"""Launches a TPU kernel, and provides the functions that kernel bodies share."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

Ref = Any
IN_HBM = pl.BlockSpec(memory_space=pl.ANY)
VMEM_BYTES = 56 << 20  # of the 64 MiB that a v7x has; a v6e has twice that


def launch(
    kernel: Callable[..., None],
    name: str,
    grid: tuple[int | Array, ...],
    scalars: Sequence[Array | int],
    inputs: Any,
    outputs: Any,
    scratch: Any = (),
) -> Any:
    """Runs `kernel(scalars, inputs, outputs, scratch)` at each point of the grid.

    `inputs` and `outputs` are pairs: a tree of arrays or shapes, and a tree of their blocks.
    The scalars are fetched ahead, and a block's index map gets them as a last argument.
    """
    spec = pltpu.PrefetchScalarGridSpec(1, grid, [inputs[1]], [outputs[1]], [scratch])
    options = pltpu.CompilerParams(vmem_limit_bytes=VMEM_BYTES)
    call = pl.pallas_call(kernel, [outputs[0]], grid_spec=spec, compiler_params=options, name=name)
    return call([jnp.atleast_1d(x).astype(jnp.int32) for x in scalars], inputs[0])[0]


def double_buffered(
    copies: Callable[[Array, Array, str], None],
    first: Array | int,
    end: Array,
    work: Callable[[Array, Array, Any], Any],
    carry: Any = None,
    *,
    started: bool = False,
) -> Any:
    """Folds `work(step, side, carry)` over a range, while the next step's data is on its way.

    `copies(step, side, action)` must "start" or "wait" for a step's copies into buffer `side`.
    `started` says that the caller has already called `start_first_copies`.
    """
    if not started:
        start_first_copies(copies, first, end)

    def run(step: Array, carry: Any) -> Any:
        side = step & 1
        pl.when(step + 1 < end)(lambda: copies(step + 1, 1 - side, "start"))
        copies(step, side, "wait")
        return work(step, side, carry)

    return lax.fori_loop(first, end, run, carry)


def start_first_copies(
    copies: Callable[[Any, Any, str], None], first: Array | int, end: Array
) -> None:
    """Starts the first step's copies for `double_buffered`, unless the range is empty."""
    pl.when(first < end)(lambda: copies(first, first & 1, "start"))


def iota(shape: tuple[int, ...], axis: int) -> Array:
    return lax.broadcasted_iota(jnp.int32, shape, axis)


def turned(vector: Array) -> Array:
    """Transposes [1, n] to [n, 1] or back. In memory, a column would be padded to 128 columns."""
    square = (vector.size,) * 2
    diagonal = jnp.where(iota(square, 0) == iota(square, 1), vector, 0)
    return diagonal.sum(int(len(vector) == 1), keepdims=True)


def dot(a: Array, b: Array, *, transposed: bool = False) -> Array:
    """Returns a @ b or a @ b.T, with the operands rounded to bfloat16 and summed in float32."""
    a, b, axes = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), ((1,), (int(transposed),))
    options: Any = {"precision": lax.Precision.DEFAULT, "preferred_element_type": jnp.float32}
    return lax.dot_general(a, b, (axes, ((), ())), **options)
