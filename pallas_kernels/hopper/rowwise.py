"""Spreads the rows of a matrix over threads, for memory-bound kernels.

Each thread takes a run: `RUN` consecutive values of one row.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.formats.activations import plain
from pallas_kernels.formats.numbers import ACTIVATION_GROUP
from pallas_kernels.hopper import codes, thread
from pallas_kernels.hopper.codes import RUN, load_floats
from pallas_kernels.hopper.collectives import block_sum, fold, inverse_rms
from pallas_kernels.hopper.launch import launch, like
from pallas_kernels.hopper.matmul import MOST_TOKENS
from pallas_kernels.hopper.thread import GROUP, WARP, Ref, Vector
from pallas_kernels.ops import multiples

# The limits of the kernels that give a row one block, and of those that take attention's heads.
ROW_WIDTHS = multiples(128, up_to=8192)
HEAD_SIZES = {"head_size": [128, 256, 512], "latent_rank": [512], "rotary_size": [64]}


class Place(NamedTuple):
    """Locates a thread's run. Past the last row, `row` is clamped and `real` is false."""

    row: Array
    column: Array
    real: Array  # the thread may store only if this is true


def run_blocks(rows: int, width: int) -> tuple[int]:
    """Returns the grid that gives each run of a [rows, width] matrix one thread."""
    return (-(-rows * width // (RUN * GROUP)),)


def run_index(block: Array, rows: int, width: int) -> Place:
    """Locates this thread's run in the grid of `run_blocks`."""
    row, run = thread.divide(block * GROUP + thread.index(), width // RUN)
    return Place(jnp.minimum(row, rows - 1), run * RUN, row < rows)


def row_groups(width: int) -> int:
    """Returns how many warpgroups a block needs to give each run of one row a thread."""
    return -(-width // (RUN * GROUP))


def launch_by_row(
    name: str, body: Callable[..., None], *operands: Any, out: Sequence[Any], sums: int = 1
) -> Any:
    """Launches a block for each row of `out[0]`, with scratch for `sums` calls of `row_sum`."""
    *grid, width = plain(out[0]).shape
    groups, scratch = row_groups(width), [plgpu.SMEM((WARP,), jnp.float32)] * sums
    return launch(name, body, *operands, grid=tuple(grid), groups=groups, out=out, scratch=scratch)


def row_sum(x: Vector, width: int, scratch: Ref) -> Array:
    """Sums a row that is spread over the block. Threads past its end must hold zeros."""
    return block_sum(fold(x), scratch, row_groups(width) * GROUP)


def normalize_row(x: Vector, gain: Vector, width: int, eps: float, scratch: Ref) -> Vector:
    """RMS-normalises a row that is spread over the block. Returns this thread's run in bfloat16."""
    squares = row_sum(x * x, width, scratch)
    return codes.to_bf16(gain * (x * inverse_rms(squares, width, eps)))


def head_lanes(width: int) -> int:
    """Returns how many lanes share a row as short as a head. They stay within one warp."""
    return min(WARP, width // RUN)


def head_blocks(rows: int, width: int) -> tuple[int]:
    """Returns the grid that gives each row `head_lanes` threads."""
    return run_blocks(rows, head_lanes(width) * RUN)


def head_runs(block: Array, rows: int, width: int) -> list[Place]:
    """Locates this thread's runs of its head, left to right."""
    stride = head_lanes(width) * RUN
    first = run_index(block, rows, stride)
    return [first._replace(column=first.column + start) for start in range(0, width, stride)]


def rotate_pairs(values: list[Array], cos_sin: list[Array]) -> list[Array]:
    """Rotates each pair of float32 values. It is PTX, so that all kernels round alike."""
    code = """{ .reg .f32 a, b;  mul.rn.f32 a, $3, $5;  mul.rn.f32 b, $3, $4;  neg.f32 a, a;
        fma.rn.f32 a, $2, $4, a;  fma.rn.f32 $1, $2, $5, b;  mov.b32 $0, a; }"""
    pairs = ((*values[i : i + 2], *cos_sin[i : i + 2]) for i in range(0, len(values), 2))
    rotated = (thread.ptx(code, *pair, returns=[jnp.float32] * 2, pure=True) for pair in pairs)
    return [value for pair in rotated for value in pair]


def rotate_run(x: Vector, column: Array, width: int, cos_sin: Ref, token: Array) -> Vector:
    """Applies RoPE to a run of a head, if the run lies in the head's rotary channels."""
    offset = column - (width - cos_sin.shape[1])
    values = thread.split(x)
    angles = thread.split(load_floats(cos_sin, token, jnp.maximum(offset, 0)))
    rotated = rotate_pairs(values, angles)
    return thread.join([jnp.where(offset < 0, *pair) for pair in zip(values, rotated, strict=True)])


def codes_and_scales(tokens: int, width: int) -> list[jax.ShapeDtypeStruct]:
    """Describes FP8 outputs: codes [T, width], and scales [width / 128, T rounded up]."""
    scales = width // ACTIVATION_GROUP, tokens + -tokens % MOST_TOKENS
    return [like((tokens, width), jnp.float8_e4m3fn), like(scales, jnp.float32)]


def store_quantized(refs: Sequence[Ref], loc: Place, run: Vector) -> None:
    """Quantises and stores a run. Neighbouring lanes hold the rest of its group."""
    store_fp8(refs, codes.quantize_fp8(run, ACTIVATION_GROUP), loc)


def store_fp8(refs: Sequence[Ref], run: tuple[Vector, Array], loc: Place) -> None:
    """Stores the codes and the scale that `quantize_fp8` has made of a run."""
    (row, column, real), (group, within) = loc, thread.divide(loc.column, ACTIVATION_GROUP)
    (out, scales), (values, exponent) = refs, run
    thread.store(out, row, column, value=values, when=real)
    thread.store(scales, group, row, value=codes.power_of_two(exponent), when=real & (within == 0))
