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
