"""Spreads the rows of a matrix over threads, for memory-bound kernels.

Each thread takes a run: `RUN` consecutive values of one row.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.hopper import thread
from pallas_kernels.hopper.codes import RUN, load_floats
from pallas_kernels.hopper.collectives import across_lanes, fold
from pallas_kernels.hopper.thread import GROUP, WARP, Ref, Vector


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


def head_sum(runs: list[Vector], width: int) -> Array:
    """Sums a head over this thread's runs and over the lanes that share it."""
    return across_lanes(fold(fold(runs)), head_lanes(width))


def rotate_run(x: Vector, column: Array, width: int, cos_sin: Ref, token: Array) -> Vector:
    """Applies RoPE to a run of a head, if the run lies in the head's rotary channels."""
    offset = column - (width - cos_sin.shape[1])
    values, angles = (
        thread.split(x),
        thread.split(load_floats(cos_sin, token, jnp.maximum(offset, 0))),
    )
    rotated = []
    for i in range(0, RUN, 2):
        (u, v), (cos, sin) = values[i : i + 2], angles[i : i + 2]
        rotated += [u * cos - v * sin, u * sin + v * cos]
    return thread.join([jnp.where(offset < 0, *pair) for pair in zip(values, rotated, strict=True)])
