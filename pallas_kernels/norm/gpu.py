"""Computes RMS and layer norms. A block takes a row, and a thread eight values of it."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.formats.activations import Quantized
from pallas_kernels.formats.weights import Index
from pallas_kernels.hopper import thread
from pallas_kernels.hopper.codes import RUN, load_floats, to_bf16
from pallas_kernels.hopper.collectives import block_sum, fold, inverse_rms
from pallas_kernels.hopper.launch import launch, like, scalar
from pallas_kernels.hopper.quantized import codes_and_scales, store_quantized
from pallas_kernels.hopper.rowwise import Place, row_groups
from pallas_kernels.hopper.thread import GROUP, WARP, Ref, Vector

SUM_SCRATCH = plgpu.SMEM((WARP,), jnp.float32)


def row_sum(x: Vector, width: int, scratch: Ref) -> Array:
    """Sums a row that is spread over the block. Threads past its end must hold zeros."""
    return block_sum(fold(x), scratch, row_groups(width) * GROUP)


def normalize_row(x: Vector, gain: Vector, width: int, eps: float, scratch: Ref) -> Vector:
    """RMS-normalises a row that is spread over the block. Returns this thread's run in bfloat16."""
    squares = row_sum(x * x, width, scratch)
    return to_bf16(gain * (x * inverse_rms(squares, width, eps)))


def _rms_norm(x: Array, gains: Array, layer: Index, eps: float, *, quantizes: bool) -> list[Array]:
    tokens, width = len(x), gains.shape[1]

    def kernel(token: Array, *refs: Ref) -> None:
        x, gains, layer, out, *quantized, scratch = refs
        column = thread.index() * RUN
        real = column < width
        run = load_floats(x, token, column, when=real)
        gain = load_floats(gains, thread.read(layer, 0), column, when=real)
        normed = normalize_row(run, gain, width, eps, scratch)
        thread.store(out, token, column, value=normed, when=real)
        if quantizes:
            store_quantized(quantized, Place(token, column, real), normed.astype(jnp.float32))

    return launch(
        "rms_norm",
        kernel,
        *(x, gains, scalar(layer)),
        grid=(tokens,),
        groups=row_groups(width),
        out=[like((tokens, width), x.dtype), *(codes_and_scales(tokens, width) * quantizes)],
        scratch=[SUM_SCRATCH],
    )


@partial(jax.jit, static_argnames="eps")
def rms_norm(x: Array, gains: Array, layer: Index, *, eps: float) -> Array:
    return _rms_norm(x, gains, layer, eps, quantizes=False)[0]


@partial(jax.jit, static_argnames="eps")
def norm_for_linears(x: Array, gains: Array, layer: Index, *, eps: float) -> Quantized:
    """Returns `rms_norm` of the columns that `gains` covers, with its FP8 codes and scales."""
    return Quantized(*_rms_norm(x, gains, layer, eps, quantizes=True))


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
