"""Computes RMS and layer norms. A block takes a row, and a thread eight values of it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.formats.activations import Operand
from pallas_kernels.formats.weights import Index
from pallas_kernels.hopper import rowwise, thread
from pallas_kernels.hopper.codes import RUN, load_floats, to_bf16
from pallas_kernels.hopper.collectives import inverse_rms
from pallas_kernels.hopper.launch import like, scalar
from pallas_kernels.hopper.operands import operand_like, store_operand
from pallas_kernels.hopper.rowwise import ROW_WIDTHS, Place, launch_by_row, row_sum
from pallas_kernels.hopper.thread import Ref
from pallas_kernels.ops import Ops, multiples, supports

HIDDEN_SIZES = multiples(RUN, up_to=ROW_WIDTHS[-1])


def _rms_norm(x: Array, gains: Array, layer: Index, eps: float, group: int | None) -> Any:
    tokens, width = len(x), gains.shape[1]

    def kernel(token: Array, x: Ref, gains: Ref, layer: Ref, out: Any, scratch: Ref) -> None:
        column = thread.index() * RUN
        real = column < width
        run = load_floats(x, token, column, when=real)
        gain = load_floats(gains, thread.read(layer, 0), column, when=real)
        normed = rowwise.normalize_row(run, gain, width, eps, scratch)
        store_operand(out, Place(token, column, real), normed)

    out = [operand_like(tokens, width, group)]
    return launch_by_row("rms_norm", kernel, x, gains, scalar(layer), out=out)[0]


@supports(hidden_size=HIDDEN_SIZES)
@jax.jit(static_argnames="eps")
def rms_norm(x: Array, gains: Array, layer: Index, *, eps: float) -> Array:
    return _rms_norm(x, gains, layer, eps, None)


@supports(hidden_size=HIDDEN_SIZES)
@jax.jit(static_argnames=("ops", "eps"))
def add_and_norm(
    ops: Ops, x: Array, y: Array, gains: Array, layer: Index, *, eps: float
) -> tuple[Array, Array]:
    """Returns the sum of x and y, and the bits that the kernel of `rms_norm` makes of it."""
    width = x.shape[1]

    def kernel(token: Array, *refs: Ref) -> None:
        x, y, gains, layer, total, out, scratch = refs
        column = thread.index() * RUN
        real = column < width
        first, second = (load_floats(ref, token, column, when=real) for ref in (x, y))
        gain, run = (
            load_floats(gains, thread.read(layer, 0), column, when=real),
            to_bf16(first + second),
        )
        thread.store(total, token, column, value=run, when=real)
        normed = rowwise.normalize_row(run.astype(jnp.float32), gain, width, eps, scratch)
        thread.store(out, token, column, value=normed, when=real)

    out = [like(x.shape, x.dtype)] * 2
    return launch_by_row("add_and_norm", kernel, x, y, gains, scalar(layer), out=out)


@supports(query_rank=ROW_WIDTHS)
@jax.jit(static_argnames=("eps", "group"))
def norm_for_linears(
    x: Array, gains: Array, layer: Index, *, eps: float, group: int | None = None
) -> Operand:
    """Returns `rms_norm` of the columns that `gains` covers, with its FP8 form."""
    return _rms_norm(x, gains, layer, eps, group)


@supports(index_head_size=[128])
@jax.jit(static_argnames="eps")
def layer_norm(x: Array, gains: Array, biases: Array, layer: Index, *, eps: float) -> Array:
    width = x.shape[1]

    def kernel(token: Array, *refs: Ref) -> None:
        x, gains, biases, layer, out, sums, more_sums = refs
        column, layer = thread.index() * RUN, thread.read(layer, 0)
        real = column < width
        run = load_floats(x, token, column, when=real)
        gain, bias = (load_floats(ref, layer, column, when=real) for ref in (gains, biases))
        centred = run - jnp.where(real, row_sum(run, width, sums) / width, 0)
        factor = inverse_rms(row_sum(centred * centred, width, more_sums), width, eps)
        thread.store(out, token, column, value=to_bf16(gain * (centred * factor) + bias), when=real)

    operands, out = (x, gains, biases, scalar(layer)), [like(x.shape, x.dtype)]
    return launch_by_row("layer_norm", kernel, *operands, out=out, sums=2)[0]
