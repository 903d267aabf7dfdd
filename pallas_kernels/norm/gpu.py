"""Norms: a block takes a row, and a thread eight values of it."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.formats.weights import Index
from pallas_kernels.hopper import thread
from pallas_kernels.hopper.codes import RUN, load_floats, to_bf16
from pallas_kernels.hopper.collectives import block_sum, fold, inverse_rms
from pallas_kernels.hopper.launch import launch, like, scalar
from pallas_kernels.hopper.rowwise import row_groups
from pallas_kernels.hopper.thread import GROUP, WARP, Ref, Vector

SUM_SCRATCH = plgpu.SMEM((WARP,), jnp.float32)


def row_sum(x: Vector, width: int, scratch: Ref) -> Array:
    """Of a row that the block shares. Threads past its end hold zeros."""
    return block_sum(fold(x), scratch, row_groups(width) * GROUP)


def normalize_row(x: Vector, gain: Vector, width: int, eps: float, scratch: Ref) -> Vector:
    """This thread's run of such a row."""
    squares = row_sum(x * x, width, scratch)
    return to_bf16(gain * (x * inverse_rms(squares, width, eps)))


@partial(jax.jit, static_argnames="eps")
def rms_norm(x: Array, gains: Array, layer: Index, *, eps: float) -> Array:
    tokens, width = x.shape

    def kernel(token: Array, x: Ref, gains: Ref, layer: Ref, out: Ref, scratch: Ref) -> None:
        column = thread.index() * RUN
        real = column < width
        run = load_floats(x, token, column, when=real)
        gain = load_floats(gains, thread.read(layer, 0), column, when=real)
        normed = normalize_row(run, gain, width, eps, scratch)
        thread.store(out, token, column, value=normed, when=real)

    return launch(
        "rms_norm",
        kernel,
        x,
        gains,
        scalar(layer),
        grid=(tokens,),
        groups=row_groups(width),
        out=[like(x.shape, x.dtype)],
        scratch=[SUM_SCRATCH],
    )[0]


@partial(jax.jit, static_argnames="eps")
def layer_norm(x: Array, gains: Array, biases: Array, layer: Index, *, eps: float) -> Array:
    tokens, width = x.shape

    def kernel(token: Array, *refs: Ref) -> None:
        x, gains, biases, layer, out, sums, more_sums = refs
        column, layer = thread.index() * RUN, thread.read(layer, 0)
        real = column < width
        run = load_floats(x, token, column, when=real)
        gain, bias = (load_floats(ref, layer, column, when=real) for ref in (gains, biases))
        centred = run - jnp.where(real, row_sum(run, width, sums) / width, 0)
        factor = inverse_rms(row_sum(centred * centred, width, more_sums), width, eps)
        thread.store(out, token, column, value=to_bf16(gain * (centred * factor) + bias), when=real)

    return launch(
        "layer_norm",
        kernel,
        *(x, gains, biases, scalar(layer)),
        grid=(tokens,),
        groups=row_groups(width),
        out=[like(x.shape, x.dtype)],
        scratch=[SUM_SCRATCH] * 2,
    )[0]
