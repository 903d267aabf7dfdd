"""Applies RoPE to every head, in memory-bound kernels.

With a norm, eight lanes take a whole head. Without one, a thread takes eight
rotary channels, in place, and the other channels are not touched.
"""

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.hopper import rowwise, thread
from pallas_kernels.hopper.codes import RUN, round_bf16, to_bf16
from pallas_kernels.hopper.collectives import across_lanes, fold
from pallas_kernels.hopper.launch import launch, like
from pallas_kernels.hopper.rowwise import rotate_pairs, run_blocks, run_index
from pallas_kernels.hopper.thread import Ref, Vector
from pallas_kernels.ops import supports

ROTARY = 64  # channels
LANES = ROTARY // RUN  # that share a head. Each takes a run of every 64 channels


def normalize_head(runs: list[Vector], eps: float) -> list[Vector]:
    """RMS-normalises a head, given this lane's bfloat16 runs. Each operation rounds to bfloat16."""
    squares = [(run * run).astype(jnp.float32) for run in runs]
    mean = round_bf16(across_lanes(fold(fold(squares)), LANES) * (1 / (ROTARY * len(runs))))
    code = "rsqrt.approx.f32 $0, $1;"  # the same with `approx_math` and without
    (factor,) = thread.ptx(code, round_bf16(mean + eps), returns=[jnp.float32], pure=True)
    factors = to_bf16(thread.join([factor] * RUN))
    return [run * factors for run in runs]


def rotate_bf16(run: Vector, cos_sin: list[Array]) -> Vector:
    """Rotates bfloat16 values, given the cosine and sine of each pair."""
    return to_bf16(thread.join(rotate_pairs(thread.split(run.astype(jnp.float32)), cos_sin)))


def _normalize_and_rotate(x: Array, cos_sin: Array, eps: float) -> Array:
    tokens, heads, width = x.shape

    def kernel(block: Array, x: Ref, cos_sin: Ref, out: Ref) -> None:
        row, offset, real = run_index(block, tokens * heads, ROTARY)
        token, head = thread.divide(row, heads)
        columns = [start + offset for start in range(0, width, ROTARY)]
        runs = normalize_head([thread.load(x, token, head, at, n=RUN) for at in columns], eps)
        runs[-1] = rotate_bf16(runs[-1], thread.read_run(cos_sin, token, offset, n=RUN))
        for run, column in zip(runs, columns, strict=True):
            thread.store(out, token, head, column, value=run, when=real)

    grid = run_blocks(tokens * heads, ROTARY)
    return launch("normalize_heads", kernel, x, cos_sin, grid=grid, out=[like(x.shape, x.dtype)])[0]


def _rotate_in_place(x: Array, cos_sin: Array) -> Array:
    (tokens, heads, width), rotary, out = x.shape, cos_sin.shape[1], jax.new_ref(x)

    def kernel(block: Array, cos_sin: Ref) -> None:
        row, offset, real = run_index(block, tokens * heads, rotary)
        (token, head), column = thread.divide(row, heads), width - rotary + offset
        angles = thread.read_run(cos_sin, token, offset, n=RUN)
        run = rotate_bf16(thread.load(out, token, head, column, n=RUN), angles)
        thread.store(out, token, head, column, value=run, when=real)

    launch("rotate_tails", kernel, cos_sin, grid=run_blocks(tokens * heads, rotary))
    return jax.freeze(out)


@supports(**rowwise.HEAD_SIZES)
@jax.jit(static_argnames="norm_eps")
def rotate_heads(x: Array, cos_sin: Array, *, norm_eps: float | None = None) -> Array:
    """Rotates the heads of x [T, H, d]. With `norm_eps`, RMS-normalises each head first."""
    if norm_eps is None:
        return _rotate_in_place(x, cos_sin)
    return _normalize_and_rotate(x, cos_sin, norm_eps)
