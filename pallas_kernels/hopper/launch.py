"""Launches kernels, and describes the shared-memory layout that `wgmma` reads."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.formats.weights import Index


def swizzled(dtype: DTypeLike) -> tuple[Any, ...]:
    """Returns the transforms for tiles of 8 rows x 128 bytes, swizzled against bank conflicts."""
    columns = 128 // jnp.dtype(dtype).itemsize
    return plgpu.TilingTransform((8, columns)), plgpu.SwizzleTransform(128)


def tile_buffer(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Describes a shared-memory buffer in the swizzled layout that `wgmma` reads."""
    return plgpu.SMEM(shape, dtype, transforms=swizzled(dtype))


def like(shape: Sequence[int], dtype: DTypeLike) -> jax.ShapeDtypeStruct:
    """Describes a kernel's output."""
    return jax.ShapeDtypeStruct(tuple(shape), dtype)


def scalar(x: Index) -> Array:
    """Wraps an index as a kernel operand, int32 [1]."""
    return jnp.asarray(x, jnp.int32).reshape(1)


def launch(
    name: str,
    body: Callable[..., None],
    *operands: Any,
    grid: tuple[int, ...],
    out: Sequence[Any] = (),
    scratch: Sequence[Any] = (),
    groups: int = 1,
    approx_math: bool = False,
) -> Any:
    """Runs `body(*block index, *operands, *outputs, *scratch)` with `groups` warpgroups a block.

    Each operand, output and scratch buffer may be a pytree. To update an array in place, close over
    a ref to it. Pallas's automatic barriers are off, so kernels place their own. The last axis of
    the grid runs fastest.
    """
    leaves, tree = jax.tree.flatten(operands)

    def kernel(*refs: Any) -> None:
        block, rest = [], jnp.uint32(lax.axis_index("block"))
        for size in reversed(grid[1:]):
            block.append(jnp.int32(lax.rem(rest, jnp.uint32(size))))
            rest = lax.div(rest, jnp.uint32(size))
        inputs = jax.tree.unflatten(tree, refs[: len(leaves)])
        body(jnp.int32(rest), *reversed(block), *inputs, *refs[len(leaves) :])

    return plgpu.kernel(
        kernel,
        out_type=tuple(out),
        scratch_types=list(scratch),
        grid=(math.prod(grid),),  # only one axis may pass 65,535 blocks
        grid_names=("block",),
        num_threads=groups,
        thread_name="group",
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(
            approx_math=approx_math,
            unsafe_no_auto_barriers=True,
            lowering_semantics=plgpu.LoweringSemantics.Lane,
        ),
    )(*leaves)
