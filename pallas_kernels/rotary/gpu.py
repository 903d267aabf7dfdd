"""Rotation, bound by memory. With a norm, the lanes of at most one warp take a whole head.

Without one, only the rotary tails are touched, in place.
"""

from functools import partial

import jax
from jax import Array, lax

from pallas_kernels.hopper import thread
from pallas_kernels.hopper.codes import load_floats, round_bf16, to_bf16
from pallas_kernels.hopper.launch import launch, like
from pallas_kernels.hopper.rowwise import (
    head_blocks,
    head_places,
    head_sum,
    rotate_run,
    run_blocks,
    run_place,
)
from pallas_kernels.hopper.thread import Ref


def _normalize_and_rotate(x: Array, cos_sin: Array, eps: float) -> Array:
    tokens, heads, width = x.shape

    def kernel(block: Array, x: Ref, cos_sin: Ref, out: Ref) -> None:
        places = head_places(block, tokens * heads, width)
        token, head = thread.divide(places[0].row, heads)
        runs = [load_floats(x, token, head, place.column) for place in places]
        mean = round_bf16(head_sum([round_bf16(run * run) for run in runs], width) / width)
        factor = round_bf16(lax.rsqrt(round_bf16(mean + eps)))
        runs = [round_bf16(run * factor) for run in runs]
        runs[-1] = rotate_run(runs[-1], places[-1].column, width, cos_sin, token)
        for run, place in zip(runs, places, strict=True):
            thread.store(out, token, head, place.column, value=to_bf16(run), when=place.real)

    grid = head_blocks(tokens * heads, width)
    return launch("normalize_heads", kernel, x, cos_sin, grid=grid, out=[like(x.shape, x.dtype)])[0]


def _rotate_tails(x: Array, cos_sin: Array) -> Array:
    (tokens, heads, width), tail, out = x.shape, cos_sin.shape[1], jax.new_ref(x)

    def kernel(block: Array, cos_sin: Ref) -> None:
        row, offset, real = run_place(block, tokens * heads, tail)
        (token, head), column = thread.divide(row, heads), width - tail + offset
        run = rotate_run(load_floats(out, token, head, column), column, width, cos_sin, token)
        thread.store(out, token, head, column, value=to_bf16(run), when=real)

    launch("rotate_tails", kernel, cos_sin, grid=run_blocks(tokens * heads, tail))
    return jax.freeze(out)


@partial(jax.jit, static_argnames="norm_eps")
def rotate_heads(x: Array, cos_sin: Array, *, norm_eps: float | None = None) -> Array:
    return (
        _rotate_tails(x, cos_sin)
        if norm_eps is None
        else _normalize_and_rotate(x, cos_sin, norm_eps)
    )
