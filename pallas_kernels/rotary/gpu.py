"""Applies RoPE to every head, in memory-bound kernels.

With a norm, the lanes of at most one warp take a whole head. Without one, a thread takes eight
rotary channels, in place, and the other channels are not touched.
"""

import jax
from jax import Array, lax

from pallas_kernels.hopper import rowwise, thread
from pallas_kernels.hopper.codes import load_floats, round_bf16, to_bf16
from pallas_kernels.hopper.launch import launch, like
from pallas_kernels.hopper.rowwise import head_runs, head_sum, rotate_run, run_blocks, run_index
from pallas_kernels.hopper.thread import Ref
from pallas_kernels.ops import supports


def _normalize_and_rotate(x: Array, cos_sin: Array, eps: float) -> Array:
    tokens, heads, width = x.shape

    def kernel(block: Array, x: Ref, cos_sin: Ref, out: Ref) -> None:
        locations = head_runs(block, tokens * heads, width)
        token, head = thread.divide(locations[0].row, heads)
        runs = [load_floats(x, token, head, loc.column) for loc in locations]
        mean = round_bf16(head_sum([round_bf16(run * run) for run in runs], width) / width)
        factor = round_bf16(lax.rsqrt(round_bf16(mean + eps)))
        runs = [round_bf16(run * factor) for run in runs]
        runs[-1] = rotate_run(runs[-1], locations[-1].column, width, cos_sin, token)
        for run, loc in zip(runs, locations, strict=True):
            thread.store(out, token, head, loc.column, value=to_bf16(run), when=loc.real)

    grid = rowwise.head_blocks(tokens * heads, width)
    return launch("normalize_heads", kernel, x, cos_sin, grid=grid, out=[like(x.shape, x.dtype)])[0]


def _rotate_in_place(x: Array, cos_sin: Array) -> Array:
    (tokens, heads, width), rotary, out = x.shape, cos_sin.shape[1], jax.new_ref(x)

    def kernel(block: Array, cos_sin: Ref) -> None:
        row, offset, real = run_index(block, tokens * heads, rotary)
        (token, head), column = thread.divide(row, heads), width - rotary + offset
        run = rotate_run(load_floats(out, token, head, column), column, width, cos_sin, token)
        thread.store(out, token, head, column, value=to_bf16(run), when=real)

    launch("rotate_tails", kernel, cos_sin, grid=run_blocks(tokens * heads, rotary))
    return jax.freeze(out)


@supports(**rowwise.HEAD_SIZES)
@jax.jit(static_argnames="norm_eps")
def rotate_heads(x: Array, cos_sin: Array, *, norm_eps: float | None = None) -> Array:
    """Rotates the heads of x [T, H, d]. With `norm_eps`, RMS-normalises each head first."""
    if norm_eps is None:
        return _rotate_in_place(x, cos_sin)
    return _normalize_and_rotate(x, cos_sin, norm_eps)
